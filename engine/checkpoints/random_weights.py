"""Made-up weights, for `load_format="dummy"` and for benchmarks."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.checkpoints.weights import Shapes


@dataclass
class RandomWeights:
    """Random tensors of given shapes. The same name always gives the same values on one device."""

    shapes: Shapes
    dtype: torch.dtype
    device: torch.device

    def read(self, name: str) -> Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        middle, spread = float("norm" in name), shape[-1] ** -0.5
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.uniform_(middle - spread, middle + spread, generator=generator)
