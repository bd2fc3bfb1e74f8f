"""A mixture of experts as ordinary products: each block of rows that chose one expert is multiplied by its matrices.

A pair is a row and one of its experts. Routing sorts the pairs by expert, and cuts them into blocks. The number of
blocks is fixed when a step is captured, so some are empty, and the others are spread evenly among them. A product's
result doesn't depend on its other rows, and a row adds up its experts in their rank's order, so neither does this.
"""

import math

import numpy as np

from engine.kernels.cpu.activations import gate_row
from engine.kernels.cpu.products import inputs, linear
from engine.kernels.cpu.products.layout import CHUNK, GROUPED, layout_at
from engine.kernels.cpu.tiles import Lines
from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
    at,
    compiled,
    floats,
    fma,
    ints,
    load_until,
    scale,
    splat,
    store_until,
    words,
)

# The 32-bit words of a pair and of a block. `NEXT` is the first block from this one on that isn't empty, or else 0.
WEIGHT, PLACE, OWNER, PAIR_WORDS = range(4)  # its place among the sorted pairs, and its block
EXPERT, FIRST, ROWS, NEXT, BLOCK_WORDS = range(5)
VALUES, LAYOUT, BIAS, EXPERT_WORDS = range(4)  # the 64-bit words of an expert in a table: three addresses


