"""Memory for the CPU kernels: aligned to cache lines, on huge pages, and untouched until it is written."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

LINE = 64
CHUNK_BYTES = 64 * 2**20


def zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Returns zeros that start on a cache line. NumPy asks for huge pages for large arrays, which torch doesn't."""
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size].view(dtype)


class Arena:
    """Cuts zeroed tensors out of large chunks, so that small matrices lie on huge pages too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._free) < size:
            self._free = torch.from_numpy(zeros(max(size, CHUNK_BYTES), np.uint8))
        taken, self._free = self._free[:size], self._free[-(-size // LINE) * LINE :]
        return taken.view(dtype).view(shape)
