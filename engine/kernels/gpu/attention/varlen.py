"""Attention with no cache, and pooling, over sequences that lie end to end.

No grid depends on the sequences' lengths, which the programs read, so a CUDA graph serves any lengths.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.attention.paged import LOG2_E
from engine.kernels.gpu.attention.shares import LOWEST


@triton.jit(do_not_specialize=["sequences"])
def attend_varlen(
    qkv: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    sequences: int,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Runs attention for one head of a tile of a sequence's rows.

    Sequence i has the tiles from bounds[i] // TILE_ROWS + i on, of which the last may be empty.
    """
    WIDTH: tl.constexpr = (QUERIES + 2 * KV) * SIZE
    tile, head = tl.program_id(0), tl.program_id(1)
    low, high = tile * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(bounds + middle) // TILE_ROWS + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first = tl.load(bounds + low)
    count, top = tl.load(bounds + low + 1) - first, (tile - first // TILE_ROWS - low) * TILE_ROWS
    if top >= count:
        return

    own_positions, channels = top + tl.arange(0, TILE_ROWS), tl.arange(0, TILE_CHANNELS)[None, :]
    rows, real = (first + own_positions).to(tl.int64)[:, None], (own_positions < count)[:, None] & (channels < SIZE)
    queries = tl.load(qkv + rows * WIDTH + head * SIZE + channels, real, 0.0)
    keys = qkv + (QUERIES + head // (QUERIES // KV)) * SIZE + channels

    begin, end = 0, count
    if WINDOW is not None:
        begin, end = tl.maximum(top + 1 - WINDOW, 0), tl.minimum(end, top + TILE_ROWS - 1 + WINDOW)
    if CAUSAL:
        end = tl.minimum(end, top + TILE_ROWS)
    peaks = tl.full([TILE_ROWS], LOWEST, tl.float32)
    totals = tl.zeros([TILE_ROWS], tl.float32)
    sums = tl.zeros([TILE_ROWS, TILE_CHANNELS], tl.float32)
    for start in range(begin, end, TILE_POSITIONS):
        positions = start + tl.arange(0, TILE_POSITIONS)
        places = keys + (first + positions).to(tl.int64)[:, None] * WIDTH
        inside = (positions < end)[:, None] & (channels < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(places, inside, 0.0)), input_precision="ieee")
        ages, visible = own_positions[:, None] - positions[None, :], (positions < end)[None, :]
        if CAUSAL:
            visible = visible & (ages >= 0)
        if WINDOW is not None:
            visible = visible & (tl.abs(ages) < WINDOW)
        scores = tl.where(visible, scores * (LOG2_E * SIZE**-0.5), float("-inf"))
        highest = tl.maximum(peaks, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - highest[:, None]), tl.exp2(peaks - highest)
        totals = totals * shrink + tl.sum(weights, 1)
        values = tl.load(places + KV * SIZE, inside, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
        peaks = highest
    tl.store(out + (rows * QUERIES + head) * SIZE + channels, sums / totals[:, None], real)


@triton.jit
def pool(
    x: tl.tensor,
    ranges: tl.tensor,
    out: tl.tensor,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Reduces some columns of one range of rows, to their mean or else their maximum."""
    NEUTRAL: tl.constexpr = 0.0 if MEAN else float("-inf")
    index, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    first, end = tl.load(ranges + 2 * index), tl.load(ranges + 2 * index + 1)
    so_far = tl.full([TILE_ROWS, TILE_COLUMNS], NEUTRAL, tl.float32)
    for start in range(first, end, TILE_ROWS):
        rows = (start + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        real = (rows < end) & (columns < WIDTH)[None, :]
        values = tl.load(x + rows * WIDTH + columns[None, :], real, NEUTRAL).to(tl.float32)
        so_far = so_far + values if MEAN else tl.maximum(so_far, values)
    result = tl.sum(so_far, 0) / (end - first) if MEAN else tl.max(so_far, 0)
    tl.store(out + index * WIDTH + columns, tl.where(first < end, result, 0.0), columns < WIDTH)
