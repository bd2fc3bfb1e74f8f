"""The grids and tiles of attention. They depend only on a step's numbers of rows and spans, so it can be captured.

Spans of a few rows, as in decoding, get low tiles, and the others get tall ones. A step with both launches twice.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.gpu.attention import fp8, paged, shares, varlen
from engine.kernels.gpu.properties import GpuProperties
from engine.kernels.interface import BLOCK_SIZE, AttentionMask, AttentionOptions, Heads, LayerCache, Step

VARLEN_ROWS = 64  # texts to embed are short, and would leave much of a taller tile empty
SMALLEST_TILE = 16  # that the tensor cores take
QUERY_TILE_BYTES = 32 * 1024
KEY_TILE_BYTES = 16 * 1024  # as much again for values, and more for those on their way
MERGED_VALUES = 8192  # by one program


@dataclass(frozen=True)
class AttentionTiling:
    """The tile sizes and launch options of the attention kernel."""

    rows: int
    positions: int
    warps: int
    stages: int
    per_processor: int  # programs that it takes to keep one multiprocessor busy


class Plan(NamedTuple):
    """What `shares.plan_shares` writes."""

    totals: Tensor
    items: Tensor
    firsts: Tensor


class GpuAttention:
    """Launches attention on one GPU, for activations of one dtype."""

    def __init__(self, card: GpuProperties, dtype: torch.dtype) -> None:
        self._card, self._dtype = card, dtype

    def span_rows(self, heads: Heads, cache_dtype: torch.dtype, *, decoding: bool = False) -> int:
        """Returns the most rows of a span that one kind of tile holds."""
        return max(self._tiling(heads, cache_dtype, decoding=decoding).rows // heads.group, 1)

    def paged(self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor) -> None:
        heads, stored = cache.heads, cache.keys.dtype
        few = 1 if len(qkv) == len(step.spans) else self.span_rows(heads, stored, decoding=True)
        self._attend(qkv, step, cache, options, out, self._tiling(heads, stored, decoding=True), range(1, few + 1))
        if len(qkv) > len(step.spans) and (more := range(few + 1, min(self.span_rows(heads, stored), len(qkv)) + 1)):
            self._attend(qkv, step, cache, options, out, self._tiling(heads, stored, decoding=False), more)

    def varlen(self, qkv: Tensor, bounds: Tensor, heads: Heads, mask: AttentionMask, out: Tensor) -> None:
        tiling, sequences = self._usual_tiling(heads, decoding=False), len(bounds) - 1
        rows = min(tiling.rows, VARLEN_ROWS)
        varlen.attend_varlen[len(qkv) // rows + sequences, heads.queries](
            *(qkv, bounds, out, sequences, heads.queries, heads.kv, heads.size, mask.causal, mask.window),
            *(rows, tiling.positions, _channels(heads)),
            num_warps=4 if _channels(heads) <= 128 else 8,
            num_stages=min(tiling.stages, 2),
        )

    def _attend(
        self,
        qkv: Tensor,
        step: Step,
        cache: LayerCache,
        options: AttentionOptions,
        out: Tensor,
        tiling: AttentionTiling,
        rows: range,
    ) -> None:
        """Runs attention for those of the step's spans that have so many rows."""
        heads, channels, spans = cache.heads, _channels(cache.heads), min(len(step.spans), len(qkv) // rows.start)
        programs = heads.kv * cdiv(heads.group, tiling.rows)  # for one item
        wanted = min(self._card.processors * tiling.per_processor // programs, spans * shares.MOST_SHARES.value)
        # A share's results are written and read again, so it must have more positions than its tile has rows.
        terms = (wanted, rows.start, rows[-1], options.window or 0, max(tiling.positions, 2 * tiling.rows))
        if terms not in step.plans:
            sizes = (2, (spans + wanted) * shares.ITEM_FIELDS.value, max(wanted // 2, 1))
            step.plans[terms] = Plan(*(qkv.new_empty(size, dtype=torch.int32) for size in sizes))
            shares.plan_shares[1,](step.spans, *step.plans[terms], len(step.spans), *terms, num_warps=4)
        plan, (keys, values, kind), native = step.plans[terms], fp8.stored(cache), self._card.generation >= 9
        log_totals = qkv.new_empty((max(wanted, 1), programs, tiling.rows), dtype=torch.float32)
        parts = log_totals.new_empty((*log_totals.shape, heads.size))
        paged.attend[(spans + wanted) * programs,](
            *(qkv, keys, values, step.spans, plan.totals, plan.items, step.block_tables, step.group_ends),
            *(options.sinks, out, parts, log_totals, *(one * fp8.unit(kind, native=native) for one in cache.scales)),
            *(heads.queries, heads.kv, heads.size, options.window, options.soft_cap, kind, native, BLOCK_SIZE),
            *(tiling.rows, tiling.positions, channels),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            # Left to itself, ptxas spills a few of these tiles' registers, to fit one more program.
            maxnreg=255 if channels > 256 else 128 if kind and native and channels <= 64 else None,
        )
        if wanted > 1:
            tile_shares = min(next_power_of_2(wanted), shares.MOST_SHARES.value)
            channels = min(channels, MERGED_VALUES // tile_shares)
            tile_rows = min(MERGED_VALUES // (tile_shares * channels), tiling.rows)
            pieces = cdiv(min(tiling.rows, rows[-1] * heads.group), tile_rows) * cdiv(heads.size, channels)
            shares.merge_shares[pieces, programs, min(spans, wanted // 2)](
                *(parts, log_totals, step.spans, *plan, out, heads.queries, heads.kv, heads.size),
                *(tiling.rows, tile_rows, tile_shares, channels),
                num_warps=4,
                maxnreg=255,
            )

    def _tiling(self, heads: Heads, cache_dtype: torch.dtype, *, decoding: bool) -> AttentionTiling:
        usual, kind = self._usual_tiling(heads, decoding=decoding), "decoding" if decoding else "prompt"
        if self._dtype == torch.float32:
            return usual
        # Converted keys and values take registers. So do the queries before Hopper, of which these tiles have most.
        is_tight = cache_dtype.itemsize == 1 or (self._card.generation < 9 and _channels(heads) == 128)
        if is_tight and not decoding:
            usual = replace(usual, positions=max(usual.positions // 2, SMALLEST_TILE))
        name = f"attention {kind} {usual.rows}x{_channels(heads)} {8 * cache_dtype.itemsize}-bit"
        return self._card.tuned(name, usual)

    def _usual_tiling(self, heads: Heads, *, decoding: bool) -> AttentionTiling:
        """Returns a tiling that shrinks as heads grow, so that heads of up to 1,024 fit in shared memory.

        That is 227 KiB on Hopper, and otherwise the 99 KiB of the smallest card since Ampere.
        """
        row_bytes = _channels(heads) * self._dtype.itemsize
        if self._dtype == torch.float32:  # multiplied without tensor cores, so with any number of rows
            rows = min(KEY_TILE_BYTES // row_bytes, SMALLEST_TILE)
            return AttentionTiling(rows, SMALLEST_TILE, 4 if rows == SMALLEST_TILE else 8, 1, 2)
        rows = min(QUERY_TILE_BYTES // row_bytes, 128)
        positions = min(max(KEY_TILE_BYTES // row_bytes, SMALLEST_TILE), 64)
        if decoding:
            rows = min(max(next_power_of_2(heads.group), SMALLEST_TILE), rows)
            return AttentionTiling(rows, positions, 4 if rows * row_bytes < QUERY_TILE_BYTES else 8, 3, 4)
        # Reading the block table uses up stages, so it takes five to have two tiles on their way. Decoding gets the
        # same from several programs to a multiprocessor.
        return AttentionTiling(rows, positions, 8, 5 if self._card.generation == 9 else 3, 1)


def _channels(heads: Heads) -> int:
    """Returns a head's size, padded to that of a tile."""
    return max(next_power_of_2(heads.size), SMALLEST_TILE)
