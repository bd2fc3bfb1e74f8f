"""The register tiles behind every matrix product, attention's included.

The right-hand matrix is cut into panels of PANEL columns, each stored as [depth, PANEL]. An output is one chain of
multiply-adds along the depth, in order, whichever tile computes it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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
from engine.kernels.interface import GROUP

PANEL = 2 * LANES
LINE_WORDS = 16
MOST_ROWS = 6  # twelve sums, two weights, a factor and a mask fill AVX2's sixteen registers
GROUP_WORDS = (GROUP + 2) * PANEL // 4  # of an 8-bit panel: a row of bfloat16 scales, and then the rows that share them

Widen = Callable[[ir.IRBuilder, ir.Value], list[ir.Value]]  # a panel's row as two float32 vectors
Rows = Iterator[tuple[ir.Value, list[ir.Value]]]  # inside a loop along the depth: its index, and the weights there
Walk = Callable[[ir.IRBuilder, list[ir.Value], list[ir.Value], ir.Value], AbstractContextManager[Any]]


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


def _widen_int8(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    addresses = [
        emit_address(builder, row, I64(start), ir.VectorType(ir.IntType(8), LANES)) for start in (0, LANES // 4)
    ]
    return [builder.sitofp(builder.load(address, align=1), FLOATS) for address in addresses]


def _prefetch(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value) -> None:
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(base, [offset]), I32(0), I32(2), I32(1))


def _walk_plain(widen: Widen, row_words: int) -> Walk:
    @contextmanager
    def walk(builder: ir.IRBuilder, panels: list[ir.Value], ahead: list[ir.Value], depth: ir.Value) -> Rows:
        with cgutils.for_range(builder, depth) as loop:
            offset, weights = builder.mul(loop.index, I64(row_words)), []
            for panel, soon in zip(panels, ahead, strict=True):
                weights += widen(builder, builder.gep(panel, [offset]))
                _prefetch(builder, soon, offset)
            yield loop.index, weights

    return walk


@contextmanager
def _walk_groups(builder: ir.IRBuilder, panels: list[ir.Value], ahead: list[ir.Value], depth: ir.Value) -> Rows:
    with cgutils.for_range(builder, builder.udiv(builder.add(depth, I64(GROUP - 1)), I64(GROUP))) as group:
        start, first = builder.mul(group.index, I64(GROUP_WORDS)), builder.mul(group.index, I64(GROUP))
        scales = [scale for panel in panels for scale in _widen_bfloat16(builder, builder.gep(panel, [start]))]
        for soon, line in itertools.product(ahead, range(0, GROUP_WORDS, LINE_WORDS)):
            _prefetch(builder, soon, builder.add(start, I64(line)))
        count = call_llvm(builder, "llvm.smin.i64", I64, builder.sub(depth, first), I64(GROUP))
        with cgutils.for_range(builder, count) as loop:
            offset = builder.add(start, builder.mul(builder.add(loop.index, I64(2)), I64(PANEL // 4)))
            integers = [half for panel in panels for half in _widen_int8(builder, builder.gep(panel, [offset]))]
            yield builder.add(first, loop.index), list(map(builder.fmul, integers, scales))


@instruction(types.void, pointer, integer, pointer, pointer)
def widen_groups(builder: ir.IRBuilder, panel: ir.Value, depth: ir.Value, out: ir.Value, ahead: ir.Value) -> None:
    """An 8-bit panel as a float32 one, with the very weights that its own tiles multiply by."""
    with _walk_groups(builder, [panel], [ahead], depth) as (index, weights):
        for half, weight in enumerate(weights):
            place = builder.add(builder.mul(index, I64(PANEL)), I64(half * LANES))
            builder.store(weight, emit_address(builder, out, place), align=4)


def _tile(rows: int, panels: int, walk: Walk) -> Any:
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
        starts, soon = ([nth(base, panel_stride, panel) for panel in range(panels)] for base in (right, ahead))
        with walk(builder, starts, soon, depth) as (index, weights):
            for row in range(rows):
                factor = emit_splat(builder, builder.load(builder.gep(nth(left, left_stride, row), [index])))
                for column, weight in enumerate(weights):
                    total = sums[row, column]
                    builder.store(emit_fma(builder, factor, weight, builder.load(total)), total)
        for place, total in sums.items():
            builder.store(builder.load(total), cell(out, out_stride, *place), align=4)

    return tile


def _product(walk: Walk) -> Any:
    one, two, three, four, five, six = (_tile(rows, 1, walk) for rows in range(1, MOST_ROWS + 1))
    # One or two rows give too few sums to hide a multiply-add's latency, so they take panels side by side.
    one_wide, two_wide = _tile(1, 2, walk), _tile(2, 2, walk)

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


product_float32 = _product(_walk_plain(_widen_float32, PANEL))
product_float16 = _product(_walk_plain(_widen_float16, PANEL // 2))
product_bfloat16 = _product(_walk_plain(_widen_bfloat16, PANEL // 2))
product_int8 = _product(_walk_groups)
