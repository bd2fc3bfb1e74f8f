"""N-gram speculative decoding: takes draft tokens from an earlier place where a sequence ended the same way.

They run in the same step as its next token. A token is drawn after each draft token just as it would be without them,
and is kept only if all before it were right. So speculation changes no output.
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
    """How many draft tokens a sequence gets: more while they are accepted, and none for a while after misses."""

    allowed: int = FIRST_DRAFTS
    misses: int = 0  # in a row, of a step's first draft token
    rest: int = 0  # steps to go without draft tokens

    def learn(self, drafted: int, right: int) -> None:
        """Adjusts the budget after a step in which `right` of the `drafted` tokens were accepted."""
        self.allowed = max(self.allowed, 2 * right + 1) if right == drafted else max(right, 1)
        self.misses = 0 if right else self.misses + 1
        self.rest = min(2**self.misses - 1, LONGEST_REST)


class Speculator:
    """Adds draft tokens to steps, and verifies them."""

    def __init__(self, settings: Speculation, pool: BlockPool, most_rows: int) -> None:
        """Takes as `most_rows` the size up to which a step takes hardly longer than one for a single row."""
        self.drafted = self.accepted = 0
        self._settings = settings
        self._pool = pool
        self._most_rows = most_rows
        self._budgets: dict[Sequence, DraftBudget] = {}
        self._pending: dict[Sequence, tuple[Sequence, ...]] = {}

    def extend(self, chunks: list[Chunk], constrained: Container[Sequence]) -> list[Chunk]:
        """Adds draft tokens to a scheduled step, except where a sequence is `constrained` by a grammar.

        The step before it must have been read.
        """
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
        """Yields the samples that are accepted, as samples of the real sequences.

        Each must be recorded before the next is asked for.
        """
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
        """Returns at most `spare` draft tokens, each as what the sequence would be with it."""
        sequence, budget = chunk.sequence, self._budgets[chunk.sequence]
        room = min(sequence.max_length, sequence.forced_from) - sequence.length
        count = min(spare, budget.allowed, self._settings.tokens, room)
        budget.rest -= 1
        if count <= 0 or budget.rest >= 0 or not chunk.samples:
            return ()
        tokens = look_up(sequence.tokens, self._settings.shortest_match, self._settings.longest_match, count)
        if not self._pool.extend(sequence, chunk.end + len(tokens)):
            return ()
        return tuple(replace(sequence, tokens=sequence.tokens + tokens[: i + 1]) for i in range(len(tokens)))


def look_up(tokens: "array[int]", shortest: int, longest: int, count: int) -> "array[int]":
    """Returns `count` tokens that followed the latest earlier occurrence of the longest ending that has one."""
    text, size = tokens.tobytes(), tokens.itemsize
    for length in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        ending, end = text[-length * size :], len(text) - size
        while (start := text.rfind(ending, 0, end)) % size and start >= 0:  # it matched across tokens
            end = start + len(ending) - 1
        if start >= 0:
            return (tokens[start // size + length :][:count] * count)[:count]  # repeated, if the match is near the end
    return tokens[:0]
