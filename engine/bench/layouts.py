"""Seeded random weights in each layout that a file format or the `quantization` setting gives the kernels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.checkpoints.gguf.blocks import FP4_VALUES, IQ4_VALUES
from engine.kernels.weights import Fp8Weight, GroupedWeight, QuantizedWeight

SAMPLED_ROWS = 16  # by which a weight's size is judged


@dataclass(frozen=True, kw_only=True)
class GroupedLayout:
    """The form of a `GroupedWeight`, and the ranges of its multipliers."""

    bits: int
    zero: int = 0
    table: tuple[int, ...] | None = None
    block: int | None = 32  # None is all the inputs
    group: int | None = None  # None is the block
    dtype: torch.dtype = torch.float16
    offsets: bool = False
    multipliers: range | None = None
    offset_multipliers: range | None = None
    reordered: bool = False


@dataclass(frozen=True)
class Fp8Layout:
    """The form of an `Fp8Weight`."""

    block: int | None  # None is all the inputs


_K_QUANT = GroupedLayout(bits=4, block=256, group=32, offsets=True, multipliers=range(64), offset_multipliers=range(64))
_AWQ = GroupedLayout(bits=4, block=128, offsets=True, offset_multipliers=range(16))

LAYOUTS: dict[str, GroupedLayout | Fp8Layout] = {
    "q4_0": GroupedLayout(bits=4, zero=8),
    "q4_1": GroupedLayout(bits=4, offsets=True),
    "q5_0": GroupedLayout(bits=5, zero=16),
    "q5_1": GroupedLayout(bits=5, offsets=True),
    "q8_0": GroupedLayout(bits=8, zero=128),
    "q2_k": replace(_K_QUANT, bits=2, group=16, multipliers=range(16), offset_multipliers=range(16)),
    "q3_k": GroupedLayout(bits=3, zero=4, block=256, group=16, multipliers=range(-32, 32)),
    "q4_k": _K_QUANT,
    "q5_k": replace(_K_QUANT, bits=5),
    "q6_k": GroupedLayout(bits=6, zero=32, block=256, group=16, multipliers=range(-128, 128)),
    "iq4_nl": GroupedLayout(bits=4, table=IQ4_VALUES),
    "iq4_xs": GroupedLayout(bits=4, table=IQ4_VALUES, block=256, group=32, multipliers=range(-32, 32)),
    "mxfp4": GroupedLayout(bits=4, table=FP4_VALUES, dtype=torch.bfloat16),
    "awq": _AWQ,
    "gptq": GroupedLayout(bits=4, zero=8, block=128, reordered=True),
    "int8_channel": GroupedLayout(bits=8, zero=128, block=None, dtype=torch.float32),
    "int4": replace(_K_QUANT, dtype=torch.float32, multipliers=range(128), offset_multipliers=range(-127, 128)),
    "int8": GroupedLayout(bits=8, zero=128, block=256, group=32, dtype=torch.float32, multipliers=range(33)),
    "fp8_channel": Fp8Layout(block=None),
    "fp8_block": Fp8Layout(block=128),
}


def random_weight(layout: str, outputs: int, inputs: int, seed: int = 0) -> QuantizedWeight:
    """Returns random weights of about 1 / sqrt(inputs) in size, in one of `LAYOUTS`."""
    form, generator = LAYOUTS[layout], torch.Generator().manual_seed(seed)
    if isinstance(form, Fp8Layout):
        weight: QuantizedWeight = _random_fp8(form, outputs, inputs, generator)
    else:
        weight = _random_grouped(form, outputs, inputs, generator)
    size = float(weight.rows(slice(SAMPLED_ROWS)).dequantize().square().mean().sqrt()) or 1
    dtype = torch.float32 if isinstance(form, Fp8Layout) else form.dtype
    return weight.map(lambda one: (one / (size * inputs**0.5)).to(dtype) if one.is_floating_point() else one)


def _random_fp8(form: Fp8Layout, outputs: int, inputs: int, generator: torch.Generator) -> Fp8Weight:
    values, block = _integers(range(256), (outputs, inputs), generator), form.block or inputs
    values[values & 0x7F == 0x7F] = 0  # the two NaNs
    return Fp8Weight(values=values, block=block, scales=_factors((outputs, -(-inputs // block)), generator))


def _random_grouped(form: GroupedLayout, outputs: int, inputs: int, generator: torch.Generator) -> GroupedWeight:
    block = form.block or -(-inputs // 16) * 16
    group = form.group or block
    blocks, groups = (outputs, -(-inputs // block)), (outputs, -(-inputs // group))
    scales, offsets = _factors(blocks, generator), None
    if form.offset_multipliers and not form.multipliers:  # zero points, whose offsets are the scales
        offsets = scales.clone()
    elif form.offsets:
        offsets = _factors(blocks, generator) * (2**form.bits - 1) / 2
    else:
        scales *= _integers(range(2), blocks, generator) * 2.0 - 1
    return GroupedWeight(
        codes=_integers(range(2**form.bits), (outputs, inputs), generator),
        bits=form.bits,
        zero=form.zero,
        table=form.table,
        block=block,
        scales=scales,
        offsets=offsets,
        group=group,
        multipliers=_integers(form.multipliers, groups, generator, torch.int8) if form.multipliers else None,
        offset_multipliers=(
            _integers(form.offset_multipliers, groups, generator, torch.int8) if form.offset_multipliers else None
        ),
        input_order=torch.randperm(inputs, generator=generator, dtype=torch.int32) if form.reordered else None,
    )


def _integers(
    choices: range, shape: tuple[int, int], generator: torch.Generator, dtype: torch.dtype = torch.uint8
) -> Tensor:
    return torch.randint(choices.start, choices.stop, shape, generator=generator, dtype=dtype)


def _factors(shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=generator) + 0.5
