"""Split-KV: the positions that a span sees are shared out among programs, in proportion to how many they are.

The plan is made on the device, so a captured step makes a new one at each replay. It is a list of items, each of which
is one share of one span. The shares of split spans come first, so an item's number is also the place of its result.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # stands for the peak of a row that has seen nothing, and keeps differences finite
MOST_SHARES = tl.constexpr(64)
ITEM_FIELDS = tl.constexpr(3)  # the span, the share, and the span's number of shares
PLANNED_SPANS = tl.constexpr(256)  # at a time


@triton.jit(do_not_specialize=["span_count", "wanted", "fewest_rows", "most_rows", "window", "shortest"])
def plan_shares(
    spans: tl.tensor,
    counts: tl.tensor,  # gets the number of items, and then of split spans
    items: tl.tensor,  # [the spans that it takes + wanted, ITEM_FIELDS]
    firsts: tl.tensor,  # [wanted // 2]: each split span's first item
    span_count: int,
    wanted: int,  # the items that would fill the GPU. Split spans get no more in all
    fewest_rows: int,  # of the spans that it takes
    most_rows: int,
    window: int,  # or 0
    shortest: int,  # the positions that are worth a share
) -> None:
    """Lists the items of a step's spans, in one program. Later spans come first, since a prompt's are the longest."""
    places, total = tl.arange(0, PLANNED_SPANS), tl.zeros((), tl.int64)
    for done in range(0, span_count, PLANNED_SPANS):
        total += tl.sum(_lengths(spans, span_count - 1 - done - places, fewest_rows, most_rows, window), 0)
    used, split = 0, 0
    for is_whole in tl.static_range(2):
        for done in range(0, span_count, PLANNED_SPANS):
            index = span_count - 1 - done - places
            lengths = _lengths(spans, index, fewest_rows, most_rows, window)
            shares = tl.minimum(lengths * wanted // tl.maximum(total, 1), tl.cdiv(lengths, shortest))
            shares = tl.minimum(tl.maximum(shares, 1), MOST_SHARES).to(tl.int32)
            shares = tl.where((lengths > 0) & ((shares == 1) if is_whole else (shares > 1)), shares, 0)
            first = used + tl.cumsum(shares, 0) - shares
            for share in range(tl.max(shares, 0)):
                item = items + (first + share) * ITEM_FIELDS
                tl.store(item, index, share < shares)
                tl.store(item + 1, share, share < shares)
                tl.store(item + 2, shares, share < shares)
            used += tl.sum(shares, 0)
            if not is_whole:
                is_split = tl.minimum(shares, 1)
                tl.store(firsts + split + tl.cumsum(is_split, 0) - 1, first, shares > 0)
                split += tl.sum(is_split, 0)
    tl.store(counts, used)
    tl.store(counts + 1, split)


@triton.jit
def _lengths(spans: tl.tensor, index: tl.tensor, fewest_rows: int, most_rows: int, window: int) -> tl.tensor:
    """Returns how many positions each span sees, and 0 for those with another number of rows."""
    rows, before = tl.load(spans + 4 * index + 1, index >= 0, 0), tl.load(spans + 4 * index + 2, index >= 0, 0)
    before = tl.where(window > 0, tl.minimum(before, window - 1), before)
    return tl.where((rows >= fewest_rows) & (rows <= most_rows), before + rows, 0).to(tl.int64)


@triton.jit
def merge_shares(
    parts: tl.tensor,  # as `attend` writes them
    log_totals: tl.tensor,
    spans: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    ATTENDED_ROWS: tl.constexpr,  # in a tile of `attend`
    TILE_ROWS: tl.constexpr,
    TILE_SHARES: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Combines a split span's shares by their softmax totals. A program takes a piece of one of `attend`'s tiles."""
    GROUP: tl.constexpr = QUERIES // KV
    SPLITS: tl.constexpr = (GROUP + ATTENDED_ROWS - 1) // ATTENDED_ROWS
    PIECES: tl.constexpr = (SIZE + TILE_CHANNELS - 1) // TILE_CHANNELS
    if tl.program_id(2) >= tl.load(counts + 1):
        return
    first, program = tl.load(firsts + tl.program_id(2)), tl.program_id(1)
    span, shares = spans + 4 * tl.load(items + first * ITEM_FIELDS), tl.load(items + first * ITEM_FIELDS + 2)
    tile_rows = tl.program_id(0) // PIECES * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None, None]
    lanes, share = program % SPLITS * ATTENDED_ROWS + tile_rows, tl.arange(0, TILE_SHARES)[None, :, None]
    channels = tl.program_id(0) % PIECES * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, None, :]
    real_rows = lanes < tl.load(span + 1) * GROUP
    places, real = ((first + share) * (KV * SPLITS) + program) * ATTENDED_ROWS + tile_rows, real_rows & (share < shares)
    logs = tl.load(log_totals + places, real, LOWEST)
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    tile = tl.load(parts + places * SIZE + channels, real & (channels < SIZE), 0.0)
    merged = tl.sum(tile * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    results = (tl.load(span) + lanes // GROUP).to(tl.int64) * QUERIES + program // SPLITS * GROUP + lanes % GROUP
    tl.store(out + results * SIZE + channels, merged, real_rows & (channels < SIZE))
