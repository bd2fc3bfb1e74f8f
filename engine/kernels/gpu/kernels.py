"""The kernel interface on a GPU: which Triton kernel runs each operation, on what grid and with what tiles."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.gpu import delta, penalties, rowwise, sampling
from engine.kernels.gpu.attention import fp8, varlen
from engine.kernels.gpu.attention.launch import GpuAttention
from engine.kernels.gpu.experts import StackedExperts, mix
from engine.kernels.gpu.graphs import Graphs
from engine.kernels.gpu.lora import GpuLora
from engine.kernels.gpu.properties import GpuProperties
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
from engine.kernels.penalties import IN_ANSWER
from engine.kernels.reference import ReferenceKernels
from engine.kernels.weights import DenseWeight, LinearWeight

ROPE_TILE_PAIRS = 1024


class GpuKernels(ReferenceKernels):
    """Implements `Kernels` with our Triton kernels, and with the reference's where torch is as good.

    Dense products and look-ups, log-softmax, `rotate` and `dense_attention` are torch's, and caches and states have the
    reference's layouts. On a CPU device this runs only under Triton's interpreter.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, card: GpuProperties, cache_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, cache_dtype)
        self._card, self._attention = card, GpuAttention(card, dtype)
        self._graphs = Graphs() if device.type == "cuda" else None

    def span_rows(self, heads: Heads) -> int:
        return self._attention.span_rows(heads, self.cache_dtype)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.capture(work) if self._graphs else work

    def pack(self, weight: LinearWeight, bias: Tensor | None = None) -> Matrix:
        if isinstance(weight, DenseWeight):
            return super().pack(weight, bias)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        packed = QuantizedMatrix(weight, self.device, self._card)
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
        keys, values, kind = fp8.stored(cache)
        tensors = (qkv, rotations, *weights, step.slots if store else None, keys, values)
        numbers = (*(1 / scale for scale in cache.scales), kind, float(norms[0].eps if norms else 0))
        sizes = (heads.queries, heads.kv, heads.size, BLOCK_SIZE, tile_heads, pairs)
        grid = (qkv.shape[0], cdiv(heads.queries + 2 * heads.kv * store, tile_heads))
        rowwise.rope_and_store[grid](*tensors, *numbers, *sizes, num_warps=4)

    def paged_attention(
        self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor
    ) -> None:
        self._attention.paged(qkv, step, cache, options, out)

    def pack_experts(self, experts: Iterable[tuple[LinearWeight, Tensor | None]], count: int) -> StackedExperts:
        return StackedExperts(experts, count, self.device, self.dtype)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor) -> None:
        mix(x, logits, experts, out, self._card)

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
        self._attention.varlen(qkv, bounds, heads, mask, out)

    def pool(self, x: Tensor, ranges: Tensor, reduction: Reduction, out: Tensor) -> None:
        rows, width = out.shape
        varlen.pool[rows, cdiv(width, 128)](x, ranges, out, reduction == "mean", width, 32, 128, num_warps=4)

    def penalize(self, logits: Tensor, counts: Tensor, settings: Tensor, rows: Tensor, sampled: Tensor) -> None:
        width, tile = logits.shape[1], min(next_power_of_2(logits.shape[1]), 2048)
        given = logits, counts, settings, rows, sampled, rows.shape[1]
        penalties.penalize[len(rows), cdiv(width, tile)](*given, IN_ANSWER, width, tile, num_warps=8)

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        tile = min(next_power_of_2(width), 4096)
        sampling.sample[rows,](logits, draws, out, NO_TOKEN, width, tile, num_warps=16)
