"""The kernel interface on a GPU: which Triton kernel runs each operation, on what grid and with what tiles."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.gpu import attention, delta, rowwise, sampling, varlen
from engine.kernels.gpu.experts import StackedExperts, mix
from engine.kernels.gpu.graphs import Graphs
from engine.kernels.gpu.lora import GpuLora
from engine.kernels.gpu.quantized import MOST_FUSED_ROWS, QuantizedMatrix
from engine.kernels.interface import (
    BLOCK_SIZE,
    NO_TOKEN,
    AttentionMask,
    AttentionOptions,
    Gelu,
    Heads,
    LayerCache,
    Matrix,
    Norm,
    Reduction,
    Step,
)
from engine.kernels.operands import DeltaRule, Experts, LayerStates, LoraUpdate
from engine.kernels.reference import ReferenceKernels
from engine.kernels.weights import DenseWeight, LinearWeight

MAX_SHARES = 32
ROPE_TILE_PAIRS = 1024
VARLEN_ROWS = 64  # texts to embed are short, and would leave much of a taller tile empty
SMALLEST_TILE = 16  # that the tensor cores take
QUERY_TILE_BYTES = 32 * 1024
KEY_TILE_BYTES = 16 * 1024  # as much again for values, and more for those on their way


class GpuProperties(NamedTuple):
    """The facts about a GPU that decide the kernels' grids and tiles."""

    processors: int
    generation: int  # the major compute capability: 8 is Ampere and Ada, 9 is Hopper

    @classmethod
    def of(cls, device: torch.device) -> "GpuProperties":
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.major)


class Tiling(NamedTuple):
    """The tile sizes and launch options of the attention kernel."""

    rows: int
    positions: int
    warps: int
    stages: int
    per_processor: int  # programs that it takes to keep one multiprocessor busy


