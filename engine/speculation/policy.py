"""Decides how many tokens a draft model proposes: one more, for as long as it is likely to save more than it costs.

The costs are measured as the engine runs, since they depend on both models, their precisions and the machine.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

TIMINGS = 5  # that are kept of each size of step. The least counts, since noise only adds
ENOUGH_TIMINGS = 3  # the first of a size may include a capture
STALE_STEPS = 256  # a size that hasn't run for so long is tried again
EXACT_ROWS = 16  # larger steps are timed together with others of about their size
QUICKER = 0.8  # a step that takes less than this share of its usual time shows that the other timings are outdated

USUAL_ACCEPTANCE = 0.7
LEAST_CHANCE = 0.2  # of a token that the draft model gave no probability; one that it was sure of has 1
PRIOR_TOKENS = 4  # the weight of those assumptions against what a sequence has shown
MEMORY = 0.97  # what is left of that after each step


@dataclass
class Acceptance:
    """How often one sequence's recent draft tokens were accepted, among those that followed only accepted ones."""

    tried: float = 0
    right: float = 0
    predicted: float = 0  # how many would have been right, going by the draft model's probabilities alone

    @property
    def rate(self) -> float:
        """The chance of a token that hasn't been drafted yet."""
        return (self.right + PRIOR_TOKENS * USUAL_ACCEPTANCE) / (self.tried + PRIOR_TOKENS)

    def chance(self, probability: float) -> float:
        """Returns the chance of a token that the draft model gave this probability."""
        return min(_usual_chance(probability) * (self.right + PRIOR_TOKENS) / (self.predicted + PRIOR_TOKENS), 1)

    def learn(self, probabilities: Sequence[float], right: int) -> None:
        """Counts a step's draft tokens, up to the first that was wrong."""
        tried = probabilities[: right + 1]
        self.tried += len(tried)
        self.right += right
        self.predicted += sum(map(_usual_chance, tried))

    def fade(self) -> None:
        """Lets a step pass. A sequence that has stopped drafting thus tries again after a while."""
        self.tried, self.right, self.predicted = MEMORY * self.tried, MEMORY * self.right, MEMORY * self.predicted


def _usual_chance(probability: float) -> float:
    return LEAST_CHANCE + (1 - LEAST_CHANCE) * probability


@dataclass
class Timings:
    """The last few times of one size of step."""

    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=TIMINGS))
    last_step: int = 0


class StepTimes:
    """How long one model's steps take, by their rows. An unknown size is assumed to be cheap, and so is tried."""

    def __init__(self) -> None:
        self._timings: dict[int, Timings] = {}
        self._step = 0

    def note(self, rows: int, seconds: float) -> None:
        timings = self._timings.setdefault(_bucket(rows), Timings())
        timings.seconds.append(seconds)
        timings.last_step = self._step

    def age(self) -> None:
        """Lets a step of the engine pass, and forgets the sizes that haven't run for long."""
        self._step += 1
        self._timings = {rows: one for rows, one in self._timings.items() if self._step - one.last_step < STALE_STEPS}

    def least(self, rows: int) -> float:
        """Returns the seconds that a step of this size takes, or 0 if that isn't known."""
        timings = self._timings.get(_bucket(rows))
        return min(timings.seconds) if timings and len(timings.seconds) >= ENOUGH_TIMINGS else 0

    def is_outdated_by(self, rows: int, seconds: float) -> bool:
        """Tells whether steps have become much quicker, as when a long context or a busy neighbour has gone."""
        return seconds < QUICKER * self.least(rows)

    def table(self, most_rows: int) -> list[float]:
        """Returns the seconds of a step by its rows. They never fall as rows grow, and are 0 while none is known."""
        known = {rows: seconds for rows in self._timings if (seconds := self.least(rows))}
        sizes = sorted(known, reverse=True)
        known = dict(zip(sizes, accumulate((known[rows] for rows in sizes), min), strict=True))
        least = min(known.values(), default=0.0)
        return list(accumulate((known.get(_bucket(rows), least) for rows in range(most_rows + 1)), max))


def _bucket(rows: int) -> int:
    return rows if rows <= EXACT_ROWS else -(-rows // EXACT_ROWS) * EXACT_ROWS


class StepPlan:
    """One step as draft tokens are added to it: its rows, the tokens that it should give, and its time."""

    def __init__(self, rows: int, target: list[float], draft: list[float]) -> None:
        """Takes the step's own rows, and each model's `StepTimes.table`. The target's ends at the most rows allowed."""
        self._target, self._draft = target, draft
        self._rows = rows
        self._tokens = float(rows)
        self._drafting_seconds = 0.0

    def worth_drafting(self, chances: Sequence[float]) -> int:
        """Returns how many sequences should get another draft token, for the most tokens a second.

        `chances` are those that each one's would be accepted, the highest first.
        """
        gains = accumulate(chances[: len(self._target) - 1 - self._rows], initial=self._tokens)
        rates = [
            tokens / (self._target[self._rows + count] + self._drafting_seconds + (self._draft[count] if count else 0))
            for count, tokens in enumerate(gains)
        ]
        return rates.index(max(rates))

    def add(self, chances: Sequence[float]) -> None:
        """Counts a step of the draft model, which gave tokens with these chances."""
        self._rows += len(chances)
        self._tokens += sum(chances)
        self._drafting_seconds += self._draft[len(chances)]
