"""Gives transformers a quantized checkpoint as an ordinary one, with an empty stand-in for each quantized matrix.

A stand-in is one NaN, expanded to the matrix's shape. It is known by that NaN's address, whatever transformers renames
it to, and the matrix is read when the kernels pack it.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.checkpoints.quantized.weights import QuantizedWeights
from engine.checkpoints.weights import some_names
from engine.kernels.weights import QuantizedWeight
from engine.types.errors import UnsupportedModel

NAME_PARTS = 4  # at the end of a tensor's name, from its layer's number on, which transformers doesn't respell


def check_quantizable(model: nn.Module, family: str) -> None:
    """Raises `UnsupportedModel` for a model that doesn't keep each matrix as checkpoints store it."""
    kinds = {
        "experts": any(one.ndim == 3 and "expert" in name for name, one in model.named_parameters()),
        "Conv1D layers": any(isinstance(module, Conv1D) for module in model.modules()),
    }
    for kind in filter(kinds.__getitem__, kinds):
        raise UnsupportedModel(
            f"This {family} checkpoint is quantized, and quantized {kind} aren't supported. "
            "Use the unquantized checkpoint, with quantization set to int4 or int8."
        )


class StandIns:
    """A quantized checkpoint's tensors for transformers, and the matrices behind the stand-ins among them."""

    def __init__(self, weights: QuantizedWeights) -> None:
        self._weights, self.dtype = weights, getattr(torch, weights.main_dtype)
        self._tensors = {
            name: torch.full((), torch.nan, dtype=self.dtype).expand(weights.shapes[name])
            for name in weights.packed_bytes
        }
        self._names = {tensor.data_ptr(): name for name, tensor in self._tensors.items()}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._names

    def state_dict(self) -> dict[str, Any]:
        return {name: self._weights.read(name) for name in self._weights.shapes.keys() - self._tensors} | self._tensors

    def read(self, stand_in: Tensor) -> QuantizedWeight:
        """Returns the matrix that a stand-in is for."""
        matrix = self._weights.read(self._names[stand_in.data_ptr()])
        assert not isinstance(matrix, Tensor)
        return matrix

    def without_empty_biases(self, names: Collection[str]) -> list[str]:
        """Returns those of transformers' names that aren't of a quantized matrix's bias of zeros."""
        empty: dict[tuple[str, ...], bool] = {}
        for name in self._weights.shapes if names else ():
            empty[_end(name)] = empty.get(_end(name), True) and self._weights.is_empty_bias(name)
        return [name for name in names if not empty.get(_end(name))]

    def check(self, model: nn.Module) -> None:
        """Raises `UnsupportedModel` if transformers has copied or rearranged a stand-in as it loaded the model."""
        changed = [
            name
            for name, one in model.named_parameters()
            if one.numel() and one[(0,) * one.ndim].isnan() and not self._is_whole(one)
        ]
        if changed:
            raise UnsupportedModel(f"transformers converts these, so they can't be quantized: {some_names(changed)}.")

    def _is_whole(self, tensor: Tensor) -> bool:
        return tensor in self and tensor.shape == self._weights.shapes[self._names[tensor.data_ptr()]]


def _end(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-NAME_PARTS:])
