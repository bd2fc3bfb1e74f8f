"""Attention on a GPU. `launch.py` chooses the grids and tiles of the kernels in the other files."""