class GpuKernels(ReferenceKernels):
    """Implements `Kernels` with our Triton kernels, and with the reference's where torch is as good.

    Dense products and look-ups, log-softmax, `rotate` and `dense_attention` are torch's, and caches and states have the
    reference's layouts. On a CPU device this runs only under Triton's interpreter.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, card: GpuProperties) -> None:
        super().__init__(device, dtype)
        self._card = card
        self._graphs = Graphs() if device.type == "cuda" else None

    def span_rows(self, heads: Heads) -> int:
        return max(self._tiling(heads, decoding=False).rows // heads.group, 1)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.capture(work) if self._graphs else work

    def pack(self, weight: LinearWeight, bias: Tensor | None = None) -> Matrix:
        if isinstance(weight, DenseWeight):
            return super().pack(weight, bias)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        packed = QuantizedMatrix(weight, self.device, self._card.processors, self._card.generation)
        return Matrix(packed, bias, packed.outputs)

    def embed(self, token_ids: Tensor, matrix: Matrix, out: Tensor) -> None:
        if isinstance(matrix.weight, QuantizedMatrix):
            matrix.weight.embed(token_ids, out)
        else:
            super().embed(token_ids, matrix, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, gelu: Gelu | None = None) -> None:
        if not isinstance(matrix.weight, QuantizedMatrix):
            super().linear(x, matrix, out, gelu)
        elif 0 < len(x) <= MOST_FUSED_ROWS and self.dtype != torch.float32:
            matrix.weight.fused_product(x, matrix.bias, out, gelu)
        else:
            matrix.weight.dense_product(x, matrix.bias, out)
            if gelu:
                self.gelu(out, gelu)

    def add_norm(self, addend: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
        rows, width = out.shape
        tile = next_power_of_2(width)
        warps = min(max(tile // 512, 1), 16)
        tensors = (addend, residual, norm.weight, norm.bias, out)
        rowwise.add_norm[rows,](*tensors, out.stride(0), float(norm.eps), width, tile, num_warps=warps)

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        rowwise.gated[rows, cdiv(width, 1024)](gate_up, out, "silu", width, 1024, num_warps=4)

    def gated_gelu(self, gate_up: Tensor, kind: Gelu, out: Tensor) -> None:
        rows, width = out.shape
        rowwise.gated[rows, cdiv(width, 1024)](gate_up, out, kind, width, 1024, num_warps=4)

    def gelu(self, x: Tensor, kind: Gelu) -> None:
        rows, width = x.shape
        rowwise.activate[rows, cdiv(width, 1024)](x, x.stride(0), kind, width, 1024, num_warps=4)

    def scale(self, x: Tensor, factor: float) -> None:
        rows, width = x.shape
        rowwise.scale[rows, cdiv(width, 1024)](x, float(factor), None, width, 1024, num_warps=4)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        rows, width = x.shape
        rowwise.scale[rows, cdiv(width, 1024)](x, 1 / cap, float(cap), width, 1024, num_warps=4)

    def multiply(self, x: Tensor, factors: Tensor, *, sigmoid: bool = False) -> None:
        (rows, width), one_column = x.shape, factors.shape[1] == 1
        grid = (rows, cdiv(width, 1024))
        rowwise.multiply[grid](x, factors, factors.stride(0), one_column, sigmoid, width, 1024, num_warps=4)

    def rope_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: Sequence[Norm] | None,
        step: Step,
        cache: LayerCache,
        store: bool = True,
    ) -> None:
        heads, pairs = cache.heads, next_power_of_2(cache.heads.size // 2)
        tile_heads = min(max(ROPE_TILE_PAIRS // pairs, 1), 16)
        weights = [*(norm.weight for norm in norms or ()), None, None, None][:3]
        tensors = (qkv, rotations, *weights, step.slots if store else None, cache.keys, cache.values)
        sizes = (heads.queries, heads.kv, heads.size, BLOCK_SIZE, tile_heads, pairs)
        grid = (qkv.shape[0], cdiv(heads.queries + 2 * heads.kv * store, tile_heads))
        rowwise.rope_and_store[grid](*tensors, float(norms[0].eps if norms else 0), *sizes, num_warps=4)

    def paged_attention(
        self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor
    ) -> None:
        heads, rows, spans = cache.heads, qkv.shape[0], step.spans.shape[0]
        tiling, channels = self._tiling(heads, decoding=rows == spans), _channels(heads)
        programs = heads.kv * cdiv(heads.group, tiling.rows)  # for one span
        # Too few spans would leave most of the card idle, so each one's positions are shared out among programs.
        shares = min(max(self._card.processors * tiling.per_processor // (spans * programs), 1), MAX_SHARES)
        parts, log_totals = out, None
        if shares > 1:
            parts = qkv.new_empty((rows, heads.queries, shares, heads.size), dtype=torch.float32)
            log_totals = qkv.new_empty((rows, heads.queries, shares), dtype=torch.float32)
        attention.attend[spans, programs, shares](
            *(qkv, cache.keys, cache.values, step.spans, step.block_tables, step.group_ends),
            *(options.sinks, parts, log_totals),
            *(heads.queries, heads.kv, heads.size, options.window, options.soft_cap, BLOCK_SIZE),
            *(tiling.rows, tiling.positions, channels),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if shares > 1:
            grid = (rows * heads.queries,)
            attention.merge_shares[grid](parts, log_totals, out, shares, heads.size, MAX_SHARES, channels, num_warps=4)

    def pack_experts(self, experts: Iterable[tuple[LinearWeight, Tensor | None]], count: int) -> StackedExperts:
        return StackedExperts(experts, count, self.device, self.dtype)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor) -> None:
        mix(x, logits, experts, out, self._card.processors, self._card.generation)

    def gated_delta(self, projected: Tensor, rule: DeltaRule, step: Step, states: LayerStates, out: Tensor) -> None:
        assert step.states is not None
        delta.gated_delta(projected, rule, step.states, states, out)

    def new_lora(self, slots: int, inputs: int, sections: Sequence[int], rank: int) -> GpuLora:
        return GpuLora(slots, inputs, sections, rank, self.device, self.dtype)

    def set_lora(self, lora: GpuLora, slot: int, updates: Sequence[LoraUpdate | None]) -> None:
        lora.set(slot, updates)

    def add_lora(self, x: Tensor, lora: GpuLora, adapters: Tensor, out: Tensor) -> None:
        lora.add(x, adapters, out, self._card.processors)

    def varlen_attention(self, qkv: Tensor, bounds: Tensor, heads: Heads, mask: AttentionMask, out: Tensor) -> None:
        tiling, sequences = self._tiling(heads, decoding=False), len(bounds) - 1
        rows = min(tiling.rows, VARLEN_ROWS)
        varlen.attend_varlen[len(qkv) // rows + sequences, heads.queries](
            *(qkv, bounds, out, sequences, heads.queries, heads.kv, heads.size, mask.causal, mask.window),
            *(rows, tiling.positions, _channels(heads)),
            num_warps=4 if _channels(heads) <= 128 else 8,
            num_stages=min(tiling.stages, 2),
        )

    def pool(self, x: Tensor, ranges: Tensor, reduction: Reduction, out: Tensor) -> None:
        rows, width = out.shape
        varlen.pool[rows, cdiv(width, 128)](x, ranges, out, reduction == "mean", width, 32, 128, num_warps=4)

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        tile = min(next_power_of_2(width), 4096)
        sampling.sample[rows,](logits, draws, out, NO_TOKEN, width, tile, num_warps=16)

    def _tiling(self, heads: Heads, *, decoding: bool) -> Tiling:
        """Returns attention's tiling, which shrinks as heads grow so that heads of up to 1,024 fit in shared memory.

        That is 227 KiB on Hopper, and otherwise the 99 KiB of the smallest card since Ampere.
        """
        row_bytes = _channels(heads) * self.dtype.itemsize
        if self.dtype == torch.float32:  # multiplied without tensor cores, so with any number of rows
            rows = min(KEY_TILE_BYTES // row_bytes, SMALLEST_TILE)
            return Tiling(rows, SMALLEST_TILE, 4 if rows == SMALLEST_TILE else 8, 1, 2)
        rows = min(QUERY_TILE_BYTES // row_bytes, 128)
        positions = min(max(KEY_TILE_BYTES // row_bytes, SMALLEST_TILE), 64)
        if decoding:
            rows = min(max(next_power_of_2(heads.group), SMALLEST_TILE), rows)
            return Tiling(rows, positions, 4 if rows * row_bytes < QUERY_TILE_BYTES else 8, 3, 4)
        # Reading the block table uses up stages, so it takes five to have two tiles on their way. Decoding gets the
        # same from several programs to a multiprocessor.
        return Tiling(rows, positions, 8, 5 if self._card.generation == 9 else 3, 1)


def _channels(heads: Heads) -> int:
    """Returns a head's size, padded to that of a tile."""
    return max(next_power_of_2(heads.size), SMALLEST_TILE)
