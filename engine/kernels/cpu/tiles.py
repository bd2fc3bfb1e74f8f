"""The register tiles behind every matrix product, attention's included.

The right-hand matrix is cut into panels of PANEL columns, each stored as [depth, PANEL]. An output is one chain of
multiply-adds along the depth, in order, whichever tile computes it.
"""

from collections.abc import Callable, Iterator, Sequence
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
WIDE_ROWS = 2  # so few rows give too few sums to hide a multiply-add's latency, so they take two panels side by side
BYTES = ir.IntType(8).as_pointer()
GROUP_WORDS = (GROUP + 2) * PANEL // 4  # of an 8-bit panel: a row of bfloat16 scales, and then the rows that share them

Widen = Callable[[ir.IRBuilder, ir.Value], list[ir.Value]]  # a panel's row as two float32 vectors
Rows = Iterator[tuple[ir.Value, list[ir.Value]]]  # inside a loop along the depth: its index, and the weights there
Prefetch = Callable[[ir.Value], None]  # called with a turn's number, at least once for each cache line of a panel
Walk = Callable[[ir.IRBuilder, list[ir.Value], ir.Value, Prefetch], AbstractContextManager[Any]]
Lines = tuple[Pointer, int]  # a matrix's first row or panel, and the 32-bit words from each to the next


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


