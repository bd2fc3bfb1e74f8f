"""The register tiles behind every matrix product, attention's included.

The right-hand matrix is cut into panels of PANEL columns, each stored as [depth, PANEL]. An output is one chain of
multiply-adds along the depth, in order, whichever tile computes it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.cpu.vectors import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    Pointer,
    at,
    call_llvm,
    compiled,
    emit_address,
    emit_fma,
    emit_splat,
    instruction,
    integer,
    pointer,
)

PANEL = 2 * LANES
MOST_ROWS = 6  # twelve sums, two weights, a factor and a mask fill AVX2's sixteen registers

Widen = Callable[[ir.IRBuilder, ir.Value], list[ir.Value]]  # a panel's row as two float32 vectors


def _widen_float32(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    return [builder.load(emit_address(builder, row, I64(start)), align=4) for start in (0, LANES)]


def _widen_float16(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    halves = ir.VectorType(ir.HalfType(), LANES)
    addresses = [emit_address(builder, row, I64(start), halves) for start in (0, LANES // 2)]
    return [builder.fpext(builder.load(address, align=2), FLOATS) for address in addresses]


def _widen_bfloat16(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    """Word j holds column j in its low half and column LANES + j in its high half."""
    words = builder.load(emit_address(builder, row, I64(0), INTS), align=4)
    halves = builder.shl(words, INTS([16] * LANES)), builder.and_(words, INTS([-(2**16)] * LANES))
    return [builder.bitcast(half, FLOATS) for half in halves]


def _tile(rows: int, panels: int, widen: Widen, row_words: int) -> Any:
    @instruction(types.void, *[pointer, integer] * 4, integer, pointer)
    def tile(builder: ir.IRBuilder, *values: ir.Value) -> None:
        left, left_stride, right, panel_stride, start, start_stride, out, out_stride, depth, ahead = values

        def nth(base: ir.Value, stride: ir.Value, n: int) -> ir.Value:
            return builder.gep(base, [builder.mul(stride, I64(n))])

        def cell(base: ir.Value, stride: ir.Value, row: int, column: int) -> ir.Value:
            return emit_address(builder, nth(base, stride, row), I64(column * LANES))

        sums = {(r, c): cgutils.alloca_once(builder, FLOATS) for r in range(rows) for c in range(2 * panels)}
        for place, total in sums.items():
            builder.store(builder.load(cell(start, start_stride, *place), align=4), total)
        with cgutils.for_range(builder, depth) as loop:
            offset = builder.mul(loop.index, I64(row_words))
            weights = []
            for panel in range(panels):
                weights += widen(builder, builder.gep(nth(right, panel_stride, panel), [offset]))
                soon = builder.gep(nth(ahead, panel_stride, panel), [offset])
                call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), soon, I32(0), I32(2), I32(1))
            for row in range(rows):
                factor = emit_splat(builder, builder.load(builder.gep(nth(left, left_stride, row), [loop.index])))
                for column, weight in enumerate(weights):
                    total = sums[row, column]
                    builder.store(emit_fma(builder, factor, weight, builder.load(total)), total)
        for place, total in sums.items():
            builder.store(builder.load(total), cell(out, out_stride, *place), align=4)

    return tile


def _product(widen: Widen, row_words: int) -> Any:
    one, two, three, four, five, six = (_tile(rows, 1, widen, row_words) for rows in range(1, MOST_ROWS + 1))
    # One or two rows give too few sums to hide a multiply-add's latency, so they take panels side by side.
    one_wide, two_wide = _tile(1, 2, widen, row_words), _tile(2, 2, widen, row_words)

    @compiled
    def product(
        rows: int,
        panels: int,
        depth: int,
        left: Pointer,
        left_stride: int,
        right: Pointer,
        panel_stride: int,
        start: Pointer,
        start_stride: int,
        out: Pointer,
        out_stride: int,
        lookahead: int,
    ) -> None:
        """out = start + left @ right. Strides count 32-bit words, as does the distance to prefetch `right` at."""
        row = 0
        for tiles_left in range((rows + MOST_ROWS - 1) // MOST_ROWS, 0, -1):
            height = (rows - row + tiles_left - 1) // tiles_left
            panel = 0
            while panel < panels:
                a, b = at(left, row * left_stride), at(right, panel * panel_stride)
                c, d = at(start, row * start_stride + panel * PANEL), at(out, row * out_stride + panel * PANEL)
                given = (a, left_stride, b, panel_stride, c, start_stride, d, out_stride, depth, at(b, lookahead))
                wide = height <= 2 and panel + 2 <= panels
                if height == 6:
                    six(*given)
                elif height == 5:
                    five(*given)
                elif height == 4:
                    four(*given)
                elif height == 3:
                    three(*given)
                elif height == 2 and wide:
                    two_wide(*given)
                elif height == 2:
                    two(*given)
                elif wide:
                    one_wide(*given)
                else:
                    one(*given)
                panel += 1 + wide
            row += height

    return product


product_float32 = _product(_widen_float32, PANEL)
product_float16 = _product(_widen_float16, PANEL // 2)
product_bfloat16 = _product(_widen_bfloat16, PANEL // 2)
