"""The kernels in plain torch: slow, short, and the oracle that the others are tested against."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels import reference_parts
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
from engine.kernels.operands import DeltaHeads, DeltaRule, Experts, LayerStates, LoraUpdate, StateSpan
from engine.kernels.penalties import IN_ANSWER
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

    def call(self, work: Callable[[], None]) -> None:
        work()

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
        out.copy_(reference_parts.gated(gate_up.float(), "silu"))

    def gated_gelu(self, gate_up: Tensor, kind: Gelu, out: Tensor) -> None:
        out.copy_(reference_parts.gated(gate_up.float(), kind))

    def rope_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: Sequence[Norm] | None,
        step: Step,
        cache: LayerCache,
        store: bool = True,
    ) -> None:
        queries, keys, values = _split_heads(qkv, cache.heads)
        query_norm, key_norm, value_norm, *_ = (*(norms or ()), None, None, None)
        for heads, norm in ((queries, query_norm), (keys, key_norm)):
            heads.copy_(_rotated(_normalised(heads, norm) if norm else heads, rotations))
        if value_norm:
            values.copy_(_normalised(values, value_norm))
        stored = (step.slots != NO_SLOT) & store
        blocks, offsets = step.slots[stored] // BLOCK_SIZE, step.slots[stored] % BLOCK_SIZE
        cache.keys[blocks, :, offsets] = _cached(keys[stored], cache.keys.dtype, cache.scales.keys)
        cache.values[blocks, :, offsets] = _cached(values[stored], cache.values.dtype, cache.scales.values)

    def paged_attention(
        self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor
    ) -> None:
        heads = cache.heads
        queries = _split_heads(qkv, heads)[0]
        for span in map(Span._make, step.spans.tolist()):
            rows = slice(span.first_row, span.first_row + span.rows)
            own, shift = torch.arange(rows.start, rows.stop, device=self.device), span.first_position - span.first_row
            last = own if step.group_ends is None else step.group_ends[rows]
            begin = max(span.first_position + 1 - options.window, 0) if options.window else 0
            seen = torch.arange(begin, max(last.tolist(), default=begin - shift - 1) + shift + 1, device=self.device)
            blocks, offsets = step.block_tables[span.table_start + seen // BLOCK_SIZE], seen % BLOCK_SIZE
            keys = cache.keys[blocks, :, offsets].float() * cache.scales.keys
            values = cache.values[blocks, :, offsets].float() * cache.scales.values
            grouped = queries[rows].float().unflatten(1, (heads.kv, heads.group))
            scores = torch.einsum("rhgd,phd->hgrp", grouped, keys) * heads.size**-0.5
            if options.soft_cap:
                scores = options.soft_cap * (scores / options.soft_cap).tanh()
            age = own[:, None] + shift - seen
            hidden = age < 0
            if step.group_ends is not None:
                hidden &= step.group_ends[(seen - shift).clamp(min=0)] != last[:, None]
            scores.masked_fill_(hidden | (age >= (options.window or len(seen))), -torch.inf)
            if options.sinks is not None:
                sinks = options.sinks.to(self.device).view(heads.kv, heads.group, 1, 1).expand(-1, -1, span.rows, 1)
                scores = torch.cat([scores, sinks], dim=-1)
            out[rows] = torch.einsum("hgrp,phd->rhgd", scores.softmax(-1)[..., : len(seen)], values).flatten(1)

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * (x.float() / cap).tanh())

    def multiply(self, x: Tensor, factors: Tensor, *, sigmoid: bool = False) -> None:
        x.mul_(factors.float().sigmoid() if sigmoid else factors)

    def pack_experts(self, experts: Iterable[tuple[LinearWeight, Tensor | None]], count: int) -> Any:
        return [self.pack(weight, bias) for weight, bias in experts]

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor) -> None:
        def project(rows: Tensor, matrix: Matrix) -> Tensor:
            self.linear(rows.to(self.dtype), matrix, result := x.new_empty(len(rows), matrix.outputs))
            return result.float()

        (chosen, weights), total = reference_parts.route(logits, experts), torch.zeros_like(out, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            gated = reference_parts.gated(project(x[rows], experts.gate_up[expert]), experts.gate)
            total[rows] += weights[rows, places, None] * project(gated, experts.down[expert])
        out.copy_(total)

    def state_bytes(self, heads: DeltaHeads) -> int:
        return 4 * heads.state_values()

    def new_states(self, layers: int, heads: DeltaHeads, slots: int) -> list[LayerStates]:
        matrices = torch.empty(layers, slots, heads.values, heads.key_size, heads.value_size, device=self.device)
        recent = torch.empty(layers, slots, heads.taps - 1, heads.channels, device=self.device)
        return [LayerStates(*both, heads) for both in zip(matrices, recent, strict=True)]

    def gated_delta(self, projected: Tensor, rule: DeltaRule, step: Step, states: LayerStates, out: Tensor) -> None:
        assert step.states is not None
        for span in map(StateSpan._make, step.states.tolist()):
            if span.rows:
                rows = slice(span.first_row, span.first_row + span.rows)
                out[rows] = reference_parts.gated_delta(projected[rows].float(), rule, span, states)

    def new_lora(self, slots: int, inputs: int, sections: Sequence[int], rank: int) -> Any:
        return reference_parts.LoraSlots(list(sections), [[None] * len(sections) for _ in range(slots)])

    def set_lora(self, lora: Any, slot: int, updates: Sequence[LoraUpdate | None]) -> None:
        def placed(matrix: Tensor) -> Tensor:
            return matrix.to(self.device, torch.float32, copy=True)

        lora.updates[slot] = [one and LoraUpdate(placed(one.a), placed(one.b), one.scale) for one in updates]

    def add_lora(self, x: Tensor, lora: Any, adapters: Tensor, out: Tensor) -> None:
        for slot, updates in enumerate(lora.updates):
            rows = adapters == slot
            for section, update in zip(out.split(lora.sections, dim=1), updates, strict=True):
                if update:
                    added = update.scale * (x[rows].float() @ update.a.T) @ update.b.T
                    section[rows] = (section[rows] + added).to(self.dtype)

    def gelu(self, x: Tensor, kind: Gelu) -> None:
        x.copy_(reference_parts.gelu(x, kind))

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

    def penalize(self, logits: Tensor, counts: Tensor, settings: Tensor, rows: Tensor, sampled: Tensor) -> None:
        for row, (slot, source, *drafts) in zip(logits, rows.tolist(), strict=True):
            if slot != NO_SLOT:
                if source >= 0 and sampled[source] != NO_TOKEN:
                    counts[slot, sampled[source]] += IN_ANSWER
                entries, (repetition, frequency, presence) = counts[slot].clone(), settings[slot]
                for token in (one for one in drafts if one != NO_TOKEN):
                    entries[token] += IN_ANSWER
                times, scaled = entries // IN_ANSWER, torch.where(row > 0, row / repetition, row * repetition)
                row.copy_(torch.where(entries > 0, scaled - frequency * times - presence * times.clamp(max=1), row))

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        for row, draw in enumerate(map(Draw._make, draws.tolist())):
            out[row] = _sample(logits[row].double(), draw)


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return tuple(qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], dim=1))


def _cached(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """Returns keys or values as a cache holds them."""
    if dtype.itemsize == 1:  # torch would make NaN of what is too large
        x = (x.float() * (1 / scale)).nan_to_num().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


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
