"""Weights as 8-bit integers, with one scale for each group of consecutive inputs.

A scale is a bfloat16, so its product with an integer is exact in float32: every kernel multiplies by the same weights.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import GROUP

CHUNK = 512  # rows at a time, so that the float32 copy stays small. Whole panels, on any CPU.


def quantize(weight: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some of the rows, their integers [rows, groups, GROUP] padded with zeros, and their scales [rows, groups]."""
    for start in range(0, len(weight), CHUNK):
        rows = weight[start : start + CHUNK].to(device).float()
        groups = functional.pad(rows, (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(2) / 127).bfloat16()
        divisors = scales.float().clamp(min=torch.finfo(torch.float32).tiny)[:, :, None]
        yield slice(start, start + len(rows)), (groups / divisors).round_().clamp_(-127, 127).to(torch.int8), scales


def dequantize(integers: Tensor, scales: Tensor, inputs: int) -> Tensor:
    return (integers.float() * scales.float()[:, :, None]).flatten(1)[:, :inputs]
