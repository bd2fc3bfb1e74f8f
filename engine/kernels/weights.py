"""The types of linear weights that `Kernels.pack` takes. A reader of another file format converts into one of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.quantization import GROUP, Quantization

CHUNK = 512  # rows rounded at a time, so that their float32 copy stays small


class DenseWeight(NamedTuple):
    """A linear layer's weights as floats."""

    values: Tensor  # [outputs, inputs]


class GroupedWeight(NamedTuple):
    """A linear layer's weights as integers, with one scale for each group of consecutive inputs.

    A scale is a bfloat16, so its product with an integer is exact in float32: every kernel uses the same weights.
    """

    integers: Tensor  # int8 [outputs, groups, GROUP], padded with zeros
    scales: Tensor  # bfloat16 [outputs, groups]


# Each type is a tuple of tensors whose first axis is the outputs, so all can be joined or split along it in one way.
LinearWeight = DenseWeight | GroupedWeight


def linear_weight(values: Tensor, quantization: Quantization | None, device: torch.device) -> LinearWeight:
    """Returns an [outputs, inputs] matrix as a typed weight: as it is, or rounded on `device`."""
    if quantization is None:
        return DenseWeight(values)
    largest = 2 ** (quantization.bits - 1) - 1
    scales = torch.empty(len(values), -(-values.shape[1] // GROUP), dtype=torch.bfloat16, device=device)
    integers = torch.empty(*scales.shape, GROUP, dtype=torch.int8, device=device)
    for start in range(0, len(values), CHUNK):
        rows, padding = slice(start, start + CHUNK), (0, -values.shape[1] % GROUP)
        groups = functional.pad(values[rows].to(device).float(), padding).unflatten(1, (-1, GROUP))
        scales[rows] = groups.abs().amax(2) / largest
        divisors = scales[rows].float().clamp(min=torch.finfo(torch.float32).tiny)[:, :, None]
        integers[rows] = (groups / divisors).round_().clamp_(-largest, largest)
    return GroupedWeight(integers, scales)


def dequantize(integers: Tensor, scales: Tensor, inputs: int) -> Tensor:
    """Returns the float32 [outputs, inputs] matrix that a `GroupedWeight` stands for."""
    return (integers.float() * scales.float()[:, :, None]).flatten(1)[:, :inputs]


def concatenate(parts: Sequence[LinearWeight], order: list[int] | None = None) -> LinearWeight:
    """Joins weights of one type along their outputs, and puts those in `order`. No value is rounded again."""
    return type(parts[0])._make(join_rows(tensors, order) for tensors in zip(*parts, strict=True))


def join_rows(tensors: Sequence[Tensor], order: list[int] | None = None) -> Tensor:
    """Joins tensors along their first axis, and puts the rows in `order`. A single one is copied only to reorder it."""
    joined = torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]
    return joined if order is None else joined[order]
