"""Picks a token from a row of logits, in one program. The filters find their cut-off by search, without sorting."""

import triton
import triton.language as tl

WAYS = tl.constexpr(8)  # cuts tried in one pass over the row
PATTERNS = tl.constexpr(8**10)  # covers the bits of the floats from 0 to 1


@triton.jit
def sample(
    logits: tl.tensor,
    draws: tl.tensor,
    out: tl.tensor,
    NO_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, draw = logits + row * WIDTH, draws + row * 5
    temperature, cut, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2), tl.load(draw + 3)
    peak, token = _likeliest(logits, WIDTH, TILE)
    finite = tl.abs(peak) < float("inf")
    if finite & (temperature > 0):
        if top_k > 0:
            cut = tl.maximum(cut, _highest_cut(logits, peak, temperature, top_k, True, WIDTH, TILE))
        if top_p < 1:
            needed = top_p * _mass(logits, peak, temperature, cut, WIDTH, TILE)
            cut = tl.maximum(cut, _highest_cut(logits, peak, temperature, needed, False, WIDTH, TILE))
        point = tl.load(draw + 4) * _mass(logits, peak, temperature, cut, WIDTH, TILE)
        token = _read_off(logits, peak, temperature, cut, point, WIDTH, TILE)
    tl.store(out + row, tl.where(finite, token, NO_TOKEN))


@triton.jit
def _likeliest(logits: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest logit and its lowest id. NaN counts as infinity."""
    peaks, tokens = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, WIDTH, TILE):
        ids = start + tl.arange(0, TILE)
        tile = tl.load(logits + ids, ids < WIDTH, float("-inf"))
        tile = tl.where(tile < float("inf"), tile, float("inf"))
        tokens = tl.where(tile > peaks, ids, tokens)
        peaks = tl.maximum(peaks, tile)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, tokens, WIDTH), 0)


@triton.jit
def _weights(
    logits: tl.tensor, ids: tl.tensor, peak: tl.tensor, temperature: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns these tokens' weights, from 0 to exactly 1, so that no cut up to 1 can drop the likeliest token."""
    below = tl.load(logits + ids, ids < WIDTH, float("-inf")) - peak
    return tl.where(below == 0, 1.0, tl.exp(below * (1 / temperature)))


@triton.jit
def _mass(
    logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor, cut: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Returns the sum of the weights that reach the cut."""
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, WIDTH, TILE):
        weights = _weights(logits, start + tl.arange(0, TILE), peak, temperature, WIDTH)
        sums += tl.where(weights >= cut, weights, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _highest_cut(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    needed: tl.tensor,
    COUNTING: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns a cut that keeps the needed sum, or number, of weights and no more.

    Positive floats are ordered as their bits are. Each pass narrows a range of bits, until one weight is left in it.
    """
    bits, stride = tl.full([], 0, tl.int32), tl.full([], PATTERNS, tl.int32)
    above = tl.full([], 0, tl.float32)  # what the weights past the range come to
    while stride > 1:
        stride = stride // WAYS
        candidates = bits + tl.arange(0, WAYS) * stride
        cuts = candidates.to(tl.float32, bitcast=True)[:, None]
        sums = tl.zeros([WAYS, TILE], tl.float32)
        for start in range(0, WIDTH, TILE):
            weights = _weights(logits, start + tl.arange(0, TILE)[None, :], peak, temperature, WIDTH)
            if COUNTING:
                sums += tl.where(weights >= cuts, 1.0, 0.0)
            else:
                sums += tl.where(weights >= cuts, weights, 0.0)
        kept = tl.sum(sums, 1)
        enough = kept >= needed
        bits = tl.max(tl.where(enough, candidates, bits), 0)
        above = tl.max(tl.where(enough, above, kept), 0)
        within = tl.min(tl.where(enough, kept, float("inf")), 0) - above
        lightest = 1.0 if COUNTING else bits.to(tl.float32, bitcast=True)
        stride = tl.where(within < 1.5 * lightest, 1, stride)
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _read_off(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    point: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the last kept token whose predecessors' weights don't pass `point`."""
    before, chosen = tl.full([], 0, tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, WIDTH, TILE):
        ids = start + tl.arange(0, TILE)
        weights = _weights(logits, ids, peak, temperature, WIDTH)
        weights = tl.where(weights >= cut, weights, 0.0)
        chosen = tl.where((weights > 0) & (before + (tl.cumsum(weights, 0) - weights) <= point), ids, chosen)
        before += tl.sum(weights, 0)
    return tl.max(chosen, 0)
