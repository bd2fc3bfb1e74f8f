"""Rounds a product's inputs to 16-bit integers, with a unit for each chunk of each row.

The unit is as fine as lets no 32-bit sum over the chunk overflow. It keeps 13 to 16 bits, by the weights' range.
The result is [chunks, rows, ROW_WORDS], so the rows of a register tile lie together.
"""

import numpy as np
from llvmlite import ir
from numba import types

from engine.kernels.cpu.products.codes import I16
from engine.kernels.cpu.products.layout import CHUNK, SLICE, SLICES, Layout, layout_at
from engine.kernels.cpu.vectors import (
    I32,
    INTS,
    LANES,
    Pointer,
    at,
    compiled,
    emit_address,
    floats,
    fma,
    instruction,
    integer,
    ints,
    lane_maximum,
    lane_sum,
    load_until,
    maximum,
    pointer,
    splat,
    vector,
)

# After a chunk's integers come its unit, each group's sum, and that sum in units times minus the weights' zero.
UNIT = CHUNK // 2
SUMS = UNIT + 16
STARTS = SUMS + SLICES
ROW_WORDS = STARTS + SLICES

LARGEST = 2**15 - 1
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

as_ints = instruction(types.CPointer(types.int32), pointer)(lambda b, base: b.bitcast(base, I32.as_pointer()))


@instruction(types.void, pointer, integer, vector)
def _store_low_halves(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, value: ir.Value) -> None:
    halves = builder.trunc(builder.bitcast(value, INTS), ir.VectorType(I16, LANES))
    builder.store(halves, emit_address(builder, base, index, halves.type), align=4)


@compiled
def round_inputs(row: int, op: Pointer, scratch: Pointer) -> None:
    """Rounds one row. `op` holds x, the result, the rows, the inputs and the weights' layout."""
    round_row(at(floats(op[0]), row * op[3]), floats(op[1]), row, op[2], op[3], layout_at(op[4]), scratch)


@compiled
def round_row(
    source: Pointer, result: Pointer, row: int, rows: int, inputs: int, layout: Layout, scratch: Pointer
) -> None:
    """Rounds inputs into one row of a result that has so many."""
    largest_sum = np.float32(2**31 // layout.largest - CHUNK)  # of a chunk's sizes, with room for their rounding
    is_summed = layout.offsets != 0 or rows == 1
    for first in range(0, inputs, CHUNK):
        x, width = at(source, first), min(CHUNK, inputs - first)
        out = at(result, (first // CHUNK * rows + row) * ROW_WORDS)
        if layout.input_order:
            for i in range(width):
                scratch[i] = source[ints(layout.input_order)[first + i]]
            x = scratch
        peaks, sizes = splat(0.0), splat(0.0)
        for i in range(0, width, LANES):
            values = load_until(x, i, width, 0.0)
            size = maximum(splat(0.0) - values, values)
            peaks, sizes = maximum(size, peaks), sizes + size
        total = lane_sum(sizes)
        unit = max(lane_maximum(peaks) / np.float32(LARGEST), total / largest_sum, np.float32(1e-30))
        out[UNIT] = unit + (total - total)  # NaN if any input isn't finite
        factor, group = splat(np.float32(1) / unit), layout.group_slices * SLICE
        for place, start in enumerate(range(0, CHUNK, group)):
            sums = splat(0.0)
            for i in range(start, start + group, LANES):
                rounded = fma(load_until(x, i, width, 0.0), factor, splat(ROUNDER))
                _store_low_halves(out, i // 2, rounded)
                sums = sums + (rounded - splat(ROUNDER))
            if is_summed:
                whole = lane_sum(sums)  # exact
                out[SUMS + place], as_ints(out)[STARTS + place] = whole * unit, -layout.zero * np.int32(whole)
