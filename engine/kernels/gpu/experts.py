"""A layer's experts on a GPU: how their weights are stacked, and the grids and tiles of the kernels that mix them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.gpu import grouped, packing
from engine.kernels.gpu.properties import GpuProperties
from engine.kernels.gpu.quantized import dealt_run
from engine.kernels.operands import ClampedSwiglu, Experts, Gate
from engine.kernels.weights import DenseWeight, GroupedWeight, LinearWeight

ROUTED_LOGITS = 512  # by one program
NEIGHBOURS = 8  # tiles of pairs that run side by side
MOST_SHARES = 8
FEWEST_INPUTS = 1024  # in a share
BUSY_WARPS = 16  # that it takes to keep one multiprocessor busy


@dataclass(frozen=True)
class GroupedTiling:
    """The tile sizes and launch options of the grouped product."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Each list is in order of rows.
DENSE = [GroupedTiling(16, 64, 128, 4, 3), GroupedTiling(64, 128, 64, 4, 3), GroupedTiling(128, 128, 64, 8, 3)]
PACKED = [GroupedTiling(8, 32, packing.STRIP, 2, 4), GroupedTiling(32, 128, packing.STRIP, 4, 3)]
# Elsewhere, several warps would each unpack the same weights for some of the rows.
PACKED_ON_HOPPER = [*PACKED, GroupedTiling(128, 128, packing.STRIP, 8, 3)]
FLOAT32 = GroupedTiling(8, 16, packing.STRIP, 4, 1)  # multiplied without tensor cores


class Routing(NamedTuple):
    """What `grouped.route` writes."""

    counts: Tensor
    members: Tensor
    chosen: Tensor
    weights: Tensor


class StackedExperts:
    """One projection of all of a layer's experts, on a GPU. Only one stream at a time may multiply by it."""

    def __init__(
        self,
        experts: Iterable[tuple[LinearWeight, Tensor | None]],
        count: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.counts = torch.zeros(count, dtype=torch.int32, device=device)  # of pairs, and 0 between mixtures
        self.dense: Tensor | None = None
        self.packed: packing.PackedWeight | None = None
        self.biases: Tensor | None = None
        self.orders: Tensor | None = None
        for index, (weight, bias) in zip(range(count), experts, strict=True):
            self.outputs, self.inputs = weight.shape
            if isinstance(weight, DenseWeight):
                if self.dense is None:
                    self.dense = torch.empty(count, *weight.shape, dtype=dtype, device=device)
                self.dense[index] = weight.values
            else:
                self.packed = packing.stack(self.packed, packing.pack(weight, device), index, count)
            if bias is not None:
                if self.biases is None:
                    self.biases = torch.empty(count, self.outputs, dtype=dtype, device=device)
                self.biases[index] = bias
            if isinstance(weight, GroupedWeight) and weight.input_order is not None:
                if self.orders is None:
                    self.orders = torch.arange(self.inputs, dtype=torch.int32, device=device).repeat(count, 1)
                self.orders[index] = weight.input_order


def mix(x: Tensor, logits: Tensor, experts: Experts, out: Tensor, card: GpuProperties) -> None:
    """Routes the rows, multiplies by both projections, and sums: four launches, or six with act-order."""
    (rows, width), count, top_k = out.shape, experts.count, experts.top_k
    if not rows:
        return
    routing = Routing(
        counts=experts.gate_up.counts,
        members=x.new_empty((count, rows), dtype=torch.int32),
        chosen=x.new_empty(rows * top_k, dtype=torch.int32),
        weights=x.new_empty(rows * top_k, dtype=torch.float32),
    )
    tile_experts = next_power_of_2(count)
    tile_rows = max(ROUTED_LOGITS // tile_experts, 1)
    grouped.route[cdiv(rows, tile_rows),](
        *(logits, experts.scales, *routing, rows, logits.stride(0)),
        *(count, top_k, experts.normalized, tile_rows, tile_experts),
        num_warps=4,
    )
    gated = _multiply(x, experts.gate_up, routing, experts.gate, card)
    parts = _multiply(gated.flatten(1), experts.down, routing, None, card)
    grouped.combine[rows, cdiv(width, 1024)](
        parts, routing.weights, routing.counts, out, parts.shape[1], count, top_k, width, tile_experts, 1024
    )


def _multiply(x: Tensor, stack: StackedExperts, routing: Routing, gate: Gate | None, card: GpuProperties) -> Tensor:
    """Returns each pair's products as [pairs, shares, outputs]. `x` has a row for each row, or for each pair."""
    (count, rows), pairs = routing.members.shape, len(routing.chosen)
    if stack.orders is not None:
        given, x = x, x.new_empty(pairs, stack.inputs)
        grid = (pairs, cdiv(stack.inputs, 1024))
        grouped.reorder[grid](given, stack.orders, routing.chosen, x, pairs // len(given), stack.inputs, 1024)

    tiling = _tiling(stack, x.dtype, min(cdiv(3 * pairs, 2 * count), rows), card)
    used = min(pairs, count)
    tiles = used + (pairs - used) // tiling.rows  # at most, since only an expert's last tile has spare rows
    output_tiles, neighbours = cdiv(stack.outputs, tiling.outputs), min(tiles, NEIGHBOURS)
    # Too few tiles would leave most of the card idle, so their inputs are shared out. A gate needs whole sums.
    wanted = 1 if gate else card.processors * BUSY_WARPS // (tiles * output_tiles * tiling.warps)
    shares = max(min(wanted, stack.inputs // FEWEST_INPUTS, MOST_SHARES), 1)
    out = x.new_empty(pairs, shares, stack.outputs // 2 if gate else stack.outputs)
    gating = ("clamped", float(gate.alpha), float(gate.limit)) if isinstance(gate, ClampedSwiglu) else (gate, 0, 0)
    grouped.grouped_product[neighbours, shares * output_tiles, cdiv(tiles, neighbours)](
        *(x, stack.dense, stack.packed, stack.biases, routing.counts, routing.members, out, rows, count),
        *(stack.outputs, packing.padded(stack.outputs), stack.inputs, pairs // len(x), *gating),
        *(next_power_of_2(count), tiling.rows, tiling.outputs, tiling.inputs, dealt_run(card.generation, tiling.warps)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def _tiling(stack: StackedExperts, dtype: torch.dtype, rows: int, card: GpuProperties) -> GroupedTiling:
    """Returns the smallest tiling that holds the `rows` of a busy expert, or else the largest."""
    if dtype == torch.float32:
        return FLOAT32
    choices = DENSE if stack.packed is None else PACKED_ON_HOPPER if card.generation == 9 else PACKED
    usual = next((tiling for tiling in choices if rows <= tiling.rows), choices[-1])
    bits = sum(plane.bits.value for plane in (stack.packed.low, stack.packed.high) if plane) if stack.packed else 16
    return card.tuned(f"experts {usual.rows} rows {bits}-bit", usual)
