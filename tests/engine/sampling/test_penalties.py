"""The counts that stay on the device, against the formulas applied to each sequence's tokens from scratch."""

import random
from array import array
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from engine import SamplingParams
from engine.kernels.penalties import penalize_on_host
from engine.kernels.reference import ReferenceKernels
from engine.sampling.penalties import Penalties
from engine.scheduling.sequence import Sequence

WIDTH, ROWS = 23, 4
CPU = torch.device("cpu")
KERNELS = {
    "cpu": SimpleNamespace(device=CPU, penalize=penalize_on_host),
    "reference": ReferenceKernels(CPU, torch.float32),
}


def new_sequence(chooser):
    """Some are resumed, some have no penalty, and some have tokens with no logit."""
    penalties = {"repetition_penalty": [1, 1.3], "frequency_penalty": [0, 0, -0.7], "presence_penalty": [0, 0, 0.1]}
    params = SamplingParams(**{name: chooser.choice(values) for name, values in penalties.items()})
    tokens = array("i", chooser.choices(range(WIDTH + 2), k=chooser.randint(3, 12)))
    return Sequence("", 0, params, tokens, len(tokens) - chooser.choice([0, 2]), 999)


def penalised(logits, sequence, tokens):
    params, expected, times = sequence.params, logits.clone(), Counter(tokens[sequence.prompt_length :])
    settings = [params.repetition_penalty, params.frequency_penalty, params.presence_penalty]
    repetition, frequency, presence = torch.tensor(settings, dtype=torch.float32)
    for token in {*tokens} & {*range(WIDTH)}:
        value = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
        expected[token] = value - frequency * times[token] - presence * min(times[token], 1)
    return expected


@pytest.mark.parametrize("loop", ["plain", "overlapped", "drafting"])
@pytest.mark.parametrize("kernels", KERNELS.values(), ids=KERNELS)
def test_counts_stay_exact_while_more_sequences_than_slots_take_turns(kernels, loop):
    chooser, noise = random.Random(0), torch.Generator().manual_seed(0)
    penalties, sequences = Penalties(kernels, ROWS, WIDTH), [new_sequence(chooser) for _ in range(ROWS + 3)]
    sampled, unread = torch.zeros(ROWS, dtype=torch.int32), {}

    def read():
        for one, row in unread.items():
            one.tokens.append(int(sampled[row]))
            one.in_flight -= 1
        unread.clear()

    for _ in range(120):
        if chooser.random() < 0.1:
            penalties.free(sequences.pop(chooser.randrange(len(sequences))))
            sequences.append(new_sequence(chooser))
        rows = stepping = chooser.sample(sequences, 2 if loop == "drafting" else chooser.randint(1, ROWS))
        for one in stepping:
            one.in_flight += 1
        if loop == "drafting":
            origin, drafts = stepping[0], array("i", chooser.choices(range(3), k=2))
            copies = [replace(origin, tokens=origin.tokens + drafts[:count], origin=origin) for count in (1, 2)]
            rows = chooser.choice([[origin, *copies, stepping[1]], copies[1:]])
        logits = torch.randn(len(rows), WIDTH, generator=noise)
        whole = [[*one.tokens, *([int(sampled[unread[one]])] if one in unread else [])] for one in rows]
        expected = torch.stack(list(map(penalised, logits, rows, whole)))
        penalties.apply(logits, rows, sampled, unread)
        assert torch.equal(logits, expected)
        read()
        sampled.random_(WIDTH, generator=noise)
        unread |= {one: row for row, one in enumerate(stepping)}
        if loop != "overlapped":
            read()
