"""Products with 8-bit weights for models that never decode, whose tasks have rows enough to pay for a first pass.

That pass expands a task's weights to 16 bits, with their groups' scales multiplied in. One integer sum then runs over a
whole chunk of inputs, with no conversion after each group. A sum is at most the product of its two vectors' norms, so
those are scaled until it can't overflow. The rounding errs ten times less than the weights do.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from engine.kernels.cpu.integers import GROUP_WORDS, I8, I16, LARGEST, PAIRS, add_pairs, store_low_halves
from engine.kernels.cpu.tiles import CHUNK, PANEL, Lines, RegisterTile, make_product, widen_bfloat16
from engine.kernels.cpu.vectors import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    Pointer,
    at,
    compiled,
    emit_address,
    emit_fma,
    emit_splat,
    floats,
    fma,
    inlined,
    instruction,
    lane_sum,
    load_until,
    pointer,
    scale,
    splat,
)
from engine.kernels.quantization import GROUP
from engine.kernels.weights import GroupedWeight

WEIGHT_NORM = 65_000  # a little under 2³¹ / LARGEST, which is the inputs' norm, to leave room for rounding
FRACTION = 512  # a group's scale becomes a 16-bit multiple of its output's unit / FRACTION
PANEL_WORDS = (1 + CHUNK // 2) * PANEL  # of an expanded panel: a row of float32 units, and then int16 [pairs, PANEL, 2]
CHUNK_WORDS = 1 + CHUNK // 2  # of a row of inputs: a chunk's float32 unit, and then its int16 values
SHORTS = ir.VectorType(I16, 2 * LANES)


def weight_units(weight: GroupedWeight) -> Tensor:
    """Returns what a step of the 16-bit integers is worth in each output's expanded weights."""
    squares = torch.cat([part.float().square().sum(2) for part in weight.integers.split(512)])  # exact
    scales = weight.scales.double()
    norms = (squares * scales.square()).sum(1).sqrt()
    return torch.maximum(norms / WEIGHT_NORM, scales.abs().amax(1) * FRACTION / LARGEST).float()


@inlined
def row_words(inputs: int) -> int:
    """Returns the 32-bit words of a rounded row, which is padded to whole groups."""
    return (inputs + GROUP - 1) // GROUP * PAIRS + (inputs + CHUNK - 1) // CHUNK


@compiled
def round_inputs(row: int, op: Pointer) -> None:
    """Rounds one row of inputs to 16-bit integers, with a unit for each chunk."""
    for first in range(0, op[2], CHUNK):
        x, width = at(floats(op[0]), row * op[2] + first), min(CHUNK, op[2] - first)
        out = at(floats(op[1]), row * row_words(op[2]) + first // CHUNK * CHUNK_WORDS)
        even, odd = splat(1e-30), splat(0.0)  # two sums, so that neither waits for the other
        for i in range(0, width, 2 * LANES):
            low, high = load_until(x, i, width, 0.0), load_until(x, i + LANES, width, 0.0)
            even, odd = fma(low, low, even), fma(high, high, odd)
        out[0] = np.sqrt(lane_sum(even + odd)) / np.float32(LARGEST)  # not finite if any input isn't
        factor = splat(1 / out[0])
        for i in range(0, (width + GROUP - 1) // GROUP * GROUP, LANES):
            store_low_halves(out, 1 + i // 2, fma(load_until(x, i, width, 0.0), factor, splat(1.5 * 2**23)))


@instruction(types.void, pointer, pointer, pointer)
def _expand_group(builder: ir.IRBuilder, group: ir.Value, units: ir.Value, target: ir.Value) -> None:
    """Writes each of a group's integers times its scale, as the nearest number of units."""
    wide = ir.VectorType(I32, 2 * LANES)
    for half, scales in enumerate(widen_bfloat16(builder, group)):
        ratios = builder.fdiv(scales, builder.load(emit_address(builder, units, I64(half * LANES)), align=4))
        rounded = emit_fma(builder, ratios, FLOATS([FRACTION] * LANES), FLOATS([1.5 * 2**23] * LANES))
        twice = wide([i // 2 * 2 for i in range(2 * LANES)])  # each word's low half, for both of a pair
        factors = builder.shuffle_vector(*[builder.bitcast(rounded, SHORTS)] * 2, twice)
        for pair in range(PAIRS):
            source = emit_address(
                builder, group, I64(((1 + pair) * PANEL + half * LANES) // 2), ir.VectorType(I8, 2 * LANES)
            )
            raised = builder.shl(builder.sext(builder.load(source, align=1), SHORTS), SHORTS([8] * 2 * LANES))
            products = builder.mul(builder.sext(raised, wide), builder.sext(factors, wide))
            doubled, one = (
                builder.trunc(builder.ashr(products, wide([16] * 2 * LANES)), SHORTS),
                SHORTS([1] * 2 * LANES),
            )
            place = emit_address(builder, target, I64(pair * PANEL + half * LANES), SHORTS)
            builder.store(builder.ashr(builder.add(doubled, one), one), place, align=4)


@compiled
def expand(weights: Lines, units: Pointer, panels: int, groups: int, scratch: Pointer) -> Lines:
    """Expands some groups of some panels into `scratch`, and returns them as `product` reads them."""
    for panel in range(panels):
        own = at(scratch, panel * PANEL_WORDS)
        scale(at(units, panel * PANEL), 1.0, own, PANEL)
        for group in range(groups):
            source = at(weights[0], panel * weights[1] + group * GROUP_WORDS)
            _expand_group(source, own, at(own, (1 + group * PAIRS) * PANEL))
    return scratch, PANEL_WORDS


def _emit(tile: RegisterTile) -> None:
    builder = tile.builder
    sums = {place: cgutils.alloca_once_value(builder, INTS([0] * LANES)) for place in tile.places}
    rows, panels = tile.cursors(tile.left, tile.rows), tile.cursors(tile.right, tile.panels)
    with cgutils.for_range(builder, tile.depth) as group:
        tile.prefetch(group.index, GROUP_WORDS)
        with cgutils.for_range(builder, I64(PAIRS)) as pair:
            offset, halves = builder.mul(pair.index, I64(PANEL)), (PANEL, PANEL + LANES)
            places = [emit_address(builder, panel.word(half), offset, SHORTS) for panel in panels for half in halves]
            add_pairs(
                builder, sums, [row.word(1) for row in rows], pair.index, [builder.load(one, align=4) for one in places]
            )
        for cursor in rows + panels:
            cursor.advance(PAIRS if cursor in rows else PAIRS * PANEL)
    for (row, column), total in sums.items():
        own = emit_splat(builder, builder.load(tile.word(tile.left, row, I64(0))))
        units = builder.load(tile.cell(tile.right, *divmod(column, 2)), align=4)
        scaled = builder.fmul(builder.sitofp(builder.load(total), FLOATS), own)
        result = emit_fma(builder, scaled, units, builder.load(tile.cell(tile.start, row, column), align=4))
        builder.store(result, tile.cell(tile.out, row, column), align=4)


product = make_product(_emit, GROUP_WORDS)  # its depth counts groups
