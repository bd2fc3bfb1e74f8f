"""Runs one operation on any kernels, from the same seeded inputs, so that results can be compared."""

import random

import torch

from engine.kernels.interface import BLOCK_SIZE, NO_SLOT, Norm, Span, Step


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def placed(kernels, tensor):
    return tensor.to(kernels.device, kernels.dtype, copy=True)


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def empty(kernels, *shape):
    return placed(kernels, torch.full(shape, torch.nan))


def linear(kernels, x, weight, bias=None):
    out = empty(kernels, len(x), len(weight))
    kernels.linear(placed(kernels, x), kernels.pack(weight, bias), out)
    return out


def sample(kernels, logits, draws):
    out = ints(kernels, [0] * len(logits))
    kernels.sample(logits.to(kernels.device), torch.tensor(draws, dtype=torch.float32, device=kernels.device), out)
    return out.tolist()


def attend(kernels, heads, lengths, cuts, *, window=None, normed=False, padding=0):
    """Each sequence's attention output. It is computed in steps, each of which ends at the next of its `cuts`."""
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    scattered = random.Random(0).sample(range(sum(counts) + 3), sum(counts))
    starts = [sum(counts[:i]) for i in range(len(counts))]
    cache = kernels.new_cache(2, heads, len(scattered) + 3)[1]
    cache.keys.fill_(torch.nan)  # whatever an earlier sequence left behind must not matter
    cache.values.fill_(torch.nan)
    inputs = [noise(length, heads.qkv_width, seed=length) for length in lengths]
    angles = noise(max(lengths) + 1, heads.size // 2)[: max(lengths)]
    angles = torch.arange(max(lengths))[:, None] * angles[0]
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = tuple(Norm(placed(kernels, 1 + noise(heads.size, seed=i) / 4), 1e-6) for i in (1, 2)) if normed else None
    outputs, done, span_rows = [[] for _ in lengths], [0] * len(lengths), kernels.span_rows(heads)
    for cut in [*cuts, max(lengths)]:
        rows, spans = [], []
        for i, length in enumerate(lengths):
            end = max(done[i], min(length, cut if cut >= 0 else length + cut))
            for first in range(done[i], end, span_rows):
                spans.append(Span(len(rows) + first - done[i], min(span_rows, end - first), first, starts[i]))
            rows += [(i, position) for position in range(done[i], end)]
            done[i] = end
        if not rows:
            continue
        slots = [scattered[starts[i] + p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for i, p in rows]
        padded = rows + rows[:1] * padding
        positions = [position for _, position in padded]
        spans += [Span(0, 0, 0, 0)] * padding
        parts = (positions, positions, slots + [NO_SLOT] * padding, [], spans, scattered)
        step = Step(*(ints(kernels, part) for part in parts))
        qkv = placed(kernels, torch.stack([inputs[i][position] for i, position in padded]))
        out = empty(kernels, len(padded), heads.queries * heads.size)
        kernels.rope_and_store(qkv, rotations[positions].to(kernels.device), norms, step, cache)
        kernels.attention(qkv, step, cache, window, out)
        for (i, _), row in zip(rows, out, strict=False):
            outputs[i].append(row)
    return [torch.stack(rows).float().cpu() for rows in outputs]
