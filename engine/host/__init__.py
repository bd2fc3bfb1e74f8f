"""What the engine needs of its host: cores and memory, the GPU driver, child processes and an LRU cache.

Loads no torch.
"""