def most_blocks(pairs: int, experts: int) -> int:
    return min(pairs, experts + pairs // linear.BLOCK_ROWS)


@compiled
def route(op: Pointer, scratch: Pointer) -> None:
    """Chooses every row's experts, and writes the pairs and the blocks. It needs 4 words of scratch for each expert.

    `op` holds the logits, the pairs, the blocks and their number, the rows, the experts, top_k, whether the weights
    are normalised, and any scales.
    """
    pairs, blocks, slots, rows, experts, top_k = ints(op[1]), ints(op[2]), op[3], op[4], op[5], op[6]
    counts, starts = inputs.as_ints(at(scratch, experts)), inputs.as_ints(at(scratch, 2 * experts))
    first_blocks = inputs.as_ints(at(scratch, 3 * experts))
    for expert in range(experts):
        counts[expert] = 0
    for row in range(rows):
        _choose(op, row, scratch)
    for pair in range(0, rows * top_k * PAIR_WORDS, PAIR_WORDS):  # for now, its expert and its place among that one's
        pairs[pair + PLACE] = counts[pairs[pair + OWNER]]
        counts[pairs[pair + OWNER]] += 1
    used = placed = 0
    for expert in range(experts):
        starts[expert], first_blocks[expert] = placed, used
        placed, used = placed + counts[expert], used + (counts[expert] + linear.BLOCK_ROWS - 1) // linear.BLOCK_ROWS
    for slot in range(slots):
        blocks[slot * BLOCK_WORDS + ROWS] = 0
    for pair in range(0, rows * top_k * PAIR_WORDS, PAIR_WORDS):
        expert, (index, within) = pairs[pair + OWNER], divmod(np.int64(pairs[pair + PLACE]), linear.BLOCK_ROWS)
        pairs[pair + OWNER] = slot = (first_blocks[expert] + index) * slots // used
        pairs[pair + PLACE] += starts[expert]
        blocks[slot * BLOCK_WORDS + EXPERT], blocks[slot * BLOCK_WORDS + FIRST] = expert, pairs[pair + PLACE] - within
        blocks[slot * BLOCK_WORDS + ROWS] = within + 1
    following = 0
    for slot in range(slots - 1, -1, -1):
        following = slot if blocks[slot * BLOCK_WORDS + ROWS] else following
        blocks[slot * BLOCK_WORDS + NEXT] = following


@compiled
def _choose(op: Pointer, row: int, left: Pointer) -> None:
    """Writes one row's experts and their weights. Even logits that aren't finite choose experts that exist."""
    experts, top_k, logits = op[5], op[6], at(floats(op[0]), row * op[5])
    chosen, weights = (ints(op[1] + 4 * row * top_k * PAIR_WORDS), floats(op[1] + 4 * row * top_k * PAIR_WORDS))
    for expert in range(experts):
        left[expert] = -np.inf if math.isnan(logits[expert]) else logits[expert]
    total = np.float32(0)
    for pair in range(0, top_k * PAIR_WORDS, PAIR_WORDS):
        best, highest = 0, np.float32(-np.inf)
        for expert in range(experts - 1, -1, -1):
            if left[expert] >= highest:
                best, highest = expert, left[expert]
        chosen[pair + OWNER], left[best] = best, np.nan
        weights[pair + WEIGHT] = math.exp(logits[best] - logits[chosen[OWNER]])
        total += weights[pair + WEIGHT]
    for expert in range(0 if op[7] else experts):
        if not math.isnan(left[expert]):
            total += math.exp(left[expert] - logits[chosen[OWNER]])
    for pair in range(0, top_k * PAIR_WORDS, PAIR_WORDS):
        weights[pair + WEIGHT] *= (floats(op[8])[chosen[pair + OWNER]] if op[8] else np.float32(1)) / total


@compiled
def arrange(pair: int, op: Pointer, scratch: Pointer) -> None:
    """Puts one pair's inputs where its expert's product reads them. They are its row of x, or its gated hidden row.

    `op` holds x, the result, the pairs, the blocks, the table, the width, top_k or 0 for hidden rows, and the gate.
    """
    own, width = ints(op[2] + 4 * pair * PAIR_WORDS), op[5]
    block = ints(op[3] + 4 * own[OWNER] * BLOCK_WORDS)
    layout = layout_at(words(op[4])[block[EXPERT] * EXPERT_WORDS + LAYOUT])
    if op[6]:
        source = at(floats(op[0]), pair // op[6] * width)
    else:
        source = at(scratch, CHUNK)
        gate_row(at(floats(op[0]), 2 * own[PLACE] * width), source, width, op[7], op[8], op[9])
    target = at(floats(op[1]), block[FIRST] * linear.arranged_words(width))
    row, rows = np.int64(own[PLACE] - block[FIRST]), np.int64(block[ROWS])
    if layout.encoding == GROUPED:
        inputs.round_row(source, target, row, rows, width, layout, scratch)
    elif rows > linear.FEW_ROWS[layout.encoding]:
        linear.copy_row(source, target, row, rows, width)
    else:
        scale(source, 1.0, at(target, row * width), width)


@compiled
def as_linear(task: int, op: Pointer, product: Pointer) -> int:
    """Writes the arguments of the product that a task is part of, and returns its task there, or -1 if it is empty.

    `op` holds the arranged inputs, the table, the blocks, out, the inputs and outputs, the panels in a task, and the
    tasks in a block.
    """
    block = ints(op[2] + 4 * (task // op[7]) * BLOCK_WORDS)
    if not block[ROWS]:
        return -1
    expert, rows = words(op[1] + 8 * block[EXPERT] * EXPERT_WORDS), np.int64(block[ROWS])
    x, out = op[0] + 4 * block[FIRST] * linear.arranged_words(op[4]), op[3] + 4 * block[FIRST] * op[5]
    arguments = (x, expert[VALUES], expert[BIAS], out, rows, op[4], op[5], expert[LAYOUT], op[6], op[7], rows)
    for index, word in enumerate(arguments):
        product[index] = word
    product[11], product[14] = 0, op[5]
    return task % op[7]


@compiled
def weights_of(task: int, op: Pointer) -> Lines:
    """Returns where the weights begin of the first task from this one on that isn't empty."""
    slot = ints(op[2])[task // op[7] * BLOCK_WORDS + NEXT]
    expert = words(op[1] + 8 * ints(op[2])[slot * BLOCK_WORDS + EXPERT] * EXPERT_WORDS)
    panel_words, first = layout_at(expert[LAYOUT]).panel_words, task % op[7] * op[6] if slot == task // op[7] else 0
    return at(floats(expert[VALUES]), first * panel_words), panel_words


@compiled
def combine(row: int, op: Pointer) -> None:
    """Adds up one row's weighted experts. `op` holds their outputs, the pairs, out, the width and top_k."""
    width, top_k = op[3], op[4]
    out = at(floats(op[2]), row * width)
    for rank, pair in enumerate(range(row * top_k * PAIR_WORDS, (row + 1) * top_k * PAIR_WORDS, PAIR_WORDS)):
        own, weight = at(floats(op[0]), ints(op[1])[pair + PLACE] * width), splat(floats(op[1])[pair + WEIGHT])
        for i in range(0, width, LANES):
            so_far = load_until(out, i, width, 0.0) if rank else splat(0.0)
            store_until(out, i, width, fma(load_until(own, i, width, 0.0), weight, so_far))
