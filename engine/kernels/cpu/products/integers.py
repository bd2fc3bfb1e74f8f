"""Products with grouped integer weights, done in integers, which a CPU multiplies twice as fast as floats.

A block's integer sum is exact. It is scaled and added to the output, and then each of its groups' offsets is, in order.
One row multiplies the codes as it unpacks them. More rows share a chunk that is first expanded to 16 bits. Both ways
make the same integers and do the same with them, so a row's result doesn't depend on the others.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.cpu.products import codes
from engine.kernels.cpu.products.inputs import ROW_WORDS, STARTS, SUMS, UNIT, as_ints
from engine.kernels.cpu.products.layout import SLICE, SLICES, Layout
from engine.kernels.cpu.tiles import LINE_WORDS, PANEL, STREAMS, RegisterTile, make_product, prefetch_line
from engine.kernels.cpu.vectors import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    Pointer,
    Real,
    Vector,
    at,
    call_llvm,
    compiled,
    emit_address,
    emit_fma,
    emit_splat,
    fma,
    inlined,
    instruction,
    load,
    pointer,
    splat,
    store,
)

# An expanded chunk starts with the slices and the offsets in a block. Rows of float32 follow: each block's scales, and
# minus each group's offsets. Then come its integers, as int16 [pairs, PANEL, 2].
BLOCK_SLICES, BLOCK_OFFSETS, SCALES = 0, 1, LINE_WORDS
OFFSETS = SCALES + SLICES * PANEL
VALUES = OFFSETS + SLICES * PANEL
PAIRS = SLICE // 2
EXPANDED_WORDS = VALUES + SLICES * PAIRS * PANEL
MULTIPLIER_WORDS = PANEL // 4

Halves = tuple[Vector, Vector]
_as_shorts = instruction(types.CPointer(types.int16), pointer)(lambda b, base: b.bitcast(base, codes.I16.as_pointer()))


@inlined
def _offsets(header: Pointer, layout: Layout, floats: Halves, group: int) -> Halves:
    """Returns a group's offsets, given its block's."""
    if not layout.offset_multipliers:
        return floats
    own = codes.to_floats(codes.read_multipliers(at(header, layout.offset_multipliers + group * MULTIPLIER_WORDS)))
    return floats[0] * own[0], floats[1] * own[1]


@inlined
def _negated(row: Pointer, layout: Layout) -> Halves:
    low, high = codes.read_floats(row, layout.scale_encoding)
    return splat(0.0) - low, splat(0.0) - high


@compiled
def multiply_row(
    layout: Layout, panel: Pointer, slices: int, x: Pointer, bias: Pointer, out: Pointer, soon: Pointer
) -> None:
    """Multiplies one rounded row by a whole panel, and meanwhile prefetches as many words of `soon`."""
    coding, groups = codes.LOOKED_UP if layout.table else layout.bits, layout.block_slices // layout.group_slices
    low, high = load(bias, 0), load(bias, LANES)
    stream, done, group, read = layout.panel_words // STREAMS, 0, 0, 0
    pace, fetched = (stream + slices - 1) // slices, 0
    while done < slices:
        header, total, first_group = at(panel, read), codes.repeat_integer(0), group
        read += layout.header_words
        for index in range(groups):
            sums = codes.repeat_integer(as_ints(x)[STARTS + group])
            for own in range(done, min(done + layout.group_slices, slices)):
                while fetched < (own + 1) * pace:
                    for one in range(STREAMS):
                        prefetch_line(soon, one * stream + fetched)
                    fetched += LINE_WORDS
                inputs = at(x, (own & (SLICES - 1)) * PAIRS)
                sums = codes.add_slice(coding, layout.table, at(panel, read), inputs, sums)
                read += layout.bits * LANES
            if layout.multipliers:
                multipliers = codes.read_multipliers(at(header, layout.multipliers + index * MULTIPLIER_WORDS))
                sums = codes.multiply_integers(sums, multipliers)
            total, done, group = codes.add_integers(total, sums), done + layout.group_slices, group + 1
        scales, whole, unit = codes.read_floats(header, layout.scale_encoding), codes.to_floats(total), splat(x[UNIT])
        low, high = fma(whole[0] * unit, scales[0], low), fma(whole[1] * unit, scales[1], high)
        if layout.offsets:
            shared = _negated(at(header, layout.offsets), layout)
            for index in range(groups):
                offsets, summed = _offsets(header, layout, shared, index), splat(x[SUMS + first_group + index])
                low, high = fma(summed, offsets[0], low), fma(summed, offsets[1], high)
        if done & (SLICES - 1) == 0:
            x, group = at(x, ROW_WORDS), 0
    store(out, 0, low)
    store(out, LANES, high)


@inlined
def _store_row(target: Pointer, index: int, row: Halves) -> None:
    store(target, index, row[0])
    store(target, index + LANES, row[1])


@compiled
def expand(layout: Layout, chunk: Pointer, slices: int, target: Pointer, soon: Pointer, count: int) -> None:
    """Expands the first slices of one chunk of a panel, as `product` reads them, and prefetches words of `soon`."""
    coding, groups = codes.LOOKED_UP if layout.table else layout.bits, layout.block_slices // layout.group_slices
    as_ints(target)[BLOCK_SLICES], as_ints(target)[BLOCK_OFFSETS] = layout.block_slices, groups if layout.offsets else 0
    done, block, pace, fetched = 0, 0, count // SLICES + 1, 0
    while done < slices:
        header, chunk = chunk, at(chunk, layout.header_words)
        _store_row(target, SCALES + block * PANEL, codes.read_floats(header, layout.scale_encoding))
        if layout.offsets:
            shared = _negated(at(header, layout.offsets), layout)
            for index in range(groups):
                _store_row(target, OFFSETS + (block * groups + index) * PANEL, _offsets(header, layout, shared, index))
        for index in range(groups):
            multipliers = codes.repeat_integer(1)
            if layout.multipliers:
                multipliers = codes.read_multipliers(at(header, layout.multipliers + index * MULTIPLIER_WORDS))
            for own in range(done, min(done + layout.group_slices, slices)):
                while fetched < (own + 1) * pace:
                    prefetch_line(soon, fetched)
                    fetched += LINE_WORDS
                values = at(target, VALUES + own * PAIRS * PANEL)
                codes.expand_slice(coding, layout.table, chunk, layout.zero, multipliers, values)
                chunk = at(chunk, layout.bits * LANES)
            done += layout.group_slices
        block += 1


@inlined
def expanded_weight(layout: Layout, expanded: Pointer, index: int, column: int) -> Real:
    """Returns the weight of one input and one output, from an expanded chunk."""
    value = _as_shorts(at(expanded, VALUES + index // 2 * PANEL + column))[index % 2]
    weight = np.float32(value) * expanded[SCALES + index // (layout.block_slices * SLICE) * PANEL + column]
    if layout.offsets:
        weight += expanded[OFFSETS + index // (layout.group_slices * SLICE) * PANEL + column]
    return weight


def _emit_sums(tile: RegisterTile, first: ir.Value, end: ir.Value) -> dict[tuple[int, int], ir.Value]:
    """Emits the integer sums of some slices, and returns them as floats, by row and column."""
    builder = tile.builder
    sums = {place: cgutils.alloca_once_value(builder, INTS([0] * LANES)) for place in tile.places}
    with cgutils.for_range(builder, builder.mul(end, I64(TURNS)), builder.mul(first, I64(TURNS))) as turn:
        tile.prefetch(turn.index, TURN_WORDS)
        pair = builder.mul(turn.index, I64(PAIRS // TURNS))
        inputs = builder.gep(tile.left[0], [pair])
        values = builder.gep(tile.right[0], [builder.mul(pair, I64(PANEL))])
        for step in range(PAIRS // TURNS):
            places = (I64(VALUES + step * PANEL + half * LANES) for half in (0, 1))
            columns = [builder.load(emit_address(builder, values, place, codes.SHORTS), align=4) for place in places]
            for row in range(tile.rows):
                both = codes.emit_pair(builder, inputs, row * ROW_WORDS + step)
                for column, weights in enumerate(columns):
                    total = sums[row, column]
                    builder.store(codes.emit_dot(builder, builder.load(total), both, weights), total)
    return {place: builder.sitofp(builder.load(total), FLOATS) for place, total in sums.items()}


def _emit(tile: RegisterTile) -> None:
    """Emits one tile's loop over the blocks of a chunk."""
    builder, expanded = tile.builder, tile.right[0]
    block_slices, block_offsets = (
        builder.zext(builder.load(emit_address(builder, expanded, I64(place), I32)), I64)
        for place in (BLOCK_SLICES, BLOCK_OFFSETS)
    )

    def panel_row(first: int, index: ir.Value) -> list[ir.Value]:
        row = builder.gep(expanded, [builder.mul(index, I64(PANEL))])
        return [builder.load(emit_address(builder, row, I64(first + half * LANES)), align=4) for half in (0, 1)]

    def row_factor(row: int, place: int, index: ir.Value) -> ir.Value:
        address = builder.gep(builder.gep(tile.left[0], [index]), [I64(row * ROW_WORDS + place)])
        return emit_splat(builder, builder.load(address))

    slices = builder.udiv(tile.depth, I64(TURNS))
    with cgutils.for_range_slice(builder, I64(0), slices, block_slices) as (first, block):
        sums = _emit_sums(
            tile, first, call_llvm(builder, "llvm.smin.i64", I64, builder.add(first, block_slices), slices)
        )
        is_first = builder.icmp_signed("==", first, I64(0))
        base, stride = (builder.select(is_first, *both) for both in zip(tile.start, tile.out, strict=True))
        scales, totals = panel_row(SCALES, block), {}
        for row, column in tile.places:
            scaled = builder.fmul(sums[row, column], row_factor(row, UNIT, I64(0)))
            before = builder.load(tile.cell((base, stride), row, column), align=4)
            totals[row, column] = cgutils.alloca_once_value(builder, emit_fma(builder, scaled, scales[column], before))
        first_group = builder.mul(block, block_offsets)
        with cgutils.for_range(builder, builder.add(first_group, block_offsets), first_group) as group:
            offsets = panel_row(OFFSETS, group.index)
            for (row, column), total in totals.items():
                summed = row_factor(row, SUMS, group.index)
                builder.store(emit_fma(builder, summed, offsets[column], builder.load(total)), total)
        for place, total in totals.items():
            builder.store(builder.load(total), tile.cell(tile.out, *place), align=4)


TURNS = 2  # of a tile's loop, for each slice
TURN_WORDS = 8 * LANES // TURNS
product = make_product(_emit, TURN_WORDS, wide_rows=0)  # its depth counts turns
