"""The register tiles behind every matrix product, attention's included.

The right-hand matrix is cut into panels of PANEL columns, each stored as [depth, PANEL]. An output is one chain of
multiply-adds along the depth, in order, whichever tile computes it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.cpu.vectors import (
    FEATURES,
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
    inlined,
    instruction,
    integer,
    pointer,
)

PANEL = 2 * LANES
LINE_WORDS = 16
MOST_ROWS = 12 if LANES == 16 else 6  # two sums a row, two weights, a factor and a mask must fit the registers
WIDE_ROWS = 2  # so few rows give too few sums to hide a multiply-add's latency, so they take two panels side by side
UNROLL = 48 // MOST_ROWS  # two threads on a core get half its instructions each, so loop overhead has to be rare
WIDE_ZEN = LANES == 16 and "sse4a" in FEATURES  # only AMD has that extension
# A Xeon's core reads fastest from several places at once, and into its first-level cache. Others do best with one.
STREAMS, LOCALITY = (4, 3) if LANES == 16 and not WIDE_ZEN else (1, 2)

Lines = tuple[Pointer, int]  # a matrix's first row or panel, and the 32-bit words from each to the next
EmittedLines = tuple[ir.Value, ir.Value]
Widen = Callable[[ir.IRBuilder, ir.Value], list[ir.Value]]  # a panel's row as two float32 vectors


class Cursor:
    """A pointer that a loop moves along. It is hidden from LLVM, which would work out each row's from the one above."""

    def __init__(self, builder: ir.IRBuilder, first: ir.Value) -> None:
        self._builder, self._slot = builder, cgutils.alloca_once_value(builder, first)

    def word(self, offset: int) -> ir.Value:
        return self._builder.gep(self._builder.load(self._slot), [I64(offset)])

    def advance(self, words: int) -> None:
        moved = self.word(words)
        hidden = self._builder.asm(ir.FunctionType(moved.type, [moved.type]), "", "=r,0", [moved], side_effect=False)
        self._builder.store(hidden, self._slot)


@dataclass(frozen=True)
class RegisterTile:
    """The values from which one shape of tile is emitted: out = start + left @ right, for so many rows and panels."""

    builder: ir.IRBuilder
    rows: int
    panels: int
    left: EmittedLines
    right: EmittedLines
    start: EmittedLines
    out: EmittedLines
    soon: EmittedLines  # weights that will be read next, and are prefetched
    pace: ir.Value  # bytes of `soon` for each cache line of `right`
    turns: ir.Value  # the loop's iterations
    depth: ir.Value

    @property
    def places(self) -> list[tuple[int, int]]:
        """The row and the column, counted in vectors, of each of the tile's sums."""
        return list(itertools.product(range(self.rows), range(2 * self.panels)))

    def word(self, lines: EmittedLines, line: int, offset: ir.Value) -> ir.Value:
        """Emits the address of a word in a row or panel."""
        return self.builder.gep(lines[0], [self.builder.add(self.builder.mul(lines[1], I64(line)), offset)])

    def cell(self, lines: EmittedLines, row: int, column: int) -> ir.Value:
        """Emits the address of a vector in a row."""
        return emit_address(self.builder, self.word(lines, row, I64(0)), I64(column * LANES))

    def cursors(self, lines: EmittedLines, count: int) -> list[Cursor]:
        return [Cursor(self.builder, self.word(lines, line, I64(0))) for line in range(count)]

    def prefetch(self, index: ir.Value, words: int) -> None:
        """Emits one iteration's prefetches of `soon`, for a loop that reads `words` of each panel in an iteration."""
        builder, count = self.builder, _stream_lines(words)
        for panel, stream, line in itertools.product(range(self.panels), range(STREAMS), range(count)):
            first = builder.bitcast(self.word(self.soon, panel, I64(0)), ir.IntType(8).as_pointer())
            turn = builder.add(builder.mul(self.turns, I64(stream)), index)
            address = builder.gep(
                first, [builder.mul(builder.add(builder.mul(turn, I64(count)), I64(line)), self.pace)]
            )
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(LOCALITY), I32(1))


