"""Paged attention for one span and one KV head, on the matrix tiles.

The softmax is carried from segment to segment, and segments start at fixed absolute positions. A position that a row
can't see adds an exact zero. So a row's result doesn't depend on the span that it happens to be in.
"""

import numpy as np

from engine.kernels.cpu.tiles import PANEL, product_float32
from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
    Real,
    at,
    compiled,
    exp,
    floats,
    from_bits,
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
SEGMENT = 8 * BLOCK_SIZE
SCORE_STRIDE = SEGMENT + 16  # a power of two would put every row in the same cache sets


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def scratch_floats(heads: Heads) -> int:
    return BLOCK_SIZE + SPAN_ROWS * heads.group * (2 * padded(heads.size) + SCORE_STRIDE + 2)


@compiled
def attention(task: int, op: Pointer, scratch: Pointer) -> None:
    query_heads, kv_heads, size, block_stride, head_stride = op[0], op[1], op[2], op[5], op[6]
    qkv, out, spans, span_count, window = floats(op[7]), floats(op[8]), ints(op[9]), op[10], op[12]
    head, span = task // span_count, 4 * (task % span_count)
    first_row, tokens, first_position = spans[span], spans[span + 1], spans[span + 2]
    table = ints(op[11] + 4 * spans[span + 3])
    keys, values = at(floats(op[3]), head * head_stride), at(floats(op[4]), head * head_stride)

    # The heads of a group share their keys, so each token gives `group` rows of the products.
    group, panels = query_heads // kv_heads, (size + PANEL - 1) // PANEL
    rows, width = tokens * group, panels * PANEL
    zeros, queries = scratch, at(scratch, BLOCK_SIZE)
    sums = at(queries, rows * width)
    scores = at(sums, rows * width)
    peaks = at(scores, rows * SCORE_STRIDE)
    totals = at(peaks, rows)
    fill(zeros, 0, BLOCK_SIZE, 0.0)
    fill(sums, 0, rows * width, 0.0)
    for row in range(rows):
        source = ((first_row + row // group) * (query_heads + 2 * kv_heads) + head * group + row % group) * size
        scale(at(qkv, source), 1 / np.sqrt(size), at(queries, row * width), size)
        peaks[row], totals[row] = -np.inf, 0.0
        if op[14]:  # a sink counts as seen from the start
            peaks[row], totals[row] = floats(op[14])[head * group + row % group], 1.0

    begin, end = max(0, first_position + 1 - window) // BLOCK_SIZE * BLOCK_SIZE, first_position + tokens
    for segment in range(begin // SEGMENT * SEGMENT, end, SEGMENT):
        low, high = max(segment, begin), min(segment + SEGMENT, end)
        for start in range(low, high, BLOCK_SIZE):
            block, into = table[start // BLOCK_SIZE] * block_stride, (at(scores, start - segment), SCORE_STRIDE)
            filled = (min(BLOCK_SIZE, high - start) + PANEL - 1) // PANEL
            right, soon = (at(keys, block), size * PANEL), (at(values, block), size * PANEL)
            product_float32(rows, filled, size, (queries, width), right, (zeros, 0), into, soon, size * PANEL)
        for row in range(rows):
            seen = first_position + row // group + 1 - segment
            mine = at(scores, row * SCORE_STRIDE)
            if op[13]:
                _cap(at(mine, low - segment), high - low, from_bits(op[13]))
            fill(mine, low - segment, min(seen - window, SEGMENT), -np.inf)
            fill(mine, max(seen, 0), (high - segment + LANES - 1) // LANES * LANES, -np.inf)
            weigh(at(mine, low - segment), high - low, at(peaks, row), at(totals, row), at(sums, row * width), width)
        for start in range(low, high, BLOCK_SIZE):
            block, weights = table[start // BLOCK_SIZE] * block_stride, (at(scores, start - segment), SCORE_STRIDE)
            following = table[min(start + SEGMENT, end - 1) // BLOCK_SIZE] * block_stride
            depth, words = min(BLOCK_SIZE, high - start), BLOCK_SIZE * PANEL
            right, soon = (at(values, block), words), (at(keys, following), words)
            product_float32(rows, panels, depth, weights, right, (sums, width), (sums, width), soon, words)

    for row in range(rows):
        target = ((first_row + row // group) * query_heads + head * group + row % group) * size
        scale(at(sums, row * width), 1 / totals[row], at(out, target), size)


@compiled
def _cap(scores: Pointer, count: int, cap: Real) -> None:
    for i in range(0, count, LANES):
        store(scores, i, splat(cap) - splat(2 * cap) / (splat(1.0) + exp(load(scores, i) * splat(2 / cap))))


@compiled
def weigh(scores: Pointer, count: int, peak: Pointer, total: Pointer, sums: Pointer, width: int) -> None:
    """Turn one row's scores into weights, and bring what it has summed so far to their scale."""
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
def fill(values: Pointer, start: int, end: int, value: float) -> None:
    for i in range(start, end):
        values[i] = value
