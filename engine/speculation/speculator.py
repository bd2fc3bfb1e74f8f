"""Adds draft tokens to steps, and verifies them.

They run in the same step as a sequence's next token. A token is drawn after each draft token just as it would be
without them, and is kept only if all before it were right. So speculation changes no output, whatever is proposed.
"""

import time
from array import array
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol

from engine.sampling.sampler import Sample
from engine.scheduling.cache import CacheManager
from engine.scheduling.sequence import Chunk, Sequence
from engine.types.speculation import Speculation

Drafts = Mapping[Sequence, "array[int]"]


class Proposer(Protocol):
    """A source of draft tokens."""

    def propose(self, wanted: Mapping[Sequence, int], rows: int, spare: int) -> Drafts:
        """Returns at most the `wanted` number of tokens for each sequence, and `spare` in all.

        It is called for every step. `rows` is the step's size without them.
        """

    def learn(self, sequence: Sequence, drafted: int, right: int) -> None:
        """Takes note that the first `right` of a sequence's `drafted` tokens were accepted."""

    def note_step(self, rows: int, seconds: float) -> None:
        """Takes note of how long a step took, counting the rows of its draft tokens."""


class Speculator:
    """Extends each scheduled step with a proposer's tokens, and passes on the samples of those that were right."""

    def __init__(self, settings: Speculation, proposer: Proposer, cache: CacheManager, most_rows: int) -> None:
        """Takes as `most_rows` the size up to which a step may be filled with draft tokens."""
        self.drafted = self.accepted = 0
        self._settings = settings
        self._proposer = proposer
        self._cache = cache
        self._most_rows = most_rows
        self._pending: dict[Sequence, tuple[Sequence, ...]] = {}
        self._launched = 0, 0.0  # the last step's rows, and when it began

    def extend(self, chunks: list[Chunk], constrained: Container[Sequence]) -> list[Chunk]:
        """Adds draft tokens to a scheduled step, except where a sequence is `constrained` by a grammar.

        The step before it must have been read.
        """
        rows, wanted = sum(chunk.rows for chunk in chunks), {}
        if rows < self._most_rows and len(chunks) <= self._settings.most_sequences:
            free = (chunk.sequence for chunk in chunks if chunk.samples and chunk.sequence not in constrained)
            wanted = {sequence: room for sequence in free if (room := self._room(sequence)) > 0}
        if drafts := self._proposer.propose(wanted, rows, self._most_rows - rows):
            chunks = [self._with_drafts(chunk, drafts.get(chunk.sequence)) for chunk in chunks]
        self._pending = {chunk.sequence: chunk.drafts for chunk in chunks if chunk.drafts}
        self._launched = rows + sum(map(len, self._pending.values())), time.perf_counter()
        return chunks

    def confirm(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yields the samples that are accepted, as samples of the real sequences.

        Each must be recorded before the next is asked for.
        """
        rows, began = self._launched
        if rows <= self._most_rows:
            self._proposer.note_step(rows, time.perf_counter() - began)
        rest = iter(samples)
        for sample in rest:
            yield sample
            sequence, right = sample[0], 0
            for draft, (_, token, scores) in zip(drafts := self._pending.get(sequence, ()), rest, strict=False):
                if len(draft.tokens) == len(sequence.tokens) and draft.tokens[-1] == sequence.tokens[-1]:
                    sequence.computed += 1
                    sequence.in_flight += 1
                    right += 1
                    yield sequence, token, scores
            if drafts:
                self._proposer.learn(sequence, len(drafts), right)
                self.drafted, self.accepted = self.drafted + len(drafts), self.accepted + right

    def _room(self, sequence: Sequence) -> int:
        """Returns how many draft tokens a sequence may have, by the settings, its own limits and the free KV blocks."""
        slots = self._cache.capacity(sequence) - sequence.computed
        return min(self._settings.tokens, min(sequence.max_length, sequence.forced_from) - sequence.length, slots)

    def _with_drafts(self, chunk: Chunk, tokens: "array[int] | None") -> Chunk:
        """Returns a chunk with these draft tokens, each as what the sequence would be with it."""
        sequence = chunk.sequence
        if not tokens or not self._cache.extend(sequence, chunk.end + len(tokens)):
            return chunk
        answers = (sequence.tokens + tokens[: i + 1] for i in range(len(tokens)))
        drafts = tuple(replace(sequence, tokens=answer, origin=sequence) for answer in answers)
        return replace(chunk, end=chunk.end + len(drafts), drafts=drafts)
