"""LoRA adapters of one linear layer: their slots, and the two products that add each row's update.

Rows stay in their order. A program takes the adapters that it finds in its tile of rows, one after another, and a step
of few rows deals them out among several programs. Ids, ranks and scales are read from memory, so a captured step
serves whatever the slots hold.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.gpu.linear import total_of_shares
from engine.kernels.operands import LoraUpdate
from engine.kernels.transfer import stage, upload

RANK_UNIT = tl.constexpr(8)  # ranks are padded to a multiple of this, and counted in it, so that loads can be wide
NONE_LEFT = tl.constexpr(2**30)  # above every slot
TILE_OUTPUTS = 128
MOST_SHARES = 16
FEWEST_INPUTS = 512  # in a share
MOST_DEALT_ROWS = 512  # more are mostly prompts, whose tiles have one adapter each


class LoraTiling(NamedTuple):
    """The tile sizes of both products."""

    rows: int
    ranks: int  # at most
    inputs: int


FEW_ROWS, MANY_ROWS, FLOAT32 = LoraTiling(16, 32, 128), LoraTiling(64, 64, 64), LoraTiling(16, 16, 32)


class GpuLora:
    """The adapters of one linear layer, on a GPU, in the activations' dtype."""

    def __init__(
        self, slots: int, inputs: int, sections: Sequence[int], rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._bounds, self._rank = [*pairwise(accumulate(sections, initial=0))], _padded(rank)
        self._a = torch.empty(slots, len(sections), self._rank, inputs, dtype=dtype, device=device)
        self._b = torch.empty(slots, sum(sections), self._rank, dtype=dtype, device=device)
        self._ranks = torch.zeros(slots, len(sections), dtype=torch.int32, device=device)
        self._scales = torch.zeros(slots, len(sections), dtype=torch.float32, device=device)
        self._column_unit = unit = math.gcd(16, *sections)
        tiles = [
            (section, first // unit, end // unit)
            for section, (start, end) in enumerate(self._bounds)
            for first in range(start, end, TILE_OUTPUTS)
        ]
        self._tiles = upload(tiles, torch.int32, device)

    def set(self, slot: int, updates: Sequence[LoraUpdate | None]) -> None:
        """Queues the copies of an adapter into a slot, behind the steps that were launched earlier."""
        for section, ((first, end), update) in enumerate(zip(self._bounds, updates, strict=True)):
            if update:
                rank = _padded(len(update.a))
                _send(update.a, self._a[slot, section, :rank])
                _send(update.b, self._b[slot, first:end, :rank])
        ranks = [cdiv(len(update.a), RANK_UNIT.value) if update else 0 for update in updates]
        scales = [update.scale if update else 0 for update in updates]
        for table, values in ((self._ranks, ranks), (self._scales, scales)):
            table[slot].copy_(stage(values, table.dtype, table.device), non_blocking=True)

    def add(self, x: Tensor, adapters: Tensor, out: Tensor, processors: int) -> None:
        """Adds each row's update to `out`."""
        (rows, inputs), (slots, sections) = x.shape, self._ranks.shape
        if not rows:
            return
        tiling = FLOAT32 if x.dtype == torch.float32 else FEW_ROWS if rows <= MOST_DEALT_ROWS else MANY_ROWS
        row_tiles, hands = cdiv(rows, tiling.rows), min(slots, rows, tiling.rows) if rows <= MOST_DEALT_ROWS else 1
        tile_ranks = min(max(next_power_of_2(self._rank), 16), tiling.ranks)
        rank_tiles = sections * cdiv(self._rank, tile_ranks)
        # The first product has few outputs, so its inputs are shared out among programs.
        shares = max(min(4 * processors // (row_tiles * rank_tiles), inputs // FEWEST_INPUTS, MOST_SHARES), 1)
        low = x.new_empty((shares, rows, sections, self._rank), dtype=torch.float32)
        sizes = (sections, self._rank, tiling.rows, tile_ranks)
        shrink[rank_tiles * shares, row_tiles, hands](
            x, self._a, self._ranks, adapters, low, rows, inputs, *sizes, tiling.inputs, num_warps=4, num_stages=3
        )
        expand[len(self._tiles), row_tiles, hands](
            *(low, self._b, self._ranks, self._scales, self._tiles, adapters, out, rows, shares, out.stride(0)),
            *(out.shape[1], self._column_unit, *sizes, TILE_OUTPUTS),
            num_warps=4 if tiling is FEW_ROWS else 8,
            num_stages=1,
        )


def _padded(rank: int) -> int:
    return rank + -rank % RANK_UNIT.value


def _send(matrix: Tensor, target: Tensor) -> None:
    """Starts to copy a host matrix to the device, padded with zeros."""
    staged = torch.zeros(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
    staged[: matrix.shape[0], : matrix.shape[1]] = matrix
    target.copy_(staged, non_blocking=True)


@triton.jit(do_not_specialize=["row_count"])
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,  # [shares, rows, SECTIONS, RANK]
    row_count: int,
    INPUTS: tl.constexpr,
    SECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Multiplies a tile of rows by some rows of one section's first matrix, over one share of the inputs."""
    TILES: tl.constexpr = SECTIONS * ((RANK + TILE_RANKS - 1) // TILE_RANKS)
    STRIPS: tl.constexpr = (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS
    tile, share, shares = tl.program_id(0) % TILES, tl.program_id(0) // TILES, tl.num_programs(0) // TILES
    section, first = tile % SECTIONS, tile // SECTIONS * TILE_RANKS
    lanes, inputs = first + tl.arange(0, TILE_RANKS)[None, :], tl.arange(0, TILE_INPUTS)
    rows, slots = _dealt_rows(adapters, row_count, TILE_ROWS)
    slot = tl.min(slots)
    while slot < NONE_LEFT:
        rank, own = tl.load(ranks + slot * SECTIONS + section) * RANK_UNIT, (slots == slot)[:, None]
        if first < rank:
            matrix = a + (slot * SECTIONS + section).to(tl.int64) * (RANK * INPUTS)
            sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
            for strip in range(share * STRIPS // shares, (share + 1) * STRIPS // shares):
                start = strip * TILE_INPUTS
                inside = inputs < INPUTS - start
                factors = tl.load(x + start + (rows * INPUTS + inputs[None, :]), own & inside[None, :], 0.0)
                wanted = (lanes < rank) & inside[:, None]
                weights = tl.load(matrix + start + (lanes * INPUTS + inputs[:, None]), wanted, 0.0)
                sums = tl.dot(factors, weights, sums, input_precision="ieee")
            tl.store(low + ((share * row_count + rows) * SECTIONS + section) * RANK + lanes, sums, own & (lanes < rank))
        slot = tl.min(tl.where(slots > slot, slots, NONE_LEFT))


@triton.jit(do_not_specialize=["row_count", "shares"])
def expand(
    low: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tensor,  # [tiles, 3]: the section, then the tile's first column and the section's end, in COLUMN_UNIT
    adapters: tl.tensor,
    out: tl.tensor,
    row_count: int,
    shares: int,
    out_stride: int,
    OUTPUTS: tl.constexpr,
    COLUMN_UNIT: tl.constexpr,
    SECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """Multiplies what `shrink` made of a tile of rows by some outputs of the second matrix, and adds that to `out`."""
    tile = tiles + 3 * tl.program_id(0)
    section, columns = tl.load(tile), tl.load(tile + 1) * COLUMN_UNIT + tl.arange(0, TILE_OUTPUTS)[None, :]
    real = columns < tl.load(tile + 2) * COLUMN_UNIT
    rows, slots = _dealt_rows(adapters, row_count, TILE_ROWS)
    slot = tl.min(slots)
    while slot < NONE_LEFT:
        rank, own = tl.load(ranks + slot * SECTIONS + section) * RANK_UNIT, (slots == slot)[:, None]
        if rank > 0:
            matrix, scale = b + slot.to(tl.int64) * (OUTPUTS * RANK), tl.load(scales + slot * SECTIONS + section)
            sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
            for first in range(0, rank, TILE_RANKS):
                lanes = first + tl.arange(0, TILE_RANKS)
                weights = tl.load(matrix + (columns * RANK + lanes[:, None]), real & (lanes < rank)[:, None], 0.0)
                part, stride = low + (rows * SECTIONS + section) * RANK + lanes[None, :], row_count * (SECTIONS * RANK)
                factors = total_of_shares(part, stride, shares, own & (lanes < rank)[None, :])
                sums = tl.dot(factors.to(weights.dtype), weights, sums, input_precision="ieee")
            results = out + rows * out_stride + columns
            tl.store(results, tl.load(results, own & real, 0.0).to(tl.float32) + scale * sums, own & real)
        slot = tl.min(tl.where(slots > slot, slots, NONE_LEFT))


@triton.jit
def _dealt_rows(adapters: tl.tensor, row_count: int, TILE_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the program's rows as a column, and their slots. Those that it isn't dealt have NONE_LEFT."""
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    slots = tl.load(adapters + rows, rows < row_count, -1)
    dealt = (slots >= 0) & (slots % tl.num_programs(2) == tl.program_id(2))
    return rows.to(tl.int64)[:, None], tl.where(dealt, slots, NONE_LEFT)
