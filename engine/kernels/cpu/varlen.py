"""Attention with no cache, within each of many sequences, for encoders and vision towers.

Everything is computed transposed, with a query in each lane, so the softmax never adds across lanes. It is carried from
segment to segment, segments start at fixed positions of their sequence, and a key that a query can't see adds an exact
zero. So a query's result doesn't depend on the other queries, or on where its sequence lies. Scores are in base 2.
"""

import numpy as np
from llvmlite import ir
from numba import types

from engine.kernels.cpu.tiles import PANEL, Lines, prefetch_rows, product_float32
from engine.kernels.cpu.vectors import (
    I64,
    INTS,
    LANES,
    Pointer,
    at,
    compiled,
    emit_address,
    exp2,
    floats,
    if_bit,
    instruction,
    integer,
    ints,
    load,
    maximum,
    pointer,
    scale,
    splat,
    store,
)

TASK_QUERIES = 128
SEGMENT = 128
VALUE_STRIDE = SEGMENT + 16  # a power of two would put every channel in the same cache sets


def scratch_floats(size: int) -> int:
    """Returns the scratch memory that one thread needs for `attend`, in floats."""
    return (1 + SEGMENT) * PANEL + size * (SEGMENT + VALUE_STRIDE) + TASK_QUERIES * (2 * size + 2)


