"""Our GPU kernels, in Triton. Products with dense weights stay with torch.

Whatever is fixed for a model is a compile-time constant and whatever changes from step to step is read from memory or
from the grid, so each kernel compiles once and can be replayed in a CUDA graph. Offsets that can be large are 64-bit.
"""
