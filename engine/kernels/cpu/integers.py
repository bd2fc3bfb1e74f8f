"""Matrix products with 8-bit weights, done in integers, which a CPU multiplies twice as fast as floats.

Each group of a row's inputs is rounded to 16 bits with a scale of its own, which errs 256 times less than the weights
do. A group's sum is exact, and the groups are added in order, so a row's result doesn't depend on the others.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.cpu.tiles import PANEL, Cursor, RegisterTile, make_product, widen_bfloat16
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
    instruction,
    integer,
    lane_maximum,
    lane_sum,
    load_until,
    maximum,
    pointer,
    splat,
    vector,
)
from engine.kernels.quantization import GROUP

PAIRS = GROUP // 2
GROUP_WORDS = (1 + PAIRS) * PANEL // 2  # of a panel: a row of bfloat16 scales, and then int8 [PAIRS, PANEL, 2]
ROUNDED_WORDS = PAIRS + 1  # of a row of inputs: a group's int16 values, and then their float32 scale
LARGEST = 2**15 - 1
I8, I16 = ir.IntType(8), ir.IntType(16)


@instruction(types.void, pointer, integer, vector)
def store_low_halves(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, value: ir.Value) -> None:
    halves = builder.trunc(builder.bitcast(value, INTS), ir.VectorType(I16, LANES))
    builder.store(halves, emit_address(builder, base, index, halves.type), align=4)


@compiled
def round_inputs(row: int, op: Pointer) -> None:
    """Rounds one row of inputs to 16-bit integers, with a scale for each group."""
    width = op[2]
    groups = (width + GROUP - 1) // GROUP
    x = at(floats(op[0]), row * width)
    for group in range(groups):
        out, first = at(floats(op[1]), (row * groups + group) * ROUNDED_WORDS), group * GROUP
        peaks, poison = splat(0.0), splat(0.0)
        for i in range(0, GROUP, LANES):
            values = load_until(x, first + i, width, 0.0)
            peaks, poison = maximum(maximum(values, splat(0.0) - values), peaks), fma(values, splat(0.0), poison)
        peak = lane_maximum(peaks)
        out[PAIRS] = peak / np.float32(LARGEST) + lane_sum(poison)  # NaN if any input isn't finite
        factor = splat(np.float32(LARGEST) / max(peak, np.float32(1e-30)))
        for i in range(0, GROUP, LANES):  # the addend leaves the nearest integer in the low bits
            store_low_halves(out, i // 2, fma(load_until(x, first + i, width, 0.0), factor, splat(1.5 * 2**23)))


def _multiply_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Emits the sums of neighbouring products, which is one instruction on x86."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    return builder.add(*(builder.shuffle_vector(products, products, INTS([*range(i, 2 * LANES, 2)])) for i in (0, 1)))


def add_pairs(
    builder: ir.IRBuilder,
    sums: dict[tuple[int, int], ir.Value],
    rows: list[ir.Value],
    pair: ir.Value,
    columns: list[ir.Value],
) -> None:
    """Emits one step of a tile's sums: a pair of each row's inputs, times each vector of weights."""
    for row, inputs in enumerate(rows):
        address = emit_address(builder, inputs, pair, I32)
        both = builder.bitcast(emit_splat(builder, builder.load(address)), ir.VectorType(I16, 2 * LANES))
        for column, integers in enumerate(columns):
            total = sums[row, column]
            builder.store(builder.add(builder.load(total), _multiply_pairs(builder, both, integers)), total)


def _emit_group(tile: RegisterTile, rows: list[Cursor], panels: list[Cursor]) -> dict[tuple[int, int], ir.Value]:
    """Emits the integer sums of one group of inputs, and returns them as floats, by row and column."""
    builder = tile.builder
    sums = {place: cgutils.alloca_once(builder, INTS) for place in tile.places}
    for total in sums.values():
        builder.store(INTS([0] * LANES), total)
    with cgutils.for_range(builder, I64(PAIRS)) as pair:
        offset, columns = builder.mul(pair.index, I64(PANEL // 2)), []
        for column in range(2 * tile.panels):
            first = panels[column // 2].word((PANEL + column % 2 * LANES) // 2)
            address = emit_address(builder, first, offset, ir.VectorType(I8, 2 * LANES))
            columns.append(builder.load(address, align=1))
        add_pairs(builder, sums, [row.word(0) for row in rows], pair.index, columns)
    return {place: builder.sitofp(builder.load(total), FLOATS) for place, total in sums.items()}


def _emit(tile: RegisterTile) -> None:
    """Emits one tile's loop over the groups. The integer sums fill the registers, so the float ones stay in `out`."""
    builder = tile.builder
    for place in tile.places:
        builder.store(builder.load(tile.cell(tile.start, *place), align=4), tile.cell(tile.out, *place), align=4)
    rows, panels = tile.cursors(tile.left, tile.rows), tile.cursors(tile.right, tile.panels)
    with cgutils.for_range(builder, tile.depth) as group:
        tile.prefetch(group.index, GROUP_WORDS)
        sums = _emit_group(tile, rows, panels)
        scales = [one for panel in panels for one in widen_bfloat16(builder, panel.word(0))]
        for row, inputs in enumerate(rows):
            own = emit_splat(builder, builder.load(inputs.word(PAIRS)))
            for column, scale in enumerate(scales):
                cell, scaled = tile.cell(tile.out, row, column), builder.fmul(sums[row, column], own)
                builder.store(emit_fma(builder, scaled, scale, builder.load(cell, align=4)), cell, align=4)
            inputs.advance(ROUNDED_WORDS)
        for panel in panels:
            panel.advance(GROUP_WORDS)


product_int8 = make_product(_emit, GROUP_WORDS)  # its depth counts groups
