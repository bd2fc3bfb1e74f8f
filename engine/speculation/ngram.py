"""Takes draft tokens from an earlier place where a sequence ended the same way."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass

from engine.scheduling.sequence import Sequence
from engine.speculation.speculator import Drafts
from engine.types.speculation import Speculation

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


class NgramProposer:
    """A `Proposer` that looks a sequence's last tokens up in its own prompt and answer."""

    def __init__(self, settings: Speculation) -> None:
        self._matches = settings.shortest_match, settings.longest_match
        self._budgets: dict[Sequence, DraftBudget] = {}

    def propose(self, wanted: Mapping[Sequence, int], rows: int, spare: int) -> Drafts:
        self._budgets = {sequence: budget for sequence, budget in self._budgets.items() if sequence.is_running}
        drafts = {}
        for sequence, most in wanted.items():
            budget = self._budgets.setdefault(sequence, DraftBudget())
            budget.rest -= 1
            if spare and budget.rest < 0:
                drafts[sequence] = look_up(sequence.tokens, *self._matches, min(spare, budget.allowed, most))
                spare -= len(drafts[sequence])
        return drafts

    def learn(self, sequence: Sequence, drafted: int, right: int) -> None:
        self._budgets[sequence].learn(drafted, right)

    def note_step(self, rows: int, seconds: float) -> None:
        """Does nothing, since a lookup is too cheap to weigh."""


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
