"""The kernel interface on a CPU: each call becomes an operation of a program, run at once or captured for later."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu import attention, sampling, varlen
from engine.kernels.cpu.activations import GELU_SHAPES
from engine.kernels.cpu.memory import Arena, zeros
from engine.kernels.cpu.pool import Pool
from engine.kernels.cpu.products import linear, packing
from engine.kernels.cpu.products.layout import CHUNK, GROUPED
from engine.kernels.cpu.program import OP_WORDS, TASK_ROWS, Op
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
from engine.kernels.weights import LinearWeight
from engine.types.errors import LoadError

Argument = packing.Panels | Tensor | int | float | None
NO_WINDOW = 2**31


@dataclass
class Recording:
    """The operations that a capture has collected so far."""

    ops: list[list[int]] = field(default_factory=list)
    scratch_floats: int = 0
    held: list[Argument] = field(default_factory=list)  # operations hold bare addresses, so these must outlive them

    def word(self, argument: Argument) -> int:
        """Encodes an argument as one integer: a tensor's or a layout's address, a float's bits, or 0 for None."""
        if isinstance(argument, int | None):
            return argument or 0
        if isinstance(argument, float):
            return struct.unpack("i", struct.pack("f", argument))[0]
        self.held.append(argument)
        return (argument if isinstance(argument, Tensor) else argument.described).data_ptr()


