"""The repetition, frequency and presence penalties, from counts of each sequence's tokens that stay on the device.

Only tokens that a sequence really has are counted, never draft tokens. The counts follow from its tokens alone, so they
are made anew when it is resumed, or has lost its slot while it was preempted.
"""

import struct
from array import array
from collections.abc import Mapping
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import NO_SLOT, NO_TOKEN, Kernels
from engine.kernels.penalties import IN_ANSWER, IN_PROMPT, Penalty
from engine.kernels.transfer import upload
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import SequenceSlots

NO_PENALTY = Penalty(1, 0, 0)
ROW = struct.Struct("=2i")  # a slot, and the place among the sampled tokens of one that the host has yet to read


class Penalties:
    """Keeps the counts of as many sequences as a step has rows. A step sends only the tokens that are new."""

    def __init__(self, kernels: Kernels, most_rows: int, vocab_size: int) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._slots = SequenceSlots(most_rows)
        self._counts = torch.empty(most_rows, vocab_size, dtype=torch.int32, device=kernels.device)
        self._settings = torch.empty(most_rows, len(Penalty._fields), dtype=torch.float32, device=kernels.device)
        self._once = torch.full((1,), IN_ANSWER, dtype=torch.int32, device=kernels.device)
        self._counted = [0] * most_rows  # by slot: how many of its sequence's tokens

    def apply(
        self, logits: Tensor, sequences: list[Sequence], sampled: Tensor, sampled_rows: Mapping[Sequence, int]
    ) -> None:
        """Penalises each row's logits in place.

        `sampled` holds the last step's tokens, which the host may not have read yet.
        """
        real = [one.origin or one for one in sequences]
        slots = list(map(self._slots.held.get, real, repeat(NO_SLOT)))
        if NO_SLOT in slots:
            self._admit(real, slots)
        if slots.count(NO_SLOT) == len(slots):
            return
        rows = np.frombuffer(self._count_new(real, slots, sampled_rows), np.int32).reshape(-1, 2)
        if real != sequences:
            drafts = [one.tokens[len(origin.tokens) :] for one, origin in zip(sequences, real, strict=True)]
            most = max(map(len, drafts))
            rows = np.hstack([rows, [[*tokens, *[NO_TOKEN] * (most - len(tokens))] for tokens in drafts]])
        self._kernels.penalize(logits, self._counts, self._settings, upload(rows, torch.int32, logits.device), sampled)

    def free(self, sequence: Sequence) -> None:
        self._slots.free(sequence)

    def _admit(self, sequences: list[Sequence], slots: list[int]) -> None:
        """Fills in `slots` for the sequences that have a penalty and no counts yet."""
        in_step: set[Sequence] = set()
        for row, sequence in enumerate(sequences):
            if slots[row] == NO_SLOT and (penalty := _penalty(sequence)) != NO_PENALTY:
                if sequence not in self._slots.held:  # its rows with draft tokens share its slot
                    in_step = in_step or set(sequences)
                    slot = self._slots.take(sequence, in_step)
                    self._settings[slot] = upload(penalty, torch.float32, self._settings.device)
                    self._count_all(sequence, slot)
                slots[row] = self._slots.held[sequence]

    def _count_all(self, sequence: Sequence, slot: int) -> None:
        """Counts all the tokens that the host has of a sequence."""
        counts, tokens = self._counts[slot].zero_(), np.array(sequence.tokens)
        # A placeholder may have an embedding and no logit.
        prompt, answer = (part[part < self._vocab_size] for part in np.split(tokens, [sequence.prompt_length]))
        counts.index_fill_(0, upload(prompt, torch.int64, counts.device), IN_PROMPT)
        if len(answer):
            self._add(counts, upload(answer, torch.int64, counts.device))
        self._counted[slot] = len(tokens)

    def _count_new(
        self, sequences: list[Sequence], slots: list[int], sampled_rows: Mapping[Sequence, int]
    ) -> bytearray:
        """Counts the tokens that were read since. Returns a `ROW` for each sequence, so the kernel counts the rest."""
        counted, known, rows = self._counted, array("q"), bytearray()
        for sequence, slot in zip(sequences, slots, strict=True):
            source = -1
            if slot != NO_SLOT:
                while counted[slot] < len(sequence.tokens):
                    known.append(slot * self._vocab_size + sequence.tokens[counted[slot]])
                    counted[slot] += 1
                if sequence.in_flight > 1:  # beside the one that is being drawn
                    source = sampled_rows[sequence]
                    counted[slot] += 1
            rows += ROW.pack(slot, source)
        if known:
            self._add(self._counts.view(-1), upload(known, torch.int64, self._counts.device))
        return rows

    def _add(self, counts: Tensor, places: Tensor) -> None:
        counts.index_add_(0, places, self._once.expand(len(places)))


def _penalty(sequence: Sequence) -> tuple[float, float, float]:
    params = sequence.params
    return params.repetition_penalty or 1, params.frequency_penalty, params.presence_penalty