def _stream_lines(words: int) -> int:
    return -(-words // (LINE_WORDS * STREAMS))


@instruction(types.void, pointer, integer)
def prefetch_line(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> None:
    address = emit_address(builder, base, index, ir.IntType(8))
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


@inlined
def prefetch_rows(lines: Lines, first: int, end: int, words: int) -> None:
    """Prefetches the first words of some rows, which lie too far apart for the processor to foresee."""
    for row in range(first, end):
        for word in range(0, words, LINE_WORDS):
            prefetch_line(lines[0], row * lines[1] + word)


def make_product(
    emit: Callable[[RegisterTile], None], turn_words: int, turn_depth: int = 1, wide_rows: int = WIDE_ROWS
) -> Any:
    """Returns a compiled matrix product, built from the tiles that `emit` writes.

    `emit` writes a loop, each iteration of which covers `turn_depth` of the depth and reads `turn_words` of a panel.
    """
    turn_lines = STREAMS * _stream_lines(turn_words)

    @instruction(types.void, integer, integer, *[pointer, integer] * 5, integer, integer, integer)
    def tile(builder: ir.IRBuilder, height: ir.Value, width: ir.Value, *values: ir.Value) -> None:
        end, given = builder.append_basic_block(), (*zip(values[:10:2], values[1:10:2], strict=True), *values[10:])
        shapes = builder.switch(builder.add(builder.mul(width, I64(MOST_ROWS)), height), end)
        for panels, tallest in ((1, MOST_ROWS), (2, wide_rows)):
            for rows in range(1, tallest + 1):
                shapes.add_case(panels * MOST_ROWS + rows, block := builder.append_basic_block())
                builder.position_at_end(block)
                emit(RegisterTile(builder, rows, panels, *given))
                builder.branch(end)
        builder.position_at_end(end)

    @compiled
    def product(
        rows: int, panels: int, depth: int, left: Lines, right: Lines, start: Lines, out: Lines, soon: Lines, words: int
    ) -> None:
        """Computes out = start + left @ right, and meanwhile prefetches `words` of each panel of `soon`, evenly."""
        row, tiles, turns = 0, (rows + MOST_ROWS - 1) // MOST_ROWS, max(1, depth // turn_depth)
        lines = turns * turn_lines
        pace = (4 * words + tiles * lines - 1) // (tiles * lines)  # whole bytes, so the loop only adds to an address
        for index in range(tiles):
            height, panel = (rows - row + tiles - index - 1) // (tiles - index), 0
            while panel < panels:
                width = 2 if height <= wide_rows and panel + 2 <= panels else 1
                a, b = at(left[0], row * left[1]), at(right[0], panel * right[1])
                c, d = at(start[0], row * start[1] + panel * PANEL), at(out[0], row * out[1] + panel * PANEL)
                e = at(soon[0], panel * soon[1] + index * lines * pace // 4)
                if words and index + 1 < tiles:  # the next tile's outputs, which it would otherwise wait for
                    prefetch_rows((d, out[1]), height, min(height + MOST_ROWS, rows - row), PANEL)
                tile(height, width, a, left[1], b, right[1], c, start[1], d, out[1], e, soon[1], pace, turns, depth)
                panel += width
            row += height

    return product


def widen_float32(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    return [builder.load(emit_address(builder, row, I64(start)), align=4) for start in (0, LANES)]


def widen_float16(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    halves = ir.VectorType(ir.HalfType(), LANES)
    addresses = [emit_address(builder, row, I64(start), halves) for start in (0, LANES // 2)]
    return [builder.fpext(builder.load(address, align=2), FLOATS) for address in addresses]


def widen_bfloat16(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    """Emits a panel's row as two float32 vectors.

    Word j holds column j in its low half and column LANES + j in its high half.
    """
    words = builder.load(emit_address(builder, row, I64(0), INTS), align=4)
    halves = builder.shl(words, INTS([16] * LANES)), builder.and_(words, INTS([-(2**16)] * LANES))
    return [builder.bitcast(half, FLOATS) for half in halves]


def _float_product(widen: Widen, row_words: int) -> Any:
    """Returns the matrix product for float weights that `widen` reads, of which a panel's row takes `row_words`."""

    def emit(tile: RegisterTile) -> None:
        builder = tile.builder
        sums = {place: cgutils.alloca_once(builder, FLOATS) for place in tile.places}
        for place, total in sums.items():
            builder.store(builder.load(tile.cell(tile.start, *place), align=4), total)
        rows, panels = tile.cursors(tile.left, tile.rows), tile.cursors(tile.right, tile.panels)

        def multiply(depth: int) -> None:
            for offset in range(depth):
                weights = [half for panel in panels for half in widen(builder, panel.word(offset * row_words))]
                factors = (emit_splat(builder, builder.load(row.word(offset))) for row in rows)
                for row, factor in enumerate(factors):
                    for column, weight in enumerate(weights):
                        total = sums[row, column]
                        builder.store(emit_fma(builder, factor, weight, builder.load(total)), total)
            for cursor in rows + panels:
                cursor.advance(depth if cursor in rows else depth * row_words)

        with cgutils.for_range(builder, builder.udiv(tile.depth, I64(UNROLL))) as turn:
            tile.prefetch(turn.index, UNROLL * row_words)
            multiply(UNROLL)
        with cgutils.for_range(builder, builder.urem(tile.depth, I64(UNROLL))):
            multiply(1)
        for place, total in sums.items():
            builder.store(builder.load(total), tile.cell(tile.out, *place), align=4)

    return make_product(emit, UNROLL * row_words, UNROLL)


product_float32 = _float_product(widen_float32, PANEL)
product_float16 = _float_product(widen_float16, PANEL // 2)
product_bfloat16 = _float_product(widen_bfloat16, PANEL // 2)
