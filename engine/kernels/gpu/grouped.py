"""A mixture of experts: routing, products for all experts at once, and each row's weighted sum.

A pair is a row and one of its experts, and is numbered row * TOP_K + the expert's rank. Routing lists each expert's
pairs in the order in which they arrive, on which no result depends. The grids depend only on the number of rows.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.linear import packed_sums
from engine.kernels.gpu.rowwise import activated


@triton.jit(do_not_specialize=["row_count"])
def route(
    logits: tl.tensor,
    scales: tl.tensor,  # or None
    counts: tl.tensor,  # [EXPERTS]: the pairs of each, which start at 0
    members: tl.tensor,  # [EXPERTS, rows]: those pairs
    chosen: tl.tensor,  # [pairs]: the expert of each
    weights: tl.tensor,  # [pairs]
    row_count: int,
    stride: int,  # of the logits' rows
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
) -> None:
    """Chooses and weighs the experts of some rows, and adds the pairs to those experts' lists."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    experts = tl.broadcast_to(tl.arange(0, TILE_EXPERTS)[None, :], (TILE_ROWS, TILE_EXPERTS))
    real = (rows < row_count) & (experts < EXPERTS)
    scores = tl.load(logits + rows.to(tl.int64) * stride + experts, real, float("-inf")).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("inf"))  # a row with NaN still gets TOP_K different experts

    ranks = tl.full((TILE_ROWS, TILE_EXPERTS), TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = ranks == TOP_K
        best = tl.max(tl.where(free, scores, float("-inf")), 1, keep_dims=True)
        first = tl.min(tl.where(free & (scores == best), experts, TILE_EXPERTS), 1, keep_dims=True)
        ranks = tl.where(experts == first, rank, ranks)
    taken, pairs = real & (ranks < TOP_K), rows * TOP_K + ranks

    odds = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    odds /= tl.sum(tl.where(taken, odds, 0.0) if NORMALIZED else odds, 1, keep_dims=True)
    if scales is not None:
        odds *= tl.load(scales + experts, taken, 0.0)
    tl.store(weights + pairs, odds, taken)
    tl.store(chosen + pairs, experts, taken)
    places = tl.atomic_add(counts + experts, 1, taken, sem="relaxed")
    tl.store(members + experts * row_count + places, pairs, taken)


@triton.jit
def reorder(
    x: tl.tensor,
    orders: tl.tensor,  # [experts, WIDTH]
    chosen: tl.tensor,
    out: tl.tensor,  # [pairs, WIDTH]
    PAIRS_A_ROW: tl.constexpr,  # of `x`
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes a pair's inputs in the order of its expert's columns."""
    pair, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    order = tl.load(orders + tl.load(chosen + pair) * WIDTH + columns, columns < WIDTH, 0)
    tl.store(out + pair * WIDTH + columns, tl.load(x + pair // PAIRS_A_ROW * WIDTH + order), columns < WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def grouped_product(
    x: tl.tensor,
    dense: tl.tensor,  # [EXPERTS, OUTPUTS, INPUTS], or None
    packed: tl.tuple,  # or else a PackedWeight, with the experts' padded outputs end to end
    biases: tl.tensor,  # [EXPERTS, OUTPUTS], or None
    counts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,  # [pairs, shares, OUTPUTS], or with a gate [pairs, OUTPUTS / 2]
    row_count: int,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,  # of `x`
    GATE: tl.constexpr,  # None, an activation, or "clamped" with the next two
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Multiplies a tile of one expert's pairs by some of its outputs, over one share of the inputs.

    The grid's second axis is the shares and the tiles of outputs. Its last and first number the tiles of pairs, so
    that a few neighbours, which mostly have the same expert, read the same weights at the same time.
    """
    expert, first, count = _find_tile(
        counts, tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), EXPERTS, TILE_EXPERTS, TILE_ROWS
    )
    if first >= count:
        return
    places = first + tl.arange(0, TILE_ROWS)[None, :]
    real = places < count
    pairs = tl.load(members + expert * row_count + places, real, 0)
    starts = (pairs // PAIRS_A_ROW).to(tl.int64) * INPUTS

    TILES: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    WIDTH: tl.constexpr = OUTPUTS if GATE is None else OUTPUTS // 2
    tile, share, shares = tl.program_id(1) % TILES, tl.program_id(1) // TILES, tl.num_programs(1) // TILES
    lanes = tl.arange(0, TILE_OUTPUTS)
    if GATE is None:
        columns = tile * TILE_OUTPUTS + lanes
        outputs = columns
    else:  # a thread holds the sums of lanes that are 8 apart, so those are a gate and its up projection
        columns = tile * (TILE_OUTPUTS // 2) + tl.arange(0, TILE_OUTPUTS // 2)
        outputs = tile * (TILE_OUTPUTS // 2) + lanes // 16 * 8 + lanes % 8 + lanes // 8 % 2 * WIDTH

    STRIPS: tl.constexpr = (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS
    begin, end = share * STRIPS // shares, (share + 1) * STRIPS // shares
    if dense is None:
        sums = packed_sums(x, starts, real, packed, expert * PADDED_OUTPUTS + outputs, begin, end, INPUTS, RUN)
        sums *= 1 / tl.load(packed.per_unit)
    else:
        own, inputs = dense + expert.to(tl.int64) * (OUTPUTS * INPUTS), tl.arange(0, TILE_INPUTS)
        sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
        for strip in range(begin, end):
            start = strip * TILE_INPUTS
            inside = inputs < INPUTS - start
            wanted = (outputs < OUTPUTS)[:, None] & inside[None, :]
            weights = tl.load(own + start + (outputs[:, None] * INPUTS + inputs[None, :]), wanted, 0.0)
            factors = tl.load(x + start + (starts + inputs[:, None]), real & inside[:, None], 0.0)
            sums = tl.dot(weights, factors, sums, input_precision="ieee")

    if biases is not None:
        sums += tl.load(biases + expert * OUTPUTS + outputs, (outputs < OUTPUTS) & (share == 0), 0.0)[:, None]
    if GATE is not None:
        sums = _gated(sums, GATE, ALPHA, LIMIT)
    results = out + (pairs.to(tl.int64) * shares + share) * WIDTH + columns[:, None]
    tl.store(results, sums, real & (columns < WIDTH)[:, None])


@triton.jit
def _find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TILE_EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's expert, its first place in that expert's list, and the list's length, or 0 after all tiles."""
    experts = tl.arange(0, TILE_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), TILE_ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert, skipped = tl.sum(earlier.to(tl.int32), 0), tl.sum(tl.where(earlier, tiles, 0), 0)
    return expert, (tile - skipped) * TILE_ROWS, tl.load(counts + expert, expert < EXPERTS, 0)


@triton.jit
def _gated(sums: tl.tensor, GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Returns half as many outputs, from sums in which eight gates and their up projections alternate."""
    OUTPUTS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(sums, (OUTPUTS // 16, 2, 8, ROWS)), (0, 2, 3, 1)))
    if GATE == "clamped":  # unlike a minimum, these keep NaN
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        gated = gate * tl.sigmoid(ALPHA * gate) * (up + 1)
    else:
        gated = activated(gate, GATE) * up
    return tl.reshape(gated, (OUTPUTS // 2, ROWS))


@triton.jit(do_not_specialize=["shares"])
def combine(
    parts: tl.tensor,  # [pairs, shares, WIDTH]
    weights: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    shares: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes the weighted sum of a row's pairs. It also empties the lists, which saves the next routing a launch."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for share in range(shares):
        for rank in tl.static_range(TOP_K):
            pair = row * TOP_K + rank
            part = tl.load(parts + (pair * shares + share) * WIDTH + columns, columns < WIDTH, 0.0)
            total += tl.load(weights + pair) * part.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(counts + tl.arange(0, TILE_EXPERTS), 0, tl.arange(0, TILE_EXPERTS) < EXPERTS)
