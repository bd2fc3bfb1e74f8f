"""Penalises logits by the counts of their sequences' tokens. It reads and writes only those of tokens that occur."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["row_values"])  # or a step with draft tokens would wait for the compiler
def penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,  # [rows, row_values]: a slot, a place in `sampled`, and then draft tokens
    sampled: tl.tensor,
    row_values: tl.tensor,
    IN_ANSWER: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Penalises one tile of one row."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = tl.load(rows + row * row_values).to(tl.int64)
    if slot >= 0:
        entries = tl.load(counts + slot * WIDTH + ids, ids < WIDTH, 0)
        source = tl.load(rows + row * row_values + 1)
        is_new = ids == tl.load(sampled + source, source >= 0, -1)
        entries += tl.where(is_new, IN_ANSWER, 0)
        tl.store(counts + slot * WIDTH + ids, entries, is_new)
        for place in range(2, row_values):
            entries += tl.where(ids == tl.load(rows + row * row_values + place), IN_ANSWER, 0)
        penalty, times = settings + slot * 3, (entries // IN_ANSWER).to(tl.float32)
        repetition, frequency, presence = tl.load(penalty), tl.load(penalty + 1), tl.load(penalty + 2)
        values = tl.load(logits + row * WIDTH + ids, entries != 0, 0.0)
        values = tl.where(values > 0, values / repetition, values * repetition)
        values = values - frequency * times - presence * tl.minimum(times, 1.0)
        tl.store(logits + row * WIDTH + ids, values, entries != 0)
