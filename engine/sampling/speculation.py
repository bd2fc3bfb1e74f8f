"""Guesses a sequence's next tokens from an earlier place where it ended the same way, and runs them in the same step.

A token is drawn after each guess just as it would be without guessing, and is kept only if all before it were right.
So guessing changes no output.
"""

from array import array
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from engine.sampling.sampler import Sample
from engine.scheduling.blocks import BlockPool
from engine.scheduling.sequence import Chunk, Sequence
from engine.types.config import Speculation

FIRST_DRAFTS = 2
LONGEST_REST = 16  # steps


@dataclass
class DraftBudget:
    allowed: int = FIRST_DRAFTS
    misses: int = 0  # in a row, of a step's first guess
    rest: int = 0  # steps to go without guessing

    def learn(self, drafted: int, right: int) -> None:
        self.allowed = max(self.allowed, 2 * right + 1) if right == drafted else max(right, 1)
        self.misses = 0 if right else self.misses + 1
        self.rest = min(2**self.misses - 1, LONGEST_REST)


class Speculator:
    def __init__(self, settings: Speculation, pool: BlockPool, most_rows: int) -> None:
        """`most_rows` is the size up to which a step takes hardly longer than one for a single row."""
        self.drafted = self.accepted = 0
        self._settings = settings
        self._pool = pool
        self._most_rows = most_rows
        self._budgets: dict[Sequence, DraftBudget] = {}
        self._pending: dict[Sequence, tuple[Sequence, ...]] = {}

    def extend(self, chunks: list[Chunk], constrained: Container[Sequence]) -> list[Chunk]:
        """Add drafts to a scheduled step. The step before it must have been read."""
        self._budgets = {chunk.sequence: self._budgets.get(chunk.sequence) or DraftBudget() for chunk in chunks}
        spare = self._most_rows - sum(chunk.rows for chunk in chunks)
        extended = []
        for chunk in chunks:
            may_draft = len(chunks) <= self._settings.most_sequences and chunk.sequence not in constrained
            drafts = self._draft(chunk, spare) if may_draft else ()
            extended.append(replace(chunk, end=chunk.end + len(drafts), drafts=drafts))
            spare -= len(drafts)
        self._pending = {chunk.sequence: chunk.drafts for chunk in extended if chunk.drafts}
        return extended

    def confirm(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Those that stand, as samples of the real sequences. Each must be recorded before the next is asked for."""
        rest = iter(samples)
        for sample in rest:
            yield sample
            sequence, right = sample.sequence, 0
            for draft, following in zip(drafts := self._pending.get(sequence, ()), rest, strict=False):
                if len(draft.tokens) == len(sequence.tokens) and draft.tokens[-1] == sequence.tokens[-1]:
                    sequence.computed += 1
                    sequence.in_flight += 1
                    right += 1
                    yield following._replace(sequence=sequence)
            if drafts:
                self._budgets[sequence].learn(len(drafts), right)
                self.drafted, self.accepted = self.drafted + len(drafts), self.accepted + right

    def _draft(self, chunk: Chunk, spare: int) -> tuple[Sequence, ...]:
        sequence, budget = chunk.sequence, self._budgets[chunk.sequence]
        count = min(spare, budget.allowed, self._settings.tokens, sequence.max_length - sequence.length)
        budget.rest -= 1
        if count <= 0 or budget.rest >= 0 or not chunk.samples:
            return ()
        tokens = look_up(sequence.tokens, self._settings.shortest_match, self._settings.longest_match, count)
        if not self._pool.extend(sequence, chunk.end + len(tokens)):
            return ()
        return tuple(replace(sequence, tokens=sequence.tokens + tokens[: i + 1]) for i in range(len(tokens)))


def look_up(tokens: "array[int]", shortest: int, longest: int, count: int) -> "array[int]":
    """What followed the latest earlier occurrence of the longest ending that has one."""
    text, size = tokens.tobytes(), tokens.itemsize
    for length in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        ending, end = text[-length * size :], len(text) - size
        while (start := text.rfind(ending, 0, end)) % size and start >= 0:  # it matched across tokens
            end = start + len(ending) - 1
        if start >= 0:
            return (tokens[start // size + length :][:count] * count)[:count]  # a loop carries on as one
    return tokens[:0]
