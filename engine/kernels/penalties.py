"""What `Kernels.penalize` reads, and that operation for tensors in the host's memory."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.kernels.interface import NO_SLOT, NO_TOKEN

# A token's entry in the counts is the sum of these: the first at most once, and the second for each time.
IN_PROMPT, IN_ANSWER = 1, 2


class Penalty(NamedTuple):
    """One sequence's penalties. Only the first counts its prompt."""

    repetition: float
    frequency: float
    presence: float


def penalize_on_host(logits: Tensor, counts: Tensor, settings: Tensor, rows: Tensor, sampled: Tensor) -> None:
    """Does `Kernels.penalize` a row at a time, and computes only for the tokens that have occurred."""
    all_counts, penalties = counts.numpy(), settings.numpy()
    with np.errstate(over="ignore"):
        for row, (slot, source, *drafts) in zip(logits.numpy(), rows.tolist(), strict=True):
            if slot == NO_SLOT:
                continue
            entries, (repetition, frequency, presence) = all_counts[slot], penalties[slot]
            if source >= 0 and (token := sampled.numpy()[source]) != NO_TOKEN:
                entries[token] += IN_ANSWER
            if drafts := [one for one in drafts if one != NO_TOKEN]:
                np.add.at(entries := entries.copy(), drafts, IN_ANSWER)
            (seen,) = (entries != 0).nonzero()
            values, times = row[seen], (entries[seen] // IN_ANSWER).astype(np.float32)
            values = np.where(values > 0, values / repetition, values * repetition)
            row[seen] = values - frequency * times - presence * np.minimum(times, 1)
