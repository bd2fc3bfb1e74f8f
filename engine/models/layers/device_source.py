"""Carries a checkpoint's tensors to a device, for a `Loader`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.checkpoints.weights import Shapes, Weights
from engine.kernels.interface import Kernels, Matrix
from engine.kernels.quantization import Quantization
from engine.kernels.weights import concatenate, join_rows, linear_weight


@dataclass(frozen=True)
class DeviceSource:
    """Reads real tensors, converts them to `narrow_to`, and rounds the matrices as `quantization` says."""

    weights: Weights
    kernels: Kernels
    narrow_to: torch.dtype | None
    quantization: Quantization | None = None

    @property
    def stored(self) -> Shapes:
        return self.weights.shapes

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor on the host. Its shape was checked with all the others, before any was read."""
        return self.weights.read(name).to(dtype=self.narrow_to)

    def place(self, tensor: Tensor) -> Tensor:
        """Returns a copy on the device, in the activations' dtype."""
        return tensor.to(self.kernels.device, self.kernels.dtype, copy=True)

    def pack(self, weights: list[Tensor], biases: Sequence[Tensor] = (), order: list[int] | None = None) -> Matrix:
        """Turns each matrix into a typed weight, joins them, and packs the result for the kernels."""
        parts = [linear_weight(one.flatten(1).contiguous(), self.quantization, self.kernels.device) for one in weights]
        return self.kernels.pack(concatenate(parts, order), join_rows(biases, order) if biases else None)
