"""Runs one operation on any kernels from seeded inputs, so that they can be compared with the reference.

Outputs and unused cache start as NaN, so whatever is left unwritten or wrongly read shows. Results are on the host.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from engine.kernels.interface import (
    BLOCK_SIZE,
    NO_SLOT,
    AttentionMask,
    AttentionOptions,
    Draw,
    Gelu,
    Heads,
    Kernels,
    KvScales,
    Norm,
    Reduction,
    Span,
    Step,
)
from engine.kernels.quantization import Quantization
from engine.kernels.rounding import linear_weight
from engine.kernels.weights import LinearWeight

PLAIN, INT8, UNSCALED = AttentionOptions(), Quantization(bits=8), KvScales()


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def placed(kernels: Kernels, tensor: Tensor) -> Tensor:
    """Returns a copy on the kernels' device, in their dtype."""
    return tensor.to(kernels.device, kernels.dtype, copy=True)


def ints(kernels: Kernels, values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def empty(kernels: Kernels, *shape: int) -> Tensor:
    """Returns an output buffer that is filled with NaN."""
    return placed(kernels, torch.full(shape, torch.nan))


def linear(
    kernels: Kernels, weight: LinearWeight, rows: int, *, biased: bool = True, gelu: Gelu | None = None, margin: int = 0
) -> Tensor:
    """Returns a product between margins of so many columns, which stay 0."""
    outputs, inputs = weight.shape
    matrix = kernels.pack(weight, noise(outputs, seed=1) if biased else None)
    wider = placed(kernels, torch.zeros(rows, outputs + 2 * margin))
    out = wider[:, margin : margin + outputs].fill_(torch.nan)
    kernels.linear(placed(kernels, noise(rows, inputs, seed=2)), matrix, out, gelu)
    return wider.float().cpu()


def embed(kernels: Kernels, weight: LinearWeight, rows: int) -> Tensor:
    """Returns the embeddings of scattered tokens."""
    outputs, inputs = weight.shape
    out = empty(kernels, rows, inputs)
    kernels.embed(ints(kernels, [-7 * row % outputs for row in range(rows)]), kernels.pack(weight), out)
    return out.float().cpu()


def linear_gelu(
    kernels: Kernels, rows: int, outputs: int, inputs: int, kind: Gelu, quantization: Quantization | None
) -> Tensor:
    weight = linear_weight(noise(outputs, inputs) / inputs**0.5, quantization, kernels.device)
    return linear(kernels, weight, rows, gelu=kind)


def mask(kernels: Kernels, rows: int, width: int) -> tuple[Tensor, Tensor]:
    """Applies a random grammar mask, and returns the logits that it left and those that it should have."""
    words = torch.randint(-(2**31), 2**31, (rows, -(-width // 32)), generator=torch.Generator().manual_seed(width))
    logits, tokens = noise(rows, width).to(kernels.device), torch.arange(width)
    kernels.mask(logits, words.to(kernels.device, torch.int32))
    return logits.cpu(), noise(rows, width).masked_fill(words[:, tokens // 32] >> tokens % 32 & 1 == 0, -torch.inf)


def add_rms_norm(kernels: Kernels, rows: int, width: int, *, adding: bool, float32: bool = False) -> Tensor:
    """Returns the residual and its RMS norm, stacked. With `float32`, the norm's weight is of that type."""
    residual, out = placed(kernels, noise(rows, width)), empty(kernels, rows, width)
    addend = placed(kernels, noise(rows, width, seed=1)) if adding else None
    weight = noise(width, seed=2).to(kernels.device, torch.float32 if float32 else kernels.dtype)
    kernels.add_norm(addend, residual, Norm(weight, 1e-2), out)
    return torch.stack([residual, out]).float().cpu()


def norm_of_columns(kernels: Kernels, rows: int, width: int) -> Tensor:
    """Returns a buffer whose middle third has been normalised in place."""
    x, weight = placed(kernels, noise(rows, 3 * width)), placed(kernels, noise(width, seed=2))
    kernels.add_norm(None, middle := x[:, width : 2 * width], Norm(weight, 1e-2), middle)
    return x.float().cpu()


def gated_silu(kernels: Kernels, rows: int, width: int, size: float = 1) -> Tensor:
    out = empty(kernels, rows, width)
    kernels.gated_silu(placed(kernels, noise(rows, 2 * width) * size), out)
    return out.float().cpu()


def post_norm(kernels: Kernels, rows: int, width: int) -> Tensor:
    """Returns the layer norm of a sum, written over its residual."""
    x, addend = placed(kernels, noise(rows, width) + 1), placed(kernels, noise(rows, width, seed=1))
    weight, bias = (placed(kernels, noise(width, seed=seed)) for seed in (2, 3))
    kernels.add_norm(addend, x, Norm(weight, 1e-2, bias), x)
    return x.float().cpu()


def gated_gelu(kernels: Kernels, rows: int, width: int, kind: Gelu) -> Tensor:
    out = empty(kernels, rows, width)
    kernels.gated_gelu(placed(kernels, noise(rows, 2 * width) * 2), kind, out)
    return out.float().cpu()


def scale(kernels: Kernels, rows: int, width: int) -> Tensor:
    kernels.scale(x := placed(kernels, noise(rows, width)), 0.3)
    return x.float().cpu()


def soft_cap(kernels: Kernels, rows: int, width: int) -> Tensor:
    """Caps rows of very different sizes."""
    kernels.soft_cap(x := placed(kernels, noise(rows, width) * torch.logspace(0, 3, rows)[:, None]), 30)
    return x.float().cpu()


def multiply(kernels: Kernels, rows: int, width: int, one_column: bool, sigmoid: bool) -> Tensor:
    """Multiplies by some columns of a wider buffer."""
    x, wider = placed(kernels, noise(rows, width)), placed(kernels, noise(rows, width + 5, seed=1) * 3)
    kernels.multiply(x, wider[:, 3 : 3 + (1 if one_column else width)], sigmoid=sigmoid)
    return x.float().cpu()


def pool(kernels: Kernels, ranges: Sequence[tuple[int, int]], width: int, reduction: Reduction) -> Tensor:
    x, out = (
        placed(kernels, noise(max(end for _, end in ranges), width) - 1),
        empty(kernels, len(ranges), width).float(),
    )
    kernels.pool(x, ints(kernels, ranges), reduction, out)
    return out.cpu()


def varlen_attention(
    kernels: Kernels, heads: Heads, lengths: Sequence[int], mask: AttentionMask, padding: int = 0
) -> Tensor:
    """Runs attention on sequences whose inputs depend only on their lengths, followed by `padding` rows of NaN."""
    inputs = [noise(length, heads.qkv_width, seed=length) for length in lengths]
    qkv = placed(kernels, torch.cat([*inputs, torch.full((padding, heads.qkv_width), torch.nan)]))
    out = empty(kernels, len(qkv), heads.queries * heads.size)
    kernels.varlen_attention(qkv, ints(kernels, [*accumulate(lengths, initial=0)]), heads, mask, out)
    return out[: sum(lengths)].float().cpu()


def sample(kernels: Kernels, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    out = ints(kernels, [0] * len(logits))
    kernels.sample(logits.to(kernels.device), torch.tensor(draws, dtype=torch.float32, device=kernels.device), out)
    return out.tolist()


def varied_draws(rows: int, width: int) -> tuple[Tensor, list[Draw]]:
    """Returns logits with some tokens forbidden, and draws with every mix of the filters."""
    chooser = random.Random(width)
    logits = (noise(rows, width) * 3).masked_fill(noise(rows, width, seed=1) > 2, -torch.inf)
    return logits, [
        Draw(
            temperature=chooser.choice([0, 0.01, 0.7, 1, 2]),
            min_p=chooser.choice([0, 0, 0.05, 1]),
            top_k=chooser.choice([0, 0, 1, 4, width // 2]),
            top_p=chooser.choice([1, 1, 0, 0.3, 0.9]),
            uniform=chooser.choice([0.001, chooser.random(), chooser.random()]),
        )
        for _ in range(rows)
    ]


def cached_values(kernels: Kernels, values: Tensor, scales: KvScales) -> Tensor:
    """Returns the numbers that the cache holds for these float32 [rows, size] values, before they are scaled."""
    rows, size = values.shape
    cache = replace(kernels.new_cache(1, Heads(1, 1, size), -(-rows // BLOCK_SIZE))[0], scales=scales)
    slots, rotations = ints(kernels, range(rows)), torch.ones(rows, size, device=kernels.device)
    step = Step(slots, slots, slots, slots, slots, slots)
    kernels.rope_and_store(placed(kernels, values.repeat(1, 3)), rotations, None, step, cache)
    return cache.values.flatten(0, 2)[:rows].float().cpu()


def every_float16() -> Tensor:
    """Returns each float16 in float32, infinities and NaN included, as rows."""
    return torch.arange(-(2**15), 2**15).short().view(torch.float16).float().view(-1, 1024)


def paged_attention(
    kernels: Kernels,
    heads: Heads,
    lengths: Sequence[int],
    cuts: Iterable[int],
    *,
    options: AttentionOptions = PLAIN,
    normed: bool = False,
    value_norm: bool = False,
    shared: bool = False,
    groups: Sequence[range] = (),
    padding: int = 0,
    first_block: int = 0,
    scales: KvScales = UNSCALED,
) -> Tensor:
    """Runs rope, the cache write and attention on sequences in scattered blocks, and returns their outputs in order.

    They are computed in steps, each of which ends at the next cut. A negative cut counts from each sequence's end.
    Blocks that a window has left behind become NaN. With `value_norm` there are three norms, with float32 weights. With
    `shared`, the result is that of a second layer, which stores nothing. Each of the `groups` of positions, which no
    cut may divide, is bidirectional.
    """
    *starts, needed = accumulate((-(-length // BLOCK_SIZE) for length in lengths), initial=0)
    tables = random.Random(0).sample(range(first_block, first_block + needed + 3), needed)
    cache = replace(kernels.new_cache(1, heads, first_block + needed + 3)[0], scales=scales)
    cache.keys[first_block:], cache.values[first_block:] = torch.nan, torch.nan
    inputs = [noise(length, heads.qkv_width, seed=length) for length in lengths]
    angles = torch.arange(max(lengths))[:, None] * noise(heads.size // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    weights = [1 + noise(heads.size, seed=1 + i) / 4 for i in range(3 if value_norm else 2 * normed)]
    norms = [Norm(one.to(kernels.device) if value_norm else placed(kernels, one), 1e-6) for one in weights] or None
    later = {position: group[-1] for group in groups for position in group}
    outputs: dict[tuple[int, int], Tensor] = {}
    done, span_rows = [0] * len(lengths), kernels.span_rows(heads)
    for cut in [*cuts, max(lengths)]:
        rows: list[tuple[int, int]] = []  # (sequence, position)
        spans = []
        for i, length in enumerate(lengths):
            end = max(done[i], min(length, cut if cut >= 0 else length + cut))
            for block in range((done[i] + 1 - options.window) // BLOCK_SIZE if options.window and end > done[i] else 0):
                cache.keys[tables[starts[i] + block]] = cache.values[tables[starts[i] + block]] = torch.nan
            for first in range(done[i], end, span_rows):
                spans.append(Span(len(rows) + first - done[i], min(span_rows, end - first), first, starts[i]))
            rows += [(i, position) for position in range(done[i], end)]
            done[i] = end
        if not rows:
            continue
        slots = [tables[starts[i] + p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for i, p in rows]
        positions = [position for _, position in rows] + [0] * padding
        slots += [NO_SLOT] * padding
        spans += [Span(0, 0, 0, 0)] * padding
        ids, none = ints(kernels, positions), ints(kernels, ())
        step = Step(ids, ids, ints(kernels, slots), none, ints(kernels, spans), ints(kernels, tables))
        qkv = placed(kernels, torch.stack([inputs[i][p] for i, p in rows] + [noise(heads.qkv_width)] * padding))
        out = empty(kernels, len(qkv), heads.queries * heads.size)
        if groups:
            ends = [row + min(later.get(p, p), lengths[i] - 1) - p for row, (i, p) in enumerate(rows)]
            step = replace(step, group_ends=ints(kernels, [*ends, *range(len(rows), len(qkv))]))
        turns, second = rotations[positions].to(kernels.device), -qkv
        kernels.rope_and_store(qkv, turns, norms, step, cache)
        if shared:
            second[:, heads.queries * heads.size :] = torch.nan
            kernels.rope_and_store(qkv := second, turns, norms, step, cache, store=False)
        kernels.paged_attention(qkv, step, cache, options, out)
        outputs |= zip(rows, out.float().cpu(), strict=False)
    return torch.stack([outputs[place] for place in sorted(outputs)])
