"""LoRA's two thin products. A task takes one adapter, one section of the outputs, and its rows among `TASK_ROWS`.

An update is its A and then its B, in rows of PANEL values. A is [rank / RANKS, input panels, RANKS, PANEL], and B is
[output panels, rank, PANEL]. Each sum has one order, whichever rows are multiplied together.
"""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.memory import Arena
from engine.kernels.cpu.products import codes
from engine.kernels.cpu.products.inputs import as_ints
from engine.kernels.cpu.products.layout import BFLOAT16, FLOAT32
from engine.kernels.cpu.products.packing import ENCODINGS, copy_floats
from engine.kernels.cpu.tiles import LINE_WORDS, PANEL, prefetch_line
from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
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
    words,
)
from engine.kernels.operands import LoraUpdate

RANKS = 4  # that are summed side by side
TASK_ROWS = 64
AHEAD = 1024  # words from what is read to what is prefetched
ADDRESS, RANK, SCALE, ENCODING, FIRST, WIDTH, UPDATE_WORDS = range(7)  # in the table. An update of rank 0 is none

Sums = tuple[Vector, Vector]  # of two rows


class LoraSlots:
    """The adapters of one linear layer. A slot takes its memory when it is first filled, and then keeps it."""

    def __init__(self, slots: int, inputs: int, sections: Sequence[int], rank: int) -> None:
        self.inputs, self.sections, self.rank = inputs, list(sections), _padded(rank, RANKS)
        self.described = torch.zeros(slots, len(sections), UPDATE_WORDS, dtype=torch.int64)
        self.memory: dict[int, Tensor] = {}

    def fill(self, slot: int, updates: Sequence[LoraUpdate | None], arena: Arena) -> None:
        """Packs an adapter into a slot, and points the table at it."""
        if slot not in self.memory and any(updates):
            widths = sum(_padded(self.inputs, PANEL) + _padded(width, PANEL) for width in self.sections)
            self.memory[slot] = arena.take((4 * self.rank * widths,), torch.uint8)
        entries, first, used = [], 0, 0
        for width, update in zip(self.sections, updates, strict=True):
            entry = [0] * UPDATE_WORDS
            if update:
                packed = _pack(update)
                place = self.memory[slot][used : (used := used + packed.nbytes)].copy_(packed.view(torch.uint8))
                bits = struct.unpack("i", struct.pack("f", update.scale))[0]
                entry = [place.data_ptr(), _padded(len(update.a), RANKS), bits, ENCODINGS[packed.dtype], first, width]
            entries.append(entry)
            first += width
        self.described[slot] = torch.tensor(entries)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _pack(update: LoraUpdate) -> Tensor:
    dtype = torch.bfloat16 if update.a.dtype == update.b.dtype == torch.bfloat16 else torch.float32
    rank, panels = _padded(len(update.a), RANKS), []
    for matrix in (update.a.T, update.b):
        panels.append(torch.empty(_padded(len(matrix), PANEL) // PANEL, rank, PANEL, dtype=dtype))
        copy_floats(functional.pad(matrix, (0, rank - matrix.shape[1])), panels[-1])
    return torch.cat([panels[0].unflatten(1, (-1, RANKS)).transpose(0, 1).flatten(), panels[1].flatten()])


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
    inputs, rank, width, rows, thin = op[6], update[RANK], update[WIDTH], as_ints(scratch), at(scratch, 2 * TASK_ROWS)
    weights, factor = floats(update[ADDRESS]), from_bits(update[SCALE])
    for first in range(0, rank, RANKS):
        for pair in range(0, count, 2):
            one, other, own = (
                at(floats(op[0]), rows[pair] * inputs),
                at(floats(op[0]), rows[pair + 1] * inputs),
                weights,
            )
            a = b = c = d = (splat(0.0), splat(0.0))
            for i in range(0, inputs, PANEL):
                x = (_halves(one, i, inputs), _halves(other, i, inputs))
                a = _add_products(a, x, codes.read_floats(own, encoding))
                b = _add_products(b, x, codes.read_floats(at(own, row_words), encoding))
                c = _add_products(c, x, codes.read_floats(at(own, 2 * row_words), encoding))
                d = _add_products(d, x, codes.read_floats(at(own, 3 * row_words), encoding))
                _prefetch(own, RANKS * row_words)
                own = at(own, RANKS * row_words)
            for place, sums in enumerate((a, b, c, d)):
                thin[pair * rank + first + place] = lane_sum(sums[0]) * factor
                thin[(pair + 1) * rank + first + place] = lane_sum(sums[1]) * factor
        weights = at(weights, (inputs + PANEL - 1) // PANEL * RANKS * row_words)

    for first in range(0, width, PANEL):
        for pair in range(0, count, 2):
            a = b = (splat(0.0), splat(0.0))
            for i in range(rank):
                low, high = codes.read_floats(at(weights, i * row_words), encoding)
                left, right = splat(thin[pair * rank + i]), splat(thin[(pair + 1) * rank + i])
                a, b = (fma(left, low, a[0]), fma(left, high, a[1])), (fma(right, low, b[0]), fma(right, high, b[1]))
                _prefetch(at(weights, i * row_words), row_words)
            _add_to(at(floats(op[3]), rows[pair] * op[4] + update[FIRST]), first, width, a)
            if pair + 1 < count:
                _add_to(at(floats(op[3]), rows[pair + 1] * op[4] + update[FIRST]), first, width, b)
        weights = at(weights, rank * row_words)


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
def _prefetch(weights: Pointer, count: int) -> None:
    for word in range(0, count, LINE_WORDS):
        prefetch_line(weights, AHEAD + word)
