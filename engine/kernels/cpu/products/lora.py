"""LoRA's two thin products. A task takes one adapter, one section of the outputs, and its rows among `TASK_ROWS`.

An update is its A and then its B, in rows of PANEL values. A is [rank / RANKS, input panels, RANKS, PANEL], and B is
[output panels / 2, rank, 2, PANEL]. Each sum has one order, whichever rows are multiplied together.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.memory import Arena
from engine.kernels.cpu.products import codes
from engine.kernels.cpu.products.inputs import as_ints
from engine.kernels.cpu.products.layout import BFLOAT16, FLOAT32
from engine.kernels.cpu.products.packing import ENCODINGS, copy_floats
from engine.kernels.cpu.tiles import LINE_WORDS, PANEL, STREAMS, prefetch_line, prefetch_rows
from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
    Real,
    Vector,
    at,
    compiled,
    floats,
    fma,
    from_bits,
    inlined,
    ints,
    lane_sum,
    load_until,
    splat,
    store_until,
    to_bits,
    words,
)
from engine.kernels.operands import LoraUpdate

RANKS = 4  # that are summed side by side
TASK_ROWS = 64
COLUMNS = 256
PAGE_WORDS, STREAM_BITS = 1024, STREAMS.bit_length() - 1
ADDRESS, RANK, SCALE, ENCODING, FIRST, WIDTH, UPDATE_WORDS = range(7)  # in the table. An update of rank 0 is none

Sums = tuple[Vector, Vector]  # of two rows, or of a panel's halves


class LoraSlots:
    """The adapters of one linear layer. A slot takes its memory when it is first filled, and then keeps it."""

    def __init__(self, slots: int, inputs: int, sections: Sequence[int], rank: int) -> None:
        self.inputs, self.sections, self.rank = inputs, list(sections), _padded(rank, RANKS)
        self.described = torch.zeros(slots, len(sections), UPDATE_WORDS, dtype=torch.int64)
        self.memory: dict[int, Tensor] = {}

    def fill(self, slot: int, updates: Sequence[LoraUpdate | None], arena: Arena) -> None:
        """Packs an adapter into a slot, and points the table at it."""
        if slot not in self.memory and any(updates):
            widths = sum(_padded(self.inputs, PANEL) + _padded(width, 2 * PANEL) for width in self.sections)
            self.memory[slot] = arena.take((4 * self.rank * widths,), torch.uint8)
        entries, first, used = [], 0, 0
        for width, update in zip(self.sections, updates, strict=True):
            entry = [0] * UPDATE_WORDS
            if update:
                packed = _pack(update)
                place = self.memory[slot][used : (used := used + packed.nbytes)].copy_(packed.view(torch.uint8))
                bits = to_bits(update.scale)
                entry = [place.data_ptr(), _padded(len(update.a), RANKS), bits, ENCODINGS[packed.dtype], first, width]
            entries.append(entry)
            first += width
        self.described[slot] = torch.tensor(entries)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _pack(update: LoraUpdate) -> Tensor:
    dtype = torch.bfloat16 if update.a.dtype == update.b.dtype == torch.bfloat16 else torch.float32
    rank, panels = _padded(len(update.a), RANKS), []
    for matrix, unit in ((update.a.T, PANEL), (update.b, 2 * PANEL)):
        panels.append(torch.empty(_padded(len(matrix), unit) // PANEL, rank, PANEL, dtype=dtype))
        copy_floats(functional.pad(matrix, (0, rank - matrix.shape[1], 0, -len(matrix) % unit)), panels[-1])
    a, b = panels[0].unflatten(1, (-1, RANKS)).transpose(0, 1), panels[1].unflatten(0, (-1, 2)).transpose(1, 2)
    return torch.cat([a.flatten(), b.flatten()])


@compiled
def add_updates(task: int, op: Pointer, scratch: Pointer) -> None:
    """Runs one task, with TASK_ROWS * (rank + 2) floats of scratch.

    `op` holds x, the table, the rows' adapters, out, the words between its rows, the rows, the inputs and the sections.
    """
    index, block = divmod(task, (op[5] + TASK_ROWS - 1) // TASK_ROWS)
    update, rows, count = words(op[1] + 8 * index * UPDATE_WORDS), as_ints(scratch), 0
    for row in range(block * TASK_ROWS, min((block + 1) * TASK_ROWS, op[5] if update[RANK] else 0)):
        if ints(op[2])[row] == index // op[7]:
            rows[count], rows[count + 1], count = row, row, count + 1  # rows go in pairs, and an odd one twice
    if count and update[ENCODING] == BFLOAT16:
        _multiply(op, update, count, scratch, BFLOAT16, PANEL // 2)
    elif count:
        _multiply(op, update, count, scratch, FLOAT32, PANEL)


@inlined
def _multiply(op: Pointer, update: Pointer, count: int, scratch: Pointer, encoding: int, row_words: int) -> None:
    rows, thin = as_ints(scratch), at(scratch, 2 * TASK_ROWS)
    _shrink(op, update, rows, count, thin, encoding, row_words)
    _expand(op, update, rows, count, thin, encoding, row_words)


@inlined
def _shrink(op: Pointer, update: Pointer, rows: Pointer, count: int, thin: Pointer, encoding: int, step: int) -> None:
    """Writes [count, rank]: the rows' products with A, scaled. `step` is the words in a row of a panel."""
    inputs, rank, weights, factor = op[6], update[RANK], floats(update[ADDRESS]), from_bits(update[SCALE])
    for first in range(0, rank, RANKS):
        for pair in range(0, count, 2):
            one, other = at(floats(op[0]), rows[pair] * inputs), at(floats(op[0]), rows[pair + 1] * inputs)
            place = first * ((inputs + PANEL - 1) // PANEL) * step
            a = b = c = d = (splat(0.0), splat(0.0))
            for i in range(0, inputs, PANEL):
                x = (_halves(one, i, inputs), _halves(other, i, inputs))
                a = _add_products(a, x, codes.read_floats(at(weights, place), encoding))
                b = _add_products(b, x, codes.read_floats(at(weights, place + step), encoding))
                c = _add_products(c, x, codes.read_floats(at(weights, place + 2 * step), encoding))
                d = _add_products(d, x, codes.read_floats(at(weights, place + 3 * step), encoding))
                if not pair:
                    _prefetch(weights, place, RANKS * step)
                place += RANKS * step
            own, others = at(thin, pair * rank + first), at(thin, (pair + 1) * rank + first)
            own[0], own[1], own[2], own[3] = _totals((a[0], b[0], c[0], d[0]), factor)
            others[0], others[1], others[2], others[3] = _totals((a[1], b[1], c[1], d[1]), factor)


@inlined
def _expand(op: Pointer, update: Pointer, rows: Pointer, count: int, thin: Pointer, encoding: int, step: int) -> None:
    """Adds the thin rows' products with B to the outputs, some columns at a time, whose weights stay cached."""
    rank, width, weights, out = update[RANK], update[WIDTH], floats(update[ADDRESS]), at(floats(op[3]), update[FIRST])
    for left in range(0, width, COLUMNS):
        for pair in range(0, count, 2):
            one, other = at(out, rows[pair] * op[4]), at(out, rows[pair + 1] * op[4])
            for first in range(left, min(left + COLUMNS, width), 2 * PANEL):
                place = (op[6] + PANEL - 1 + first) // PANEL * rank * step
                a = b = c = d = (splat(0.0), splat(0.0))
                for i in range(rank):
                    low = codes.read_floats(at(weights, place + 2 * i * step), encoding)
                    high = codes.read_floats(at(weights, place + (2 * i + 1) * step), encoding)
                    own, others = splat(thin[pair * rank + i]), splat(thin[(pair + 1) * rank + i])
                    a, b = _add_scaled(a, own, low), _add_scaled(b, own, high)
                    c, d = _add_scaled(c, others, low), _add_scaled(d, others, high)
                    if not pair and not i % 2:
                        _prefetch(weights, place + 2 * i * step, 4 * step)
                for ahead in range(pair + 2, min(pair + 4, count)):
                    prefetch_rows((at(out, first), op[4]), rows[ahead], rows[ahead] + 1, 2 * PANEL)
                _add_to(one, first, width, a)
                _add_to(one, first + PANEL, width, b)
                if pair + 1 < count:
                    _add_to(other, first, width, c)
                    _add_to(other, first + PANEL, width, d)


@inlined
def _totals(sums: tuple[Vector, ...], factor: Real) -> tuple[Real, ...]:
    a, b, c, d = sums
    return lane_sum(a) * factor, lane_sum(b) * factor, lane_sum(c) * factor, lane_sum(d) * factor


@inlined
def _add_scaled(sums: Sums, factor: Vector, weights: Sums) -> Sums:
    return fma(factor, weights[0], sums[0]), fma(factor, weights[1], sums[1])


@inlined
def _halves(row: Pointer, first: int, end: int) -> Sums:
    return load_until(row, first, end, 0.0), load_until(row, first + LANES, end, 0.0)


@inlined
def _add_products(sums: Sums, x: tuple[Sums, Sums], weights: Sums) -> Sums:
    (one, other), (low, high) = x, weights
    return fma(one[1], high, fma(one[0], low, sums[0])), fma(other[1], high, fma(other[0], low, sums[1]))


@inlined
def _add_to(out: Pointer, first: int, end: int, halves: Sums) -> None:
    low, high = _halves(out, first, end)
    store_until(out, first, end, low + halves[0])
    store_until(out, first + LANES, end, high + halves[1])


@inlined
def _prefetch(weights: Pointer, place: int, count: int) -> None:
    """Prefetches `count` words for those at `place`, from the next STREAMS pages at once, as the products do.

    After an update come the same adapter's next ones.
    """
    block = STREAMS * PAGE_WORDS
    first = (place & -block) + block + ((place & (block - 1)) >> STREAM_BITS)
    for word in range(0, count // STREAMS, LINE_WORDS):
        for stream in range(STREAMS):
            prefetch_line(weights, first + stream * PAGE_WORDS + word)
