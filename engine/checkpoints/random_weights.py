"""Made-up weights, for `load_format="dummy"` and for benchmarks."""

import zlib

import torch
from torch import Tensor

from engine.checkpoints.weights import Shapes


class RandomWeights:
    """Random tensors of given shapes. The same name always gives the same values on one device."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        self.shapes = shapes
        self._dtype = dtype
        self._device = device

    def read(self, name: str) -> Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        middle, spread = float("norm" in name), shape[-1] ** -0.5
        values = torch.empty(shape, dtype=self._dtype, device=self._device)
        return values.uniform_(middle - spread, middle + spread, generator=generator)