@compiled
def _locate(tile: int, op: Pointer) -> tuple[int, int, int, int, int]:
    """Returns a tile's first position, and its sequence's first query, queries, first key and keys.

    With bounds, sequence i has the tiles from bounds[i] // TASK_QUERIES + i on, of which the last may be empty.
    """
    if not op[10]:
        asking, count = op[12], op[13]
        sequence, own = divmod(tile, (asking + TASK_QUERIES - 1) // TASK_QUERIES)
        return own * TASK_QUERIES, sequence * asking, asking, sequence * count, count
    bounds, low, high = ints(op[10]), 0, op[11]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if bounds[middle] // TASK_QUERIES + middle <= tile else (low, middle)
    first, count = np.int64(bounds[low]), np.int64(bounds[low + 1] - bounds[low])
    return (tile - first // TASK_QUERIES - low) * TASK_QUERIES, first, count, first, count  # type: ignore[return-value]


@compiled
def attend(task: int, op: Pointer, scratch: Pointer) -> None:
    """Runs one task, which is one head of a tile of a sequence's queries.

    `op` holds the queries, keys and values, each with its stride; out; the query heads, their group and their size; the
    bounds and their sequences, or else each sequence's queries and keys; and the distances behind and ahead at which
    a query stops seeing.
    """
    heads, size, behind, ahead = op[7], op[9], op[14], op[15]
    start, first_query, asking, first_key, count = _locate(task // heads, op)
    head, rows = task % heads, min(TASK_QUERIES, asking - start)
    if rows <= 0:
        return
    given_queries = at(floats(op[0]), (first_query + start) * op[1] + head * size)
    given_keys = at(floats(op[2]), first_key * op[3] + head // op[8] * size)
    given_values = at(floats(op[4]), first_key * op[5] + head // op[8] * size)
    out = at(floats(op[6]), ((first_query + start) * heads + head) * size)

    # Each panel of queries has `lines` lines of state: its queries, its weighted sums, its peaks and its total weights.
    zeros, scores, state, lines = scratch, at(scratch, PANEL), at(scratch, (1 + SEGMENT) * PANEL), 2 * size + 2
    keys = at(state, TASK_QUERIES * lines)
    values = at(keys, SEGMENT * size)
    _fill(zeros, 1, 0.0)
    for row in range(0, rows, PANEL):
        queries = at(state, row * lines)
        _fill(queries, lines, 0.0)
        _fill(at(queries, 2 * size * PANEL), 1, -1e30)  # finite even while a query has seen nothing
        _transpose((at(given_queries, row * op[1]), op[1]), (queries, PANEL), min(PANEL, rows - row), size)
        scale(queries, np.log2(np.e) / np.sqrt(size), queries, size * PANEL)

    begin, end = max(0, start + 1 - behind), min(count, start + rows - 1 + ahead)
    for segment in range(begin // SEGMENT * SEGMENT, end, SEGMENT):
        low, high = max(segment, begin), min(segment + SEGMENT, end)
        for key in range(low, high):
            scale(at(given_keys, key * op[3]), 1.0, at(keys, (key - low) * size), size)
        _transpose((at(given_values, low * op[5]), op[5]), (values, VALUE_STRIDE), high - low, size)
        # Each panel prefetches a share of what is read next: the next segment, or else the next head's first.
        coming, shift = (high, 0) if high < end else (begin, size)
        ready = min(SEGMENT, end - coming)
        for row in range(0, rows, PANEL):
            below = min(row + PANEL, rows)
            share = (coming + ready * row // rows, coming + ready * below // rows, size)
            position, queries = start + row, (at(state, row * lines), 0)
            first = max(low, position + 1 - behind)
            depth = min(high, position + PANEL - 1 + ahead) - first
            if depth <= 0:
                continue
            left, sums = (at(keys, (first - low) * size), size), (at(queries[0], size * PANEL), PANEL)
            prefetch_rows((at(given_keys, shift), op[3]), *share)
            product_float32(depth, 1, size, left, queries, (zeros, 0), (scores, PANEL), queries, 0)
            if min(behind, ahead) < count:
                _hide(scores, depth, first - position + 1 - ahead, first - position + behind)
            prefetch_rows((at(given_values, shift), op[5]), *share)
            _weigh(scores, depth, sums[0], size)
            left = (at(values, first - low), VALUE_STRIDE)
            if high == end:
                prefetch_rows((at(given_queries, size), op[1]), row, below, size)
                prefetch_rows((out, heads * size), row, below, size)
            product_float32(size, 1, depth, left, (scores, 0), sums, sums, queries, 0)

    for row in range(0, rows, PANEL):
        results = at(state, row * lines + size * PANEL)
        for lane in range(0, PANEL, LANES):
            factor = splat(1.0) / load(results, (size + 1) * PANEL + lane)
            for i in range(lane, size * PANEL, PANEL):
                store(results, i, load(results, i) * factor)
        _transpose((results, PANEL), (at(out, row * heads * size), heads * size), size, min(PANEL, rows - row))


@compiled
def _hide(scores: Pointer, keys: int, first: int, end: int) -> None:
    """Masks a panel's scores. The lanes from `first` to `end` see the first key, and move up by one for each key."""
    for key in range(keys):
        seeing = (1 << min(max(end + key, 0), PANEL)) - (1 << min(max(first + key, 0), PANEL))
        for lane in range(0, PANEL, LANES):
            store(scores, key * PANEL + lane, if_bit(seeing >> lane, load(scores, key * PANEL + lane), splat(-np.inf)))


@compiled
def _weigh(scores: Pointer, keys: int, sums: Pointer, size: int) -> None:
    """Turns a panel's scores into softmax weights, and rescales what its queries have summed so far to match."""
    peaks, totals = at(sums, size * PANEL), at(sums, (size + 1) * PANEL)
    for lane in range(0, PANEL, LANES):
        highest = load(peaks, lane)
        for i in range(lane, keys * PANEL, PANEL):
            highest = maximum(load(scores, i), highest)
        shrink = exp2(load(peaks, lane) - highest)
        total = load(totals, lane) * shrink
        for i in range(lane, keys * PANEL, PANEL):
            weight = exp2(load(scores, i) - highest)
            store(scores, i, weight)
            total = total + weight
        for i in range(lane, size * PANEL, PANEL):
            store(sums, i, load(sums, i) * shrink)
        store(peaks, lane, highest)
        store(totals, lane, total)


@compiled
def _fill(panel: Pointer, lines: int, value: float) -> None:
    for i in range(0, lines * PANEL, LANES):
        store(panel, i, splat(value))


@instruction(types.void, pointer, integer, pointer, integer)
def _transpose_square(
    builder: ir.IRBuilder, source: ir.Value, source_stride: ir.Value, target: ir.Value, target_stride: ir.Value
) -> None:
    """Transposes LANES rows of LANES values: first as squares of four by four, and then within each of those.

    Shuffles are cheapest when they move whole groups of four lanes, or stay within them.
    """
    lanes = range(LANES)
    rows = [builder.load(emit_address(builder, source, builder.mul(source_stride, I64(i))), align=4) for i in lanes]
    for side in (4, 8)[: LANES // 8]:
        trades = [INTS([j & ~side | own | (LANES if j & side else 0) for j in lanes]) for own in (0, side)]
        rows = [builder.shuffle_vector(rows[i & ~side], rows[i | side], trades[bool(i & side)]) for i in lanes]
    weaves = [INTS([j // 4 * 4 + half + j % 4 // 2 + j % 2 * LANES for j in lanes]) for half in (0, 2)]
    for _ in range(2):
        uppers = [i // 4 * 4 + i % 4 // 2 for i in lanes]
        rows = [builder.shuffle_vector(rows[upper], rows[upper + 2], weaves[i % 2]) for i, upper in enumerate(uppers)]
    for i, row in enumerate(rows):
        builder.store(row, emit_address(builder, target, builder.mul(target_stride, I64(i))), align=4)


@compiled
def _transpose(source: Lines, target: Lines, rows: int, columns: int) -> None:
    for top in range(0, rows, LANES):
        for left in range(0, columns, LANES):
            a, b = at(source[0], top * source[1] + left), at(target[0], left * target[1] + top)
            if top + LANES <= rows and left + LANES <= columns:
                _transpose_square(a, source[1], b, target[1])
                continue
            for row in range(min(LANES, rows - top)):
                for column in range(min(LANES, columns - left)):
                    b[column * target[1] + row] = a[row * source[1] + column]
