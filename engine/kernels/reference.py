"""The kernels in plain torch: slow, short, and the oracle that the others are tested against."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import (
    BLOCK_SIZE,
    NO_SLOT,
    NO_TOKEN,
    AttentionMask,
    AttentionOptions,
    Draw,
    Gelu,
    Heads,
    LayerCache,
    Matrix,
    Norm,
    Reduction,
    Span,
    Step,
)
from engine.kernels.weights import DenseWeight, LinearWeight


class ReferenceKernels:
    """Implements `Kernels` with torch's own operations, on any device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype

    def span_rows(self, heads: Heads) -> int:
        return 256

    def pack(self, weight: LinearWeight, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if isinstance(weight, DenseWeight):
            return Matrix(weight.values.to(self.device, self.dtype, copy=True), bias, weight.shape[0])
        return Matrix(weight.to(self.device), bias, weight.shape[0])

    def block_bytes(self, layers: int, heads: Heads) -> int:
        return heads.block_values(layers) * self.cache_dtype.itemsize

    def new_cache(self, layers: int, heads: Heads, blocks: int) -> list[LayerCache]:
        shape = (layers, 2, blocks, heads.kv, BLOCK_SIZE, heads.size)
        cache = torch.empty(shape, device=self.device, dtype=self.cache_dtype)
        return [LayerCache(keys, values, heads) for keys, values in cache]

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def embed(self, token_ids: Tensor, matrix: Matrix, out: Tensor) -> None:
        if isinstance(matrix.weight, Tensor):
            self.gather(matrix.weight, token_ids, out)
        else:
            out.copy_(matrix.weight.rows(token_ids).dequantize())

    def gather(self, table: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(table, 0, rows, out=out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, gelu: Gelu | None = None) -> None:
        weight = matrix.weight if isinstance(matrix.weight, Tensor) else matrix.weight.dequantize().to(self.dtype)
        if matrix.bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(matrix.bias, x, weight.T, out=out)
        if gelu:
            self.gelu(out, gelu)

    def add(self, addend: Tensor, residual: Tensor) -> None:
        residual += addend

    def add_norm(self, addend: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
        if addend is not None:
            residual += addend
        out.copy_(_normalised(residual, norm))

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.float().chunk(2, dim=-1)
        out.copy_(functional.silu(gate) * up)

    def gated_gelu(self, gate_up: Tensor, kind: Gelu, out: Tensor) -> None:
        gate, up = gate_up.float().chunk(2, dim=-1)
        out.copy_(_gelu(gate, kind) * up)

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: tuple[Norm, Norm] | None, step: Step, cache: LayerCache
    ) -> None:
        queries, keys, values = _split_heads(qkv, cache.heads)
        for heads, norm in zip((queries, keys), norms or (None, None), strict=True):
            heads.copy_(_rotated(_normalised(heads, norm) if norm else heads, rotations))
        stored = step.slots != NO_SLOT
        blocks, offsets = step.slots[stored] // BLOCK_SIZE, step.slots[stored] % BLOCK_SIZE
        cache.keys[blocks, :, offsets] = keys[stored].to(self.cache_dtype)
        cache.values[blocks, :, offsets] = values[stored].to(self.cache_dtype)

    def paged_attention(
        self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor
    ) -> None:
        heads = cache.heads
        queries = _split_heads(qkv, heads)[0]
        for span in map(Span._make, step.spans.tolist()):
            rows = slice(span.first_row, span.first_row + span.rows)
            seen = torch.arange(span.first_position + span.rows, device=self.device)
            blocks, offsets = step.block_tables[span.table_start + seen // BLOCK_SIZE], seen % BLOCK_SIZE
            keys, values = cache.keys[blocks, :, offsets].float(), cache.values[blocks, :, offsets].float()
            grouped = queries[rows].float().unflatten(1, (heads.kv, heads.group))
            scores = torch.einsum("rhgd,phd->hgrp", grouped, keys) * heads.size**-0.5
            if options.soft_cap:
                scores = options.soft_cap * (scores / options.soft_cap).tanh()
            age = seen[span.first_position :, None] - seen
            scores.masked_fill_((age < 0) | (age >= (options.window or len(seen))), -torch.inf)
            if options.sinks is not None:
                sinks = options.sinks.to(self.device).view(heads.kv, heads.group, 1, 1).expand(-1, -1, span.rows, 1)
                scores = torch.cat([scores, sinks], dim=-1)
            out[rows] = torch.einsum("hgrp,phd->rhgd", scores.softmax(-1)[..., : len(seen)], values).flatten(1)

    def gelu(self, x: Tensor, kind: Gelu) -> None:
        x.copy_(_gelu(x, kind))

    def rotate(self, heads: Tensor, rotations: Tensor) -> None:
        heads.copy_(_rotated(heads.unflatten(1, (-1, rotations.shape[1])), rotations).flatten(1))

    def dense_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, size: int, groups: int, out: Tensor
    ) -> None:
        def by_head(x: Tensor) -> Tensor:
            return x.unflatten(1, (-1, size)).unflatten(0, (groups, -1)).transpose(1, 2)

        by_head(out).copy_(functional.scaled_dot_product_attention(by_head(queries), by_head(keys), by_head(values)))

    def varlen_attention(self, qkv: Tensor, bounds: Tensor, heads: Heads, mask: AttentionMask, out: Tensor) -> None:
        for first, end in pairwise(bounds.tolist()):
            queries, keys, values = (x.transpose(0, 1) for x in _split_heads(qkv[first:end].float(), heads))
            positions = torch.arange(end - first, device=self.device)
            age = positions[:, None] - positions
            visible = (age.abs() < (mask.window or len(age))) & ((age >= 0) | (not mask.causal))
            attended = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
            out[first:end] = attended.transpose(0, 1).flatten(1)

    def pool(self, x: Tensor, ranges: Tensor, reduction: Reduction, out: Tensor) -> None:
        reduce = torch.mean if reduction == "mean" else torch.amax
        for row, (first, end) in enumerate(ranges.tolist()):
            out[row] = reduce(x[first:end].float(), 0) if first < end else 0

    def log_softmax(self, logits: Tensor, out: Tensor) -> None:
        torch.log_softmax(logits, -1, out=out)

    def mask(self, logits: Tensor, allowed: Tensor) -> None:
        shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
        bits = (allowed.view(torch.uint8)[:, :, None] >> shifts).bitwise_and_(1)
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        for row, draw in enumerate(map(Draw._make, draws.tolist())):
            out[row] = _sample(logits[row].double(), draw)


def _gelu(x: Tensor, kind: Gelu) -> Tensor:
    if kind == "quick":
        return x * (1.702 * x).sigmoid()
    return functional.gelu(x, approximate="tanh" if kind == "tanh" else "none")


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return tuple(qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], dim=1))


def _rotated(heads: Tensor, rotations: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.float().chunk(2, dim=-1), rotations[:, None].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.eps)
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _sample(logits: Tensor, draw: Draw) -> int:
    """Returns the token that a draw picks from one row of logits."""
    if not logits.max().isfinite():
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / draw.temperature).exp()
    weights[weights < draw.min_p] = 0
    if draw.top_k:
        weights[weights < weights.topk(int(draw.top_k)).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        weights[weights < ranked[(ranked.cumsum(0) < draw.top_p * ranked.sum()).sum()]] = 0
    cumulative = weights.cumsum(0)
    return int((cumulative <= draw.uniform * cumulative[-1]).sum())
