"""Paged attention for one span and one KV head, on the matrix tiles.

The softmax is carried from segment to segment, and segments start at fixed absolute positions. A position that a row
can't see adds an exact zero. So a row's result doesn't depend on the span that it happens to be in, or on whether it
reads a prefix alone or together with others (a cascade).
"""

from typing import Any

import numpy as np

from engine.kernels.cpu.activations import soft_cap
from engine.kernels.cpu.tiles import PANEL, product_float16, product_float32
from engine.kernels.cpu.vectors import (
    CONVERTS_FLOAT16,
    LANES,
    Pointer,
    at,
    compiled,
    exp,
    floats,
    from_bits,
    inlined,
    ints,
    lane_maximum,
    lane_sum,
    largest,
    load,
    scale,
    splat,
    store,
)
from engine.kernels.interface import BLOCK_SIZE, Heads

SPAN_ROWS = 16
CASCADE = 4  # neighbouring sequences that read a common prefix together; more would leave threads without a task
SEGMENT = 8 * BLOCK_SIZE
SCORE_STRIDE = SEGMENT + 16  # a power of two would put every row in the same cache sets

State = tuple[Pointer, Pointer, Pointer, Pointer]  # of some rows: queries, weighted sums, peaks and total weights


def padded(size: int) -> int:
    """Rounds a size up to whole panels."""
    return -(-size // PANEL) * PANEL


def scratch_floats(heads: Heads) -> int:
    """Returns the scratch memory that one thread needs for `attention`, in floats."""
    return BLOCK_SIZE + SPAN_ROWS * heads.group * (2 * padded(heads.size) + SCORE_STRIDE + 2)


@compiled
def attention(task: int, op: Pointer, scratch: Pointer) -> None:
    """Runs one task, which is one KV head of one span, or of a whole cascade."""
    query_heads, kv_heads, size, qkv, out, spans = op[0], op[1], op[2], floats(op[7]), floats(op[8]), ints(op[9])
    head, span = task // op[10], task % op[10]
    if _shared(op, span):  # the cascade's first span does this one's work too
        return
    members, shared = 1, _shared(op, span + 1)
    while _shared(op, span + members):
        shared = min(shared, _shared(op, span + members))
        members += 1

    # The heads of a group share their keys, so each token gives `group` rows of the products.
    first_row, tokens, group = spans[4 * span], spans[4 * span + 1], query_heads // kv_heads
    rows, width = members * tokens * group, (size + PANEL - 1) // PANEL * PANEL
    queries = at(scratch, BLOCK_SIZE + rows * SCORE_STRIDE)
    sums = at(queries, rows * width)
    peaks = at(sums, rows * width)
    totals = at(peaks, rows)
    _fill(scratch, 0, BLOCK_SIZE, 0.0)
    _fill(sums, 0, rows * width, 0.0)
    for row in range(rows):
        source = ((first_row + row // group) * (query_heads + 2 * kv_heads) + head * group + row % group) * size
        scale(at(qkv, source), 1 / np.sqrt(size), at(queries, row * width), size)
        peaks[row], totals[row] = -np.inf, 0.0
        if op[14]:  # a sink counts as seen from the start
            peaks[row], totals[row] = floats(op[14])[head * group + row % group], 1.0

    begin = max(0, spans[4 * span + 2] + 1 - op[12]) // BLOCK_SIZE * BLOCK_SIZE
    if members > 1:
        _fold(op, head, span, rows, begin, shared, (queries, sums, peaks, totals), scratch)
        begin = shared
    for member in range(members):
        top, end = member * group, spans[4 * (span + member) + 2] + tokens
        for row in range(first_row + member, first_row + member + tokens if op[16] else 0):
            end = max(end, spans[4 * (span + member) + 2] + ints(op[16])[row] - (first_row + member) + 1)
        own = (at(queries, top * width), at(sums, top * width), at(peaks, top), at(totals, top))
        _fold(op, head, span + member, tokens * group, begin, end, own, scratch)

    for row in range(rows):
        target = ((first_row + row // group) * query_heads + head * group + row % group) * size
        scale(at(sums, row * width), 1 / totals[row], at(out, target), size)


@compiled
def _shared(op: Pointer, span: int) -> int:
    """Returns how many positions, in whole segments, a decoding span has in the same blocks as the span before it."""
    if span % CASCADE == 0 or span >= op[10]:
        return 0
    a, b = ints(op[9] + 16 * (span - 1)), ints(op[9] + 16 * span)
    if a[1] != 1 or b[1] != 1 or a[0] + 1 != b[0] or max(a[2], b[2]) + CASCADE >= op[12]:
        return 0
    tables, blocks = ints(op[11]), 0
    while blocks < min(a[2], b[2]) // BLOCK_SIZE and tables[a[3] + blocks] == tables[b[3] + blocks]:
        blocks += 1
    return blocks * BLOCK_SIZE // SEGMENT * SEGMENT


@compiled
def _fold(op: Pointer, head: int, span: int, rows: int, begin: int, end: int, state: State, scratch: Pointer) -> None:
    """Adds the positions from `begin` to `end` of a span's sequence to its rows' running softmax."""
    group, size, block_stride, window = op[0] // op[1], op[2], op[5], op[12]
    keys, values = at(floats(op[3]), head * op[6]), at(floats(op[4]), head * op[6])
    first_position, table = ints(op[9])[4 * span + 2], ints(op[11] + 4 * ints(op[9])[4 * span + 3])
    (queries, sums, peaks, totals), zeros, scores = state, scratch, at(scratch, BLOCK_SIZE)
    panels = (size + PANEL - 1) // PANEL
    width, key_words, value_words = panels * PANEL, size * PANEL // op[15], BLOCK_SIZE * PANEL // op[15]
    for segment in range(begin // SEGMENT * SEGMENT, end, SEGMENT):
        low, high = max(segment, begin), min(segment + SEGMENT, end)
        for start in range(low, high, BLOCK_SIZE):
            block, into = table[start // BLOCK_SIZE] * block_stride, (at(scores, start - segment), SCORE_STRIDE)
            filled = (min(BLOCK_SIZE, high - start) + PANEL - 1) // PANEL
            right, soon = (at(keys, block), key_words), (at(values, block), key_words)
            _multiply(op, (rows, filled, size, (queries, width), right, (zeros, 0), into, soon, key_words))
        for row in range(rows):
            seen = first_position + row // group + 1 - segment
            mine = at(scores, row * SCORE_STRIDE)
            if op[13]:
                soft_cap(at(mine, low - segment), high - low, from_bits(op[13]))
            _fill(mine, low - segment, min(seen - window, SEGMENT), -np.inf)
            if op[16]:
                _hide_other_groups(op, span, row // group, segment, high, mine)
                seen = max(seen, high - segment)
            _fill(mine, max(seen, 0), (high - segment + LANES - 1) // LANES * LANES, -np.inf)
            _weigh(at(mine, low - segment), high - low, at(peaks, row), at(totals, row), at(sums, row * width), width)
        for start in range(low, high, BLOCK_SIZE):
            block, weights = table[start // BLOCK_SIZE] * block_stride, (at(scores, start - segment), SCORE_STRIDE)
            following = table[min(start + SEGMENT, end - 1) // BLOCK_SIZE] * block_stride
            right, soon = (at(values, block), value_words), (at(keys, following), value_words)
            depth = min(BLOCK_SIZE, high - start)
            _multiply(op, (rows, panels, depth, weights, right, (sums, width), (sums, width), soon, value_words))


@compiled
def _hide_other_groups(op: Pointer, span: int, token: int, segment: int, end: int, scores: Pointer) -> None:
    """Masks the positions of a segment that come after one token of a span, unless they are of its own group."""
    group_ends, row, own = ints(op[16]), ints(op[9])[4 * span] + token, ints(op[9])[4 * span + 2] + token
    for position in range(max(own + 1, segment), end):
        if group_ends[row + position - own] != group_ends[row]:
            scores[position - segment] = -np.inf


@inlined
def _multiply(op: Pointer, given: tuple[Any, ...]) -> None:
    """Runs the matrix product that reads the cache's dtype."""
    if op[15] == 1:  # one value to a word, so the cache is float32
        product_float32(*given)
    elif CONVERTS_FLOAT16:
        product_float16(*given)


@compiled
def _weigh(scores: Pointer, count: int, peak: Pointer, total: Pointer, sums: Pointer, width: int) -> None:
    """Turns one row's scores into softmax weights, and rescales what the row has summed so far to match."""
    count = (count + LANES - 1) // LANES * LANES
    highest = max(largest(scores, count), peak[0], np.float32(-1e30))  # finite even while the row has seen nothing
    weights = splat(0.0)
    for i in range(0, count, LANES):
        weight = exp(load(scores, i) - splat(highest))
        store(scores, i, weight)
        weights = weights + weight
    shrink = lane_maximum(exp(splat(peak[0] - highest)))
    scale(sums, shrink, sums, width)
    peak[0], total[0] = highest, total[0] * shrink + lane_sum(weights)


@compiled
def _fill(values: Pointer, start: int, end: int, value: float) -> None:
    for i in range(start, end):
        values[i] = value
