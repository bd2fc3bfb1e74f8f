"""Paged attention. A program takes one span, one KV head and one share of the positions that the span can see.

The cache is [blocks, KV heads, BLOCK_SIZE, head size]. The heads of a group are stacked as rows of one tile, so keys
and values are read once for all of them. A group that is larger than a tile is split among programs.
Scores are kept in base 2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # stands for the peak of a row that has seen nothing, and keeps differences finite


@triton.jit
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    group_ends: tl.tensor,  # or None
    sinks: tl.tensor,  # or None
    out: tl.tensor,  # [rows, QUERIES, shares, SIZE]
    log_totals: tl.tensor,  # [rows, QUERIES, shares], or None when there is one share
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Runs attention for one span and one KV head, over one share of the positions."""
    GROUP: tl.constexpr = QUERIES // KV
    SPLITS: tl.constexpr = (GROUP + TILE_ROWS - 1) // TILE_ROWS
    span = spans + 4 * (tl.num_programs(0) - 1 - tl.program_id(0))  # a prompt's longest spans start first
    head, share, shares = tl.program_id(1) // SPLITS, tl.program_id(2), tl.num_programs(2)
    first_row, tokens, first_position = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    table = tables + tl.load(span + 3)

    lanes, channels = tl.program_id(1) % SPLITS * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.arange(0, TILE_CHANNELS)
    real_rows, real_channels = lanes < tokens * GROUP, channels < SIZE
    rows, heads = (first_row + lanes // GROUP).to(tl.int64), head * GROUP + lanes % GROUP
    own_positions = first_position + lanes // GROUP
    real = real_rows[:, None] & real_channels[None, :]
    queries = tl.load(qkv + ((rows * (QUERIES + 2 * KV) + heads) * SIZE)[:, None] + channels[None, :], real, 0.0)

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
        scores = tl.dot(queries, tl.trans(tl.load(keys + places, written, 0.0)), input_precision="ieee")
        if SOFT_CAP is None:
            scores *= LOG2_E * SIZE**-0.5
        else:  # tanh(x) is 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * SIZE**-0.5 / SOFT_CAP)) - 1) * (LOG2_E * SOFT_CAP)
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
        tile = tl.load(values + places, written, 0.0)
        sums = tl.dot(weights.to(tile.dtype), tile, sums * shrink[:, None], input_precision="ieee")
        peaks = highest

    totals = tl.where(totals == 0, 1.0, totals)  # an empty share, whose lowest peak gives it no weight
    results = (rows * QUERIES + heads) * shares + share
    tl.store(out + (results * SIZE)[:, None] + channels[None, :], sums / totals[:, None], real)
    if log_totals is not None:
        tl.store(log_totals + results, peaks + tl.log2(totals), real_rows)


@triton.jit(do_not_specialize=["shares"])
def merge_shares(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    shares: int,
    SIZE: tl.constexpr,
    TILE_SHARES: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Combines the results of `attend`'s shares by their softmax totals. A program takes one head of one row."""
    result = tl.program_id(0).to(tl.int64)
    lanes, channels = tl.arange(0, TILE_SHARES), tl.arange(0, TILE_CHANNELS)
    places = result * shares + lanes
    logs = tl.load(log_totals + places, lanes < shares, LOWEST)
    weights = tl.exp2(logs - tl.max(logs, 0))
    real = (lanes < shares)[:, None] & (channels < SIZE)[None, :]
    tile = tl.load(parts + (places * SIZE)[:, None] + channels[None, :], real, 0.0)
    tl.store(out + result * SIZE + channels, tl.sum(tile * weights[:, None], 0) / tl.sum(weights, 0), channels < SIZE)
