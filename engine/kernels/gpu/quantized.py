"""A quantized linear layer on a GPU: which kernel multiplies by it, on what grid and with what tiles."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from engine.kernels.gpu import linear, packing
from engine.kernels.gpu.properties import GpuProperties
from engine.kernels.interface import Gelu
from engine.kernels.weights import GroupedWeight, QuantizedWeight

MOST_FUSED_ROWS = 256  # with more, writing the weights out for cuBLAS costs less than unpacking them for each tile
MOST_SHARES = 16
SCRATCH_VALUES = 2**25  # dequantized at a time for cuBLAS
DEQUANTIZED_ROWS = 32  # in a tile


@dataclass(frozen=True)
class ProductTiling:
    """The tile sizes and launch options of the fused product."""

    rows: int
    outputs: int
    warps: int
    stages: int
    per_processor: int  # programs that one multiprocessor holds at once
    fewest_strips: int  # in a share, whose sums must be few beside its weights


FEW_ROWS = ProductTiling(rows=8, outputs=64, warps=2, stages=4, per_processor=8, fewest_strips=4)
SOME_ROWS = ProductTiling(rows=32, outputs=128, warps=4, stages=3, per_processor=3, fewest_strips=4)
# Only for Hopper. Elsewhere, two warps would each unpack the same weights for half of the rows.
MANY_ROWS = ProductTiling(rows=64, outputs=128, warps=4, stages=3, per_processor=2, fewest_strips=8)


def dealt_run(generation: int, warps: int) -> int:
    """Returns how many consecutive inputs the tensor cores deal to one lane."""
    return 2 if generation == 9 and warps % 4 == 0 else 4  # Hopper's own products take four warps


class QuantizedMatrix:
    """A quantized weight, packed on a GPU. Only one stream at a time may multiply by it."""

    def __init__(self, weight: QuantizedWeight, device: torch.device, card: GpuProperties) -> None:
        self.outputs, self.inputs = weight.shape
        self._packed = packing.pack(weight, device)
        order = weight.input_order if isinstance(weight, GroupedWeight) else None
        self._order = None if order is None else order.to(device, torch.int64)
        self._card, bits = card, weight.bits if isinstance(weight, GroupedWeight) else 8
        usual = (FEW_ROWS, SOME_ROWS, MANY_ROWS)[: 3 if card.generation == 9 else 2]
        self._tilings = [card.tuned(f"product {one.rows} rows {bits}-bit", one) for one in usual]
        most_shared_tiles = card.processors * max(one.per_processor for one in self._tilings) // 2 + 1
        self._arrivals = torch.zeros(most_shared_tiles, dtype=torch.int32, device=device)

    @property
    def nbytes(self) -> int:
        """The memory of the codes and their scales."""
        return packing.nbytes(self._packed)

    def fused_product(self, x: Tensor, bias: Tensor | None, out: Tensor, gelu: Gelu | None) -> None:
        """Multiplies a few rows of 16-bit activations."""
        x, rows = self._ordered(x), len(x)
        tiling = next((one for one in self._tilings if rows <= one.rows), self._tilings[-1])
        tiles = (cdiv(rows, tiling.rows), cdiv(self.outputs, tiling.outputs))
        # Too few tiles would leave most of the card idle, so each one's inputs are shared out among programs.
        wanted = self._card.processors * tiling.per_processor // (tiles[0] * tiles[1])
        shares = max(min(wanted, cdiv(self.inputs, packing.STRIP) // tiling.fewest_strips, MOST_SHARES), 1)
        parts = x.new_empty((shares, rows, self._packed.padded_outputs) if shares > 1 else 1, dtype=torch.float32)
        linear.fused_product[*tiles, shares](
            *(x, self._packed, bias, out, parts, self._arrivals, rows, self.inputs, self.outputs, out.stride(0)),
            *(gelu, tiling.rows, tiling.outputs, dealt_run(self._card.generation, tiling.warps)),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def dense_product(self, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """Multiplies activations with cuBLAS, by equal runs of outputs that are dequantized in turn."""
        runs = cdiv(self.outputs * self.inputs, SCRATCH_VALUES)
        length = cdiv(self.outputs, runs * packing.OUTPUT_MULTIPLE) * packing.OUTPUT_MULTIPLE
        x, scratch = self._ordered(x), x.new_empty(length, self.inputs)
        for first in range(0, self.outputs, length):
            columns, weights = slice(first, first + length), scratch[: self.outputs - first]
            self._dequantize(None, first, weights)
            if bias is None:
                torch.mm(x, weights.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, weights.T, out=out[:, columns])

    def embed(self, token_ids: Tensor, out: Tensor) -> None:
        """Writes the weights of each token's output."""
        weights = out if self._order is None else torch.empty_like(out)
        self._dequantize(token_ids, 0, weights)
        if self._order is not None:
            out.index_copy_(1, self._order, weights)

    def _ordered(self, x: Tensor) -> Tensor:
        return x if self._order is None else x.index_select(1, self._order)

    def _dequantize(self, chosen: Tensor | None, first: int, out: Tensor) -> None:
        grid = (cdiv(len(out), DEQUANTIZED_ROWS), cdiv(self.inputs, packing.STRIP))
        linear.dequantize[grid](self._packed, chosen, out, first, len(out), self.inputs, DEQUANTIZED_ROWS, num_warps=4)