def _lines(words: int) -> int:
    return -(-words // LINE_WORDS)


def _take_turns(builder: ir.IRBuilder, prefetch: Prefetch, index: ir.Value, words: int) -> None:
    for line in range(_lines(words)):
        prefetch(builder.add(builder.mul(index, I64(_lines(words))), I64(line)))


def _walk_plain(widen: Widen, row_words: int) -> Walk:
    @contextmanager
    def walk(builder: ir.IRBuilder, panels: list[ir.Value], depth: ir.Value, prefetch: Prefetch) -> Rows:
        with cgutils.for_range(builder, depth) as loop:
            offset = builder.mul(loop.index, I64(row_words))
            _take_turns(builder, prefetch, loop.index, row_words)
            yield loop.index, [half for panel in panels for half in widen(builder, builder.gep(panel, [offset]))]

    return walk


@contextmanager
def _walk_groups(builder: ir.IRBuilder, panels: list[ir.Value], depth: ir.Value, prefetch: Prefetch) -> Rows:
    with cgutils.for_range(builder, builder.udiv(builder.add(depth, I64(GROUP - 1)), I64(GROUP))) as group:
        start, first = builder.mul(group.index, I64(GROUP_WORDS)), builder.mul(group.index, I64(GROUP))
        scales = [scale for panel in panels for scale in _widen_bfloat16(builder, builder.gep(panel, [start]))]
        _take_turns(builder, prefetch, group.index, GROUP_WORDS)
        count = call_llvm(builder, "llvm.smin.i64", I64, builder.sub(depth, first), I64(GROUP))
        with cgutils.for_range(builder, count) as loop:
            offset = builder.add(start, builder.mul(builder.add(loop.index, I64(2)), I64(PANEL // 4)))
            integers = [half for panel in panels for half in _widen_int8(builder, builder.gep(panel, [offset]))]
            yield builder.add(first, loop.index), list(map(builder.fmul, integers, scales))


@instruction(types.void, pointer, integer, pointer)
def widen_groups(builder: ir.IRBuilder, panel: ir.Value, depth: ir.Value, out: ir.Value) -> None:
    """An 8-bit panel as a float32 one, with the very weights that its own tiles multiply by."""
    with _walk_groups(builder, [panel], depth, lambda turn: None) as (index, weights):
        for half, weight in enumerate(weights):
            place = builder.add(builder.mul(index, I64(PANEL)), I64(half * LANES))
            builder.store(weight, emit_address(builder, out, place), align=4)


def _emit_tile(builder: ir.IRBuilder, rows: int, panels: int, walk: Walk, values: Sequence[ir.Value]) -> None:
    left, right, start, out, soon = zip(values[0:10:2], values[1:10:2], strict=True)
    pace, depth = values[10:]

    def nth(lines: tuple[ir.Value, ir.Value], n: int) -> ir.Value:
        return builder.gep(lines[0], [builder.mul(lines[1], I64(n))])

    def cell(lines: tuple[ir.Value, ir.Value], row: int, column: int) -> ir.Value:
        return emit_address(builder, nth(lines, row), I64(column * LANES))

    def prefetch(turn: ir.Value) -> None:
        for panel in range(panels):
            address = builder.gep(builder.bitcast(nth(soon, panel), BYTES), [builder.mul(turn, pace)])
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    sums = {(r, c): cgutils.alloca_once(builder, FLOATS) for r in range(rows) for c in range(2 * panels)}
    for place, total in sums.items():
        builder.store(builder.load(cell(start, *place), align=4), total)
    with walk(builder, [nth(right, panel) for panel in range(panels)], depth, prefetch) as (index, weights):
        for row in range(rows):
            factor = emit_splat(builder, builder.load(builder.gep(nth(left, row), [index])))
            for column, weight in enumerate(weights):
                total = sums[row, column]
                builder.store(emit_fma(builder, factor, weight, builder.load(total)), total)
    for place, total in sums.items():
        builder.store(builder.load(total), cell(out, *place), align=4)


def _product(walk: Walk, unit: int, unit_lines: int) -> Any:
    """The walk has `unit_lines` turns to prefetch for every `unit` of its depth."""

    @instruction(types.void, integer, integer, *[pointer, integer] * 5, integer, integer)
    def tile(builder: ir.IRBuilder, height: ir.Value, width: ir.Value, *values: ir.Value) -> None:
        end = builder.append_basic_block()
        shapes = builder.switch(builder.add(builder.mul(width, I64(MOST_ROWS)), height), end)
        for panels, tallest in ((1, MOST_ROWS), (2, WIDE_ROWS)):
            for rows in range(1, tallest + 1):
                shapes.add_case(panels * MOST_ROWS + rows, block := builder.append_basic_block())
                builder.position_at_end(block)
                _emit_tile(builder, rows, panels, walk, values)
                builder.branch(end)
        builder.position_at_end(end)

    @compiled
    def product(
        rows: int, panels: int, depth: int, left: Lines, right: Lines, start: Lines, out: Lines, soon: Lines, words: int
    ) -> None:
        """out = start + left @ right. Meanwhile it prefetches `words` of each of as many panels of `soon`, evenly."""
        row, tiles, turns = 0, (rows + MOST_ROWS - 1) // MOST_ROWS, (depth + unit - 1) // unit * unit_lines
        pace = (4 * words + tiles * turns - 1) // (tiles * turns)  # bytes, so that the loop only adds to an address
        for index in range(tiles):
            height, panel = (rows - row + tiles - index - 1) // (tiles - index), 0
            while panel < panels:
                width = 2 if height <= WIDE_ROWS and panel + 2 <= panels else 1
                a, b = at(left[0], row * left[1]), at(right[0], panel * right[1])
                c, d = at(start[0], row * start[1] + panel * PANEL), at(out[0], row * out[1] + panel * PANEL)
                e = at(soon[0], panel * soon[1] + index * turns * pace // 4)
                tile(height, width, a, left[1], b, right[1], c, start[1], d, out[1], e, soon[1], pace, depth)
                panel += width
            row += height

    return product


def _plain_product(widen: Widen, row_words: int) -> Any:
    return _product(_walk_plain(widen, row_words), 1, _lines(row_words))


product_float32 = _plain_product(_widen_float32, PANEL)
product_float16 = _plain_product(_widen_float16, PANEL // 2)
product_bfloat16 = _plain_product(_widen_bfloat16, PANEL // 2)
product_int8 = _product(_walk_groups, GROUP, _lines(GROUP_WORDS))
