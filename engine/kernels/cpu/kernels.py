"""The kernel interface on a CPU: each call becomes an operation of a program, run at once or captured for later."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu import attention, recurrent, sampling, varlen
from engine.kernels.cpu.activations import GELU_SHAPES, gate_shape
from engine.kernels.cpu.memory import Arena, zeros
from engine.kernels.cpu.mixture import ExpertMatrices, emit_mixture
from engine.kernels.cpu.products import linear, packing
from engine.kernels.cpu.products import lora as adapting
from engine.kernels.cpu.products.layout import CHUNK, GROUPED
from engine.kernels.cpu.program import Op
from engine.kernels.cpu.recorder import Argument, Recorder
from engine.kernels.cpu.tiles import PANEL
from engine.kernels.cpu.vectors import CONVERTS_FLOAT16
from engine.kernels.interface import (
    BLOCK_SIZE,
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
from engine.kernels.operands import DeltaHeads, DeltaRule, Experts, LayerStates, LoraUpdate
from engine.kernels.penalties import penalize_on_host
from engine.kernels.weights import LinearWeight
from engine.types.errors import LoadError

NO_WINDOW = 2**31


class CpuKernels:
    """Implements `Kernels` with our compiled kernels, on a pool of threads."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: int, cache_dtype: torch.dtype = torch.float32) -> None:
        if cache_dtype == torch.float16 and not CONVERTS_FLOAT16:
            raise LoadError("This CPU has no float16 instructions, so kv_cache_dtype must be auto.")
        self.cache_dtype = cache_dtype
        self._ops = Recorder(threads)
        self._arena = Arena()
        self._lora_arenas: defaultdict[int, Arena] = defaultdict(Arena)  # by slot, so an adapter lies in one piece

    def span_rows(self, heads: Heads) -> int:
        return attention.SPAN_ROWS

    def pack(self, weight: LinearWeight, bias: Tensor | None = None) -> Matrix:
        outputs = weight.shape[0]
        starts = self._arena.take((attention.padded(outputs),), torch.float32)  # every sum starts from its bias
        if bias is not None:
            starts[:outputs] = bias
        return Matrix(packing.pack(weight, self._arena), starts, outputs)

    def block_bytes(self, layers: int, heads: Heads) -> int:
        return heads.block_values(layers, PANEL) * self.cache_dtype.itemsize

    def new_cache(self, layers: int, heads: Heads, blocks: int) -> list[LayerCache]:
        """Allocates a KV cache. A block's layers lie together, so it touches memory only as far as it has filled."""
        memory = torch.from_numpy(zeros(blocks * self.block_bytes(layers, heads) // 4, np.float32)).view(
            self.cache_dtype
        )
        pieces = memory.view(blocks, -1, BLOCK_SIZE * attention.padded(heads.size))[:, :-1]
        by_layer = pieces.unflatten(1, (layers, heads.kv, 2)).unbind(1)
        return [LayerCache(layer[:, :, 0], layer[:, :, 1], heads) for layer in by_layer]

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return self._ops.capture(work)

    def call(self, work: Callable[[], None]) -> None:
        self._ops.call(work)

    def embed(self, token_ids: Tensor, matrix: Matrix, out: Tensor) -> None:
        arguments = (token_ids, matrix.weight.values, out, out.shape[1], matrix.weight)
        self._ops.by_rows(Op.EMBED, len(out), *arguments, scratch_floats=linear.EXPANDED_WORDS)

    def gather(self, table: Tensor, rows: Tensor, out: Tensor) -> None:
        self._ops.by_rows(Op.GATHER, len(out), table, rows, out, out.shape[1])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, gelu: Gelu | None = None) -> None:
        (rows, width), packed = x.shape, matrix.weight
        panels, block = linear.task_panels(rows, packed.layout), linear.block_rows(rows)
        across = -(-matrix.outputs // (panels * PANEL))
        tensors = (self._arrange(x, packed), packed.values, matrix.bias, out)
        sizes = (rows, width, matrix.outputs, packed, panels, across, block)
        arguments = (*tensors, *sizes, gelu is not None, *GELU_SHAPES[gelu or "exact"], out.stride(0))
        scratch = linear.EXPANDED_WORDS + 2 * panels * block * PANEL
        self._ops.emit(Op.LINEAR, across * -(-rows // block), block, arguments, scratch)

    def add(self, addend: Tensor, residual: Tensor) -> None:
        self._ops.by_rows(Op.ADD, len(residual), addend, residual, residual.shape[1])

    def add_norm(self, addend: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
        arguments = (addend, residual, norm.weight, float(norm.eps), out, out.shape[1], norm.bias, out.stride(0))
        self._ops.by_rows(Op.ADD_NORM, len(out), *arguments)

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        self._ops.by_rows(Op.GATED, len(out), gate_up, out, out.shape[1], *gate_shape("silu"))

    def gated_gelu(self, gate_up: Tensor, kind: Gelu, out: Tensor) -> None:
        self._ops.by_rows(Op.GATED, len(out), gate_up, out, out.shape[1], *gate_shape(kind))

    def rope_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: Sequence[Norm] | None,
        step: Step,
        cache: LayerCache,
        store: bool = True,
    ) -> None:
        normalised = (norms[0].weight, norms[1].weight, float(norms[0].eps)) if norms else (None,) * 3
        slots, value_norm = step.slots if store else None, norms[2].weight if norms and len(norms) > 2 else None
        arguments = (*_describe(cache), qkv, rotations, slots, *normalised, _per_word(cache), value_norm)
        self._ops.by_rows(Op.ROPE_AND_STORE, len(qkv), *arguments)

    def paged_attention(
        self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor
    ) -> None:
        spans, limits = step.spans.shape[0], (options.window or NO_WINDOW, float(options.soft_cap or 0), options.sinks)
        arguments = (
            *_describe(cache),
            qkv,
            out,
            step.spans,
            spans,
            step.block_tables,
            *limits,
            _per_word(cache),
            step.group_ends,
        )
        self._ops.emit(
            Op.ATTENTION, spans * cache.heads.kv, out.shape[0], arguments, attention.scratch_floats(cache.heads)
        )

    def scale(self, x: Tensor, factor: float) -> None:
        self._ops.by_rows(Op.SCALE, len(x), x, x.shape[1], float(factor))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._ops.by_rows(Op.SOFT_CAP, len(x), x, x.shape[1], float(cap))

    def multiply(self, x: Tensor, factors: Tensor, *, sigmoid: bool = False) -> None:
        self._ops.by_rows(Op.MULTIPLY, len(x), x, x.shape[1], factors, factors.stride(0), factors.shape[1], sigmoid)

    def pack_experts(self, experts: Iterable[tuple[LinearWeight, Tensor | None]], count: int) -> ExpertMatrices:
        return ExpertMatrices([self.pack(weight, bias) for weight, bias in experts])

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor) -> None:
        if len(x):
            emit_mixture(self._ops, x, logits, experts, out)

    def state_bytes(self, heads: DeltaHeads) -> int:
        return 4 * heads.state_values(PANEL)

    def new_states(self, layers: int, heads: DeltaHeads, slots: int) -> list[LayerStates]:
        def new(*shape: int) -> Tensor:
            return torch.from_numpy(zeros(layers * slots * math.prod(shape), np.float32)).view(layers, slots, *shape)

        matrices = new(heads.values, attention.padded(heads.value_size) // PANEL, heads.key_size, PANEL)
        return [LayerStates(*both, heads) for both in zip(matrices, new(heads.taps - 1, heads.channels), strict=True)]

    def gated_delta(self, projected: Tensor, rule: DeltaRule, step: Step, states: LayerStates, out: Tensor) -> None:
        assert step.states is not None
        heads, tensors = states.heads, (projected, out, step.states, states.matrices, states.recent)
        sizes = (heads.keys, heads.values, heads.key_size, heads.value_size, heads.taps)
        parameters = (rule.convolution, rule.decay, rule.time_bias, rule.norm_weight, float(rule.norm_eps))
        tasks, rows = len(step.states) * heads.keys, len(out) // max(len(step.states), 1)
        self._ops.emit(Op.GATED_DELTA, tasks, rows, (*tensors, *sizes, *parameters), recurrent.scratch_floats(heads))

    def new_lora(self, slots: int, inputs: int, sections: Sequence[int], rank: int) -> adapting.LoraSlots:
        return adapting.LoraSlots(slots, inputs, sections, rank)

    def set_lora(self, lora: adapting.LoraSlots, slot: int, updates: Sequence[LoraUpdate | None]) -> None:
        lora.fill(slot, updates, self._lora_arenas[slot])

    def add_lora(self, x: Tensor, lora: adapting.LoraSlots, adapters: Tensor, out: Tensor) -> None:
        slots, sections, _ = lora.described.shape
        tasks, scratch = slots * sections * -(-len(x) // adapting.TASK_ROWS), adapting.TASK_ROWS * (lora.rank + 2)
        self._ops.emit(Op.LORA, tasks, 0, (x, lora, adapters, out, out.stride(0), *x.shape, sections), scratch)

    def gelu(self, x: Tensor, kind: Gelu) -> None:
        self._ops.by_rows(Op.GELU, len(x), x, x.shape[1], *GELU_SHAPES[kind])

    def rotate(self, heads: Tensor, rotations: Tensor) -> None:
        size = rotations.shape[1]
        self._ops.by_rows(Op.ROTATE, len(heads), heads, heads.stride(0), rotations, heads.shape[1] // size, size)

    def dense_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, size: int, groups: int, out: Tensor
    ) -> None:
        heads, asking, count = out.shape[1] // size, len(queries) // groups, len(keys) // groups
        tiles, sequences = groups * -(-asking // varlen.TASK_QUERIES), (None, groups, asking, count)
        self._attend((queries, keys, values), Heads(heads, heads, size), tiles, sequences, AttentionMask(), out)

    def varlen_attention(self, qkv: Tensor, bounds: Tensor, heads: Heads, mask: AttentionMask, out: Tensor) -> None:
        inputs = qkv.split([count * heads.size for count in (heads.queries, heads.kv, heads.kv)], dim=1)
        sequences = bounds.shape[0] - 1
        tiles = qkv.shape[0] // varlen.TASK_QUERIES + sequences
        self._attend(inputs, heads, tiles, (bounds, sequences, None, None), mask, out)

    def pool(self, x: Tensor, ranges: Tensor, reduction: Reduction, out: Tensor) -> None:
        self._ops.by_rows(Op.POOL, len(out), x, ranges, out, out.shape[1], reduction == "max")

    def log_softmax(self, logits: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        self._ops.emit(Op.LOG_SOFTMAX, rows, rows, (logits, out, width), sampling.scratch_floats(width))

    def mask(self, logits: Tensor, allowed: Tensor) -> None:
        self._ops.by_rows(Op.MASK, len(logits), logits, logits.shape[1], allowed, allowed.shape[1])

    def penalize(self, logits: Tensor, counts: Tensor, settings: Tensor, rows: Tensor, sampled: Tensor) -> None:
        penalize_on_host(logits, counts, settings, rows, sampled)

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        self._ops.emit(Op.SAMPLE, rows, rows, (logits, draws, out, width), sampling.scratch_floats(width))

    def _attend(
        self,
        inputs: Sequence[Tensor],
        heads: Heads,
        tiles: int,
        sequences: tuple[Argument, ...],
        mask: AttentionMask,
        out: Tensor,
    ) -> None:
        """Emits attention with no cache, on queries, keys and values."""
        strided, window = (word for one in inputs for word in (one, one.stride(0))), mask.window or NO_WINDOW
        shape, reach = (heads.queries, heads.group, heads.size), (window, 1 if mask.causal else window)
        rows, scratch = min(out.shape[0], varlen.TASK_QUERIES), varlen.scratch_floats(heads.size)
        self._ops.emit(Op.ATTEND, tiles * heads.queries, rows, (*strided, out, *shape, *sequences, *reach), scratch)

    def _arrange(self, x: Tensor, packed: packing.Panels) -> Tensor:
        """Returns inputs as the product with these weights reads them. A copy lasts until the next product."""
        (rows, width), encoding = x.shape, packed.layout.encoding
        if encoding != GROUPED and rows <= linear.FEW_ROWS[encoding]:
            return x
        arranged = self._ops.workspace(rows * linear.arranged_words.py_func(width))
        kind = Op.ROUND_INPUTS if encoding == GROUPED else Op.COPY_INPUTS
        self._ops.by_rows(kind, len(x), x, arranged, rows, width, packed, scratch_floats=CHUNK)
        return arranged


def _describe(cache: LayerCache) -> tuple[Argument, ...]:
    """Returns a cache as a kernel's arguments, with its strides in 32-bit words."""
    heads, strides = cache.heads, (stride // _per_word(cache) for stride in cache.keys.stride()[:2])
    return heads.queries, heads.kv, heads.size, cache.keys, cache.values, *strides


def _per_word(cache: LayerCache) -> int:
    """Returns how many of the cache's values fit in a 32-bit word."""
    return 4 // cache.keys.itemsize
