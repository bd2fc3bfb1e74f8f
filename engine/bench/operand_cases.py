"""Runs experts, recurrent states and LoRA adapters on any kernels from seeded inputs, as `cases.py` does the rest.

Results are float32 on the host, with one row for each row that has a defined result.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.bench.cases import empty, ints, noise, placed
from engine.bench.layouts import random_weight
from engine.kernels.interface import NO_SLOT, NO_TOKEN, Kernels, Step
from engine.kernels.operands import NO_ADAPTER, DeltaHeads, DeltaRule, Experts, Gate, LoraUpdate, StateSpan
from engine.kernels.weights import DenseWeight, LinearWeight

SPOILED_ROWS = 3


def mix_experts(
    kernels: Kernels,
    rows: int,
    *,
    width: int = 48,
    middle: int = 40,
    count: int = 5,
    top_k: int = 2,
    layout: str | None = None,
    gate: Gate = "silu",
    biased: bool = False,
    normalized: bool = True,
    scaled: bool = False,
    spoiled: bool = False,
) -> Tensor:
    """Mixes experts that are dense, or in one of `LAYOUTS`. No row's inputs depend on how many rows there are.

    Logits are multiples of a half, so many are equal, and they favour the last expert. If `spoiled`, the rows follow
    some whose inputs are NaN, and whose logits are NaN or infinite.
    """

    def projection(outputs: int, inputs: int, seed: int) -> Iterator[tuple[LinearWeight, Tensor | None]]:
        for own in range(seed, seed + count):
            bias = noise(outputs, seed=own) if biased else None
            if layout:
                yield random_weight(layout, outputs, inputs, own), bias
            else:
                yield DenseWeight(noise(outputs, inputs, seed=own) / inputs**0.5), bias

    experts = Experts(
        gate_up=kernels.pack_experts(projection(2 * middle, width, 1000), count),
        down=kernels.pack_experts(projection(width, middle, 2000), count),
        count=count,
        middle=middle,
        top_k=top_k,
        gate=gate,
        normalized=normalized,
        scales=(0.5 + noise(count).abs()).to(kernels.device) if scaled else None,
    )
    x, logits = torch.stack([noise(width + count, seed=row) for row in range(rows)]).split([width, count], dim=1)
    logits = (logits * 2).round() / 2 + (torch.arange(count) == count - 1)
    if spoiled:
        odd = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None].expand(SPOILED_ROWS, count)
        x, logits = torch.cat([torch.full((SPOILED_ROWS, width), torch.nan), x]), torch.cat([odd, logits])
    out = empty(kernels, len(x), width)
    kernels.mix_experts(placed(kernels, x.contiguous()), placed(kernels, logits), experts, out)
    return out[-rows:].float().cpu()


def delta_rule(kernels: Kernels, heads: DeltaHeads) -> DeltaRule:
    """Returns a rule whose heads forget at very different rates."""
    return DeltaRule(
        convolution=(noise(heads.taps, heads.channels) / 2).to(kernels.device),
        decay=-torch.logspace(-2, 1.2, heads.values).to(kernels.device),
        time_bias=noise(heads.values, seed=1).to(kernels.device),
        norm_weight=(1 + noise(heads.value_size, seed=2) / 4).to(kernels.device),
        norm_eps=1e-3,  # with less, the norm magnifies the rounding of a query that is almost square to its key
    )


def state_step(kernels: Kernels, spans: Sequence[StateSpan]) -> Step:
    """Returns a step that has only these spans of recurrent states."""
    unused = ints(kernels, [])
    return Step(unused, unused, unused, unused, unused, unused, states=ints(kernels, spans))


def gated_delta(
    kernels: Kernels,
    heads: DeltaHeads,
    lengths: Sequence[int],
    cuts: Iterable[int],
    *,
    checkpoint: int | None = None,
    padding: int = 0,
) -> Tensor:
    """Runs sequences in steps, as `cases.paged_attention` does, and returns their outputs in order.

    States start as NaN in scattered slots, and every other sequence moves to another slot at each step. Those that are
    longer than `checkpoint` keep their state after so many tokens, and a last step runs their remaining tokens again
    from there. Its outputs come last. Each step ends with `padding` rows of NaN, and as many empty spans.
    """
    states, rule = kernels.new_states(2, heads, 3 * len(lengths) + 1)[1], delta_rule(kernels, heads)
    states.matrices.fill_(torch.nan)
    states.recent.fill_(torch.nan)
    free = random.Random(0).sample(range(3 * len(lengths) + 1), 3 * len(lengths))
    own, spare, kept = (free[i::3] for i in range(3))
    inputs = [noise(length, heads.projected_width, seed=length) for length in lengths]

    def run(chunks: list[tuple[int, int, int, int, int]], keeping: int | None) -> list[Tensor]:
        """Runs one step. A chunk is a sequence, its first token and its end, and its source and target slots."""
        spans, first_row = [], 0
        for i, start, end, source, target in chunks:
            keep = (kept[i], keeping - start) if keeping and start < keeping <= end else (NO_SLOT, 0)
            spans.append(StateSpan(first_row, end - start, source, target, *keep))
            first_row += end - start
        rows = [inputs[i][start:end] for i, start, end, *_ in chunks]
        projected = placed(kernels, torch.cat([*rows, torch.full((padding, heads.projected_width), torch.nan)]))
        out = empty(kernels, len(projected), heads.values * heads.value_size)
        step = state_step(kernels, spans + [StateSpan(0, 0, 0, 0, 0, 0)] * padding)
        kernels.gated_delta(projected, rule, step, states, out)
        return [*out[:first_row].float().cpu().split([len(one) for one in rows])]

    outputs: list[list[Tensor]] = [[] for _ in lengths]
    done = [0] * len(lengths)
    for cut in [*cuts, max(lengths)]:
        chunks = []
        for i, length in enumerate(lengths):
            if (end := min(length, cut if cut >= 0 else length + cut)) > done[i]:
                source = own[i] if done[i] else NO_SLOT
                if i % 2:
                    own[i], spare[i] = spare[i], own[i]
                chunks.append((i, done[i], end, source, own[i]))
                done[i] = end
        for chunk, rows in zip(chunks, run(chunks, checkpoint) if chunks else (), strict=True):
            outputs[chunk[0]].append(rows)
    again = [(i, checkpoint, end, kept[i], own[i]) for i, end in enumerate(lengths) if checkpoint and checkpoint < end]
    return torch.cat([*(rows for one in outputs for rows in one), *(run(again, None) if again else ())])


def lora_slots(kernels: Kernels, inputs: int, sections: Sequence[int], ranks: Sequence[int]) -> Any:
    """Returns a slot for each rank. Each but the first leaves out one of several sections.

    A slot of rank 0 is empty. Every odd slot held an adapter of the highest rank before.
    """

    def update(rank: int, outputs: int, seed: int) -> LoraUpdate:
        a, b = noise(rank, inputs, seed=seed) / inputs**0.5, noise(outputs, rank, seed=seed + 1)
        return LoraUpdate(a.bfloat16(), b.bfloat16().float(), 2 / rank**0.5)

    lora = kernels.new_lora(len(ranks), inputs, sections, max(ranks))
    for slot, rank in enumerate(ranks):
        if slot % 2:
            kernels.set_lora(lora, slot, [update(max(ranks), outputs, 0) for outputs in sections])
        if rank or slot % 2:
            missing = slot % len(sections) if slot and len(sections) > 1 else None
            updates = [
                update(max(rank - i, 1), outputs, 100 * slot + 2 * i) if rank and i != missing else None
                for i, outputs in enumerate(sections)
            ]
            kernels.set_lora(lora, slot, updates)
    return lora


def add_lora(
    kernels: Kernels,
    adapters: Sequence[int],
    *,
    inputs: int = 75,
    sections: Sequence[int] = (40, 9, 23),
    ranks: Sequence[int] = (4, 1, 0, 0, 19),
    margin: int = 3,
    padding: int = 0,
) -> Tensor:
    """Adds each row's adapter to noise, between margins that stay as they are, and before `padding` rows of NaN.

    A row's inputs depend only on its place.
    """
    widths, ids = [inputs, sum(sections) + 2 * margin], ints(kernels, [*adapters, *[NO_ADAPTER] * padding])
    rows = [noise(sum(widths), seed=row) for row in range(len(adapters))]
    both = torch.stack(rows + [torch.full((sum(widths),), torch.nan)] * padding).split(widths, dim=1)
    x, wider = (placed(kernels, one.contiguous()) for one in both)
    kernels.add_lora(x, lora_slots(kernels, inputs, sections, ranks), ids, wider[:, margin : margin + sum(sections)])
    return wider[: len(adapters)].float().cpu()


def penalize(kernels: Kernels, width: int, drafts: int) -> Tensor:
    """Returns penalised logits, and below them the counts afterwards.

    Two rows share a slot, one has none, and two count a sampled token, of which one failed.
    """
    logits, counts = noise(5, width), (3 * noise(3, width, seed=1)).clamp(min=0).int()
    logits[:, 1] = -torch.inf
    settings, tokens = torch.tensor([[1.3, 0, 0], [1, 0.5, -2], [0.7, -0.1, 1]]), [width - 1, 0, 0, *[NO_TOKEN] * 9]
    heads = [(2, -1), (1, 1), (NO_SLOT, -1), (2, -1), (0, 0)]
    rows = torch.tensor([[*head, *tokens[row : row + drafts]] for row, head in enumerate(heads)], dtype=torch.int32)
    sampled = torch.tensor([NO_TOKEN, width - 2], dtype=torch.int32)
    given = [tensor.to(kernels.device) for tensor in (logits, counts, settings, rows, sampled)]
    kernels.penalize(*given)
    return torch.cat([given[0], given[1].float()]).cpu()
