"""Rounds dense weights to grouped integers, for the `quantization` setting."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.quantization import BLOCK, GROUP, Quantization
from engine.kernels.weights import LARGEST_INTEGER, DenseWeight, GroupedWeight, LinearWeight

CHUNK_VALUES = 2**19  # rounded at a time on a CPU, so that their float32 copies stay in its cache
REFITS = 2
TINY = torch.finfo(torch.float32).tiny


def linear_weight(values: Tensor, quantization: Quantization | None, device: torch.device) -> LinearWeight:
    """Returns an [outputs, inputs] matrix as a typed weight: as it is, or rounded on `device`."""
    if quantization is None:
        return DenseWeight(values)
    rows = max(1, CHUNK_VALUES * (1 if device.type == "cpu" else 64) // values.shape[1])
    whole = _round(values[:1].to(device), quantization).map(lambda one: one.new_empty(len(values), one.shape[1]))
    for start in range(0, len(values), rows):
        for name, part in _round(values[start : start + rows].to(device), quantization).by_output().items():
            getattr(whole, name)[start : start + rows] = part
    return whole


def _round(values: Tensor, quantization: Quantization) -> GroupedWeight:
    inputs, largest = values.shape[1], 2**quantization.bits - 1
    groups = functional.pad(values.float(), (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
    zero, offsets, offset_multipliers = 0, None, None
    if quantization.offsets:
        steps, lows = _fit_ranges(groups, largest)
        scales, multipliers, steps = _share_scales(steps, 127)
        offsets, offset_multipliers, below = _share_scales(-lows, 127)
        codes = (groups + below).div_(steps.clamp_(min=TINY))
    else:
        zero = 2 ** (quantization.bits - 1)
        steps = groups.abs().amax(2, keepdim=True) / (zero - 1)
        scales, multipliers, steps = _share_scales(steps, min(127, LARGEST_INTEGER // zero), upwards=True)
        codes = (groups / steps.clamp_(min=TINY)).add_(zero)
    return GroupedWeight(
        codes=codes.round_().clamp_(0, largest).flatten(1)[:, :inputs].to(torch.uint8),
        bits=quantization.bits,
        zero=zero,
        block=BLOCK,
        scales=scales,
        offsets=offsets,
        group=GROUP,
        multipliers=multipliers,
        offset_multipliers=offset_multipliers,
    )


def _fit_ranges(groups: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Returns each group's step and lowest level. They start at its range, and are refitted by least squares."""
    lows, mean = groups.amin(2, keepdim=True), groups.mean(2, keepdim=True)
    steps = (groups.amax(2, keepdim=True) - lows) / largest
    for _ in range(REFITS):
        codes = (groups - lows).div_(steps.clamp(min=TINY)).round_().clamp_(0, largest)
        codes -= (middle := codes.mean(2, keepdim=True))
        steps = (codes * groups).sum(2, keepdim=True) / codes.square_().sum(2, keepdim=True).clamp_(min=TINY)
        lows = mean - steps * middle
    return steps, lows


def _share_scales(wanted: Tensor, most: int, *, upwards: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Writes each group's factor as its block's scale times an integer of up to `most`.

    Returns the scales, the integers, and their products in the shape of `wanted`, which is [outputs, groups, 1].
    """
    count, per_block = wanted.shape[1], BLOCK // GROUP
    blocks = functional.pad(wanted[:, :, 0], (0, -count % per_block)).unflatten(1, (-1, per_block))
    scales = blocks.abs().amax(2, keepdim=True) / most
    ratios = blocks / scales.clamp(min=TINY)
    multipliers = (ratios.ceil() if upwards else ratios.round()).clamp(-most, most)
    products = (multipliers * scales).flatten(1)[:, :count, None]
    return scales[:, :, 0], multipliers.flatten(1)[:, :count].to(torch.int8), products