class CpuKernels:
    """Implements `Kernels` with our compiled kernels, on a pool of threads."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: int, cache_dtype: torch.dtype = torch.float32) -> None:
        if cache_dtype == torch.float16 and not CONVERTS_FLOAT16:
            raise LoadError("This CPU has no float16 instructions, so kv_cache_dtype must be auto.")
        self.cache_dtype = cache_dtype
        self._pool = Pool(threads)
        self._arena = Arena()
        self._arranged = torch.from_numpy(zeros(0, np.float32))
        self._recording: Recording | None = None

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
        recording = self._recording = Recording()
        try:
            work()
        finally:
            self._recording = None
        ops = np.array(recording.ops, np.int64)
        recording.ops.clear()
        pool = self._pool
        return lambda: pool.run(ops, recording.scratch_floats)

    def embed(self, token_ids: Tensor, matrix: Matrix, out: Tensor) -> None:
        arguments = (token_ids, matrix.weight.values, out, out.shape[1], matrix.weight)
        self._by_rows(Op.EMBED, out, *arguments, scratch_floats=linear.EXPANDED_WORDS)

    def gather(self, table: Tensor, rows: Tensor, out: Tensor) -> None:
        self._by_rows(Op.GATHER, out, table, rows, out, out.shape[1])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, gelu: Gelu | None = None) -> None:
        (rows, width), packed = x.shape, matrix.weight
        panels, block = linear.task_panels(rows, packed.layout), linear.block_rows(rows)
        across = -(-matrix.outputs // (panels * PANEL))
        tensors = (self._arrange(x, packed), packed.values, matrix.bias, out)
        sizes = (rows, width, matrix.outputs, packed, panels, across, block)
        arguments = (*tensors, *sizes, gelu is not None, *GELU_SHAPES[gelu or "exact"], out.stride(0))
        scratch = linear.EXPANDED_WORDS + 2 * panels * block * PANEL
        self._emit(Op.LINEAR, across * -(-rows // block), block, arguments, scratch)

    def add(self, addend: Tensor, residual: Tensor) -> None:
        self._by_rows(Op.ADD, residual, addend, residual, residual.shape[1])

    def add_norm(self, addend: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
        self._by_rows(Op.ADD_NORM, out, addend, residual, norm.weight, float(norm.eps), out, out.shape[1], norm.bias)

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        self._by_rows(Op.GATED_SILU, out, gate_up, out, out.shape[1])

    def gated_gelu(self, gate_up: Tensor, kind: Gelu, out: Tensor) -> None:
        self._by_rows(Op.GATED_GELU, out, gate_up, out, out.shape[1], *GELU_SHAPES[kind])

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: tuple[Norm, Norm] | None, step: Step, cache: LayerCache
    ) -> None:
        normalised = (norms[0].weight, norms[1].weight, float(norms[0].eps)) if norms else (None,) * 3
        arguments = (*_describe(cache), qkv, rotations, step.slots, *normalised, _per_word(cache))
        self._by_rows(Op.ROPE_AND_STORE, qkv, *arguments)

    def paged_attention(
        self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor
    ) -> None:
        spans, limits = step.spans.shape[0], (options.window or NO_WINDOW, float(options.soft_cap or 0), options.sinks)
        arguments = (*_describe(cache), qkv, out, step.spans, spans, step.block_tables, *limits, _per_word(cache))
        self._emit(Op.ATTENTION, spans * cache.heads.kv, out.shape[0], arguments, attention.scratch_floats(cache.heads))

    def gelu(self, x: Tensor, kind: Gelu) -> None:
        self._by_rows(Op.GELU, x, x, x.shape[1], *GELU_SHAPES[kind])

    def rotate(self, heads: Tensor, rotations: Tensor) -> None:
        size = rotations.shape[1]
        self._by_rows(Op.ROTATE, heads, heads, heads.stride(0), rotations, heads.shape[1] // size, size)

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
        self._by_rows(Op.POOL, out, x, ranges, out, out.shape[1], reduction == "max")

    def log_softmax(self, logits: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        self._emit(Op.LOG_SOFTMAX, rows, rows, (logits, out, width), sampling.scratch_floats(width))

    def mask(self, logits: Tensor, allowed: Tensor) -> None:
        self._by_rows(Op.MASK, logits, logits, logits.shape[1], allowed, allowed.shape[1])

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        self._emit(Op.SAMPLE, rows, rows, (logits, draws, out, width), sampling.scratch_floats(width))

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
        self._emit(Op.ATTEND, tiles * heads.queries, rows, (*strided, out, *shape, *sequences, *reach), scratch)

    def _arrange(self, x: Tensor, packed: packing.Panels) -> Tensor:
        """Returns inputs as the product with these weights reads them. A copy lasts until the next product."""
        (rows, width), encoding = x.shape, packed.layout.encoding
        if encoding != GROUPED and rows <= linear.FEW_ROWS[encoding]:
            return x
        if len(self._arranged) < (words := rows * -(-width // CHUNK) * linear.FLOAT_ROW_WORDS):
            self._arranged = torch.from_numpy(zeros(max(words, 2 * len(self._arranged)), np.float32))
        kind = Op.ROUND_INPUTS if encoding == GROUPED else Op.COPY_INPUTS
        self._by_rows(kind, x, x, self._arranged, rows, width, packed, scratch_floats=CHUNK)
        return self._arranged

    def _by_rows(self, kind: Op, shaped: Tensor, *arguments: Argument, scratch_floats: int = 0) -> None:
        """Emits an operation that treats each row of `shaped` on its own."""
        rows = shaped.shape[0]
        self._emit(kind, -(-rows // TASK_ROWS), rows, arguments, scratch_floats)

    def _emit(self, kind: Op, tasks: int, rows: int, arguments: tuple[Argument, ...], scratch_floats: int) -> None:
        """Adds an operation to the capture in progress, or runs it at once if there is none."""
        if (recording := self._recording) is None:
            self.capture(lambda: self._emit(kind, tasks, rows, arguments, scratch_floats))()
            return
        words = [int(kind), tasks, rows, *map(recording.word, arguments)]
        recording.ops.append(words + [0] * (OP_WORDS - len(words)))
        recording.scratch_floats = max(recording.scratch_floats, scratch_floats)


def _describe(cache: LayerCache) -> tuple[Argument, ...]:
    """Returns a cache as a kernel's arguments, with its strides in 32-bit words."""
    heads, strides = cache.heads, (stride // _per_word(cache) for stride in cache.keys.stride()[:2])
    return heads.queries, heads.kv, heads.size, cache.keys, cache.values, *strides


def _per_word(cache: LayerCache) -> int:
    """Returns how many of the cache's values fit in a 32-bit word."""
    return 4 // cache.keys.itemsize
