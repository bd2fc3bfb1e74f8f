"""The arithmetic of memory: the sizes of weights and of caches, and what fits in a share."""
