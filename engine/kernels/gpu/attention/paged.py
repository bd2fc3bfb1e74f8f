"""Paged attention. A program takes one span, one KV head and one share of the positions that the span can see.

The cache is [blocks, KV heads, BLOCK_SIZE, head size]. The heads of a group are stacked as rows of one tile, so keys
and values are read once for all of them. A group that is larger than a tile is split among programs.
Scores are kept in base 2. FP8 keys and values are multiplied as float16, which holds them exactly.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.attention.fp8 import as_float16, decoded
from engine.kernels.gpu.attention.shares import ITEM_FIELDS, LOWEST

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    counts: tl.tensor,  # these two are from `plan_shares`
    items: tl.tensor,
    tables: tl.tensor,
    group_ends: tl.tensor,  # or None
    sinks: tl.tensor,  # or None
    out: tl.tensor,  # for the spans that have one share
    parts: tl.tensor,  # float32 [programs, TILE_ROWS, SIZE], for the others
    log_totals: tl.tensor,  # float32 [programs, TILE_ROWS]
    key_scale: float,
    value_scale: float,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    FP8: tl.constexpr,  # the cache's format, or None
    NATIVE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Runs attention for one span and one KV head, over one share of the positions."""
    GROUP: tl.constexpr = QUERIES // KV
    SPLITS: tl.constexpr = (GROUP + TILE_ROWS - 1) // TILE_ROWS
    item, program = tl.program_id(0) // (KV * SPLITS), tl.program_id(0) % (KV * SPLITS)
    fields = items + item * ITEM_FIELDS
    index, share, shares = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    if item >= tl.load(counts):
        return
    span, head = spans + 4 * index, program // SPLITS
    first_row, tokens, first_position = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    table = tables + tl.load(span + 3)

    lanes, channels = program % SPLITS * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.arange(0, TILE_CHANNELS)
    real_rows, real_channels = lanes < tokens * GROUP, channels < SIZE
    rows, heads = (first_row + lanes // GROUP).to(tl.int64), head * GROUP + lanes % GROUP
    own_positions = first_position + lanes // GROUP
    real = real_rows[:, None] & real_channels[None, :]
    queries = tl.load(qkv + ((rows * (QUERIES + 2 * KV) + heads) * SIZE)[:, None] + channels[None, :], real, 0.0)
    factor = SIZE**-0.5
    if FP8 is not None:
        factor = key_scale * factor
        if queries.dtype.is_bf16():
            queries, power = as_float16(queries)
            factor *= power

    begin, end = 0, first_position + tokens
    if group_ends is not None:
        last_positions = tl.load(group_ends + rows, real_rows, first_row - 1) - first_row + first_position
        end = tl.maximum(end, tl.max(last_positions, 0) + 1)
    if WINDOW is not None:
        oldest = tl.maximum(first_position + 1 - WINDOW, 0)
        begin = oldest // TILE_POSITIONS * TILE_POSITIONS
    length = tl.cdiv(tl.cdiv(end - begin, TILE_POSITIONS), shares) * TILE_POSITIONS
    begin += share * length
    end = tl.minimum(end, begin + length)

    peaks = tl.full([TILE_ROWS], LOWEST, tl.float32)
    totals = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None:  # the first share has seen them from the start
        peaks = tl.where(share == 0, tl.load(sinks + heads) * LOG2_E, peaks)
        totals = tl.where(share == 0, 1.0, totals)
    sums = tl.zeros([TILE_ROWS, TILE_CHANNELS], tl.float32)
    for start in range(begin, end, TILE_POSITIONS):
        positions = start + tl.arange(0, TILE_POSITIONS)
        wanted = positions < end
        if WINDOW is not None:
            wanted = wanted & (positions >= oldest)
        blocks = tl.load(table + positions // BLOCK_SIZE, wanted, 0).to(tl.int64)
        places = (((blocks * KV + head) * BLOCK_SIZE + positions % BLOCK_SIZE) * SIZE)[:, None] + channels[None, :]
        written = wanted[:, None] & real_channels[None, :]  # the rest may hold anything, even NaN
        tile = _load(keys + places, written, queries.dtype, FP8, NATIVE)
        scores = tl.dot(queries, tl.trans(tile), input_precision="ieee")
        if SOFT_CAP is None:
            scores *= factor * LOG2_E
        else:  # tanh(x) is 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (factor * (2 / SOFT_CAP))) - 1) * (LOG2_E * SOFT_CAP)
        visible = positions[None, :] <= own_positions[:, None]
        if group_ends is not None:  # text may lie among a group's rows, and stays hidden from those before it
            shift = first_row - first_position
            key_ends = tl.load(group_ends + (positions + shift), wanted & (positions >= first_position), -2)
            visible = visible | ((key_ends - shift)[None, :] == last_positions[:, None])
        if WINDOW is not None:
            visible = visible & (own_positions[:, None] - positions[None, :] < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        highest = tl.maximum(peaks, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - highest[:, None]), tl.exp2(peaks - highest)
        totals = totals * shrink + tl.sum(weights, 1)
        tile = _load(values + places, written, queries.dtype, FP8, NATIVE)
        sums = tl.dot(weights.to(tile.dtype), tile, sums * shrink[:, None], input_precision="ieee")
        peaks = highest

    totals = tl.where(totals == 0, 1.0, totals)  # an empty share, whose lowest peak gives it no weight
    sums *= ((1.0 if FP8 is None else value_scale) / totals)[:, None]
    if shares == 1:
        tl.store(out + ((rows * QUERIES + heads) * SIZE)[:, None] + channels[None, :], sums, real)
    else:
        results = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        tl.store(parts + (results * SIZE)[:, None] + channels[None, :], sums, real)
        tl.store(log_totals + results, peaks + tl.log2(totals), real_rows)


@triton.jit
def _load(
    places: tl.tensor, real: tl.tensor, DTYPE: tl.constexpr, FP8: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    tile = tl.load(places, real, 0)
    if FP8 is not None:
        tile = decoded(tile, FP8, NATIVE).to(DTYPE)
    return tile
