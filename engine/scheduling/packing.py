"""Packs whole inputs of many pooling requests into steps: normal priority first, and the least served owner first.

An input that is longer than the token budget can't be split by tokens, since each sees all the others. It runs alone,
a few of the model's stages in a step, so that other steps can come between. One such input is in progress at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from engine.scheduling.queue import MAX_LEAD

LOW_PRIORITY_TURN = 8  # while both kinds wait, one step in so many goes to low priority
OLDEST_TURN = 4  # an owner's smallest requests go first, except in one of so many of its steps


@dataclass(eq=False)
class PoolingJob:
    """A request's inputs, and how far it has got."""

    id: str
    lengths: Sequence[int]
    owner: str = ""
    priority: int = 0
    low_priority: bool = False
    done: int = 0  # inputs
    starts: list[int] = field(init=False)  # each input's first token, and then the number of tokens

    def __post_init__(self) -> None:
        self.starts = [0, *accumulate(self.lengths)]

    @property
    def tokens_left(self) -> int:
        return self.starts[-1] - self.starts[self.done]


class Piece(NamedTuple):
    """Consecutive inputs of one job."""

    job: PoolingJob
    first: int
    end: int

    @property
    def rows(self) -> int:
        return self.job.starts[self.end] - self.job.starts[self.first]


class PackedStep(NamedTuple):
    """What one step runs."""

    pieces: list[Piece]
    stages: range | None = None  # of an input that is over the budget; None is all of them


@dataclass
class OwnerJobs:
    """One owner's jobs, oldest first."""

    served: int  # tokens
    steps: int = 0
    jobs: dict[PoolingJob, None] = field(default_factory=dict)

    def in_order(self) -> list[PoolingJob]:
        oldest_first = self.steps % OLDEST_TURN == OLDEST_TURN - 1
        return sorted(self.jobs, key=lambda job: (job.priority, 0 if oldest_first else job.tokens_left))


class PoolingScheduler:
    """Decides which inputs run in each step."""

    def __init__(self, *, token_budget: int, max_inputs: int, stages: int) -> None:
        self._token_budget, self._max_inputs, self._stages = token_budget, max_inputs, stages
        self._tiers: dict[bool, dict[str, OwnerJobs]] = {False: {}, True: {}}  # by whether they have low priority
        self._passed_by = 0
        self._long: tuple[PoolingJob, int] | None = None  # the job whose long input is in progress, and its next stage

    def add(self, job: PoolingJob) -> None:
        """Queues a job. A new owner starts level with the least served, since being idle earns nothing."""
        owners = self._tiers[job.low_priority]
        if job.owner not in owners:
            owners[job.owner] = OwnerJobs(min((owner.served for owner in owners.values()), default=0))
        owners[job.owner].jobs[job] = None

    def remove(self, job: PoolingJob) -> None:
        """Forgets a job that has ended."""
        owners = self._tiers[job.low_priority]
        del owners[job.owner].jobs[job]
        if not owners[job.owner].jobs:
            del owners[job.owner]
        if self._long and self._long[0] is job:
            self._long = None

    def schedule(self) -> PackedStep | None:
        """Plans a step, and counts its inputs as done. The step must then run, and finished jobs be removed."""
        pieces: list[Piece] = []
        rows, inputs = self._token_budget, self._max_inputs
        for owner, job in self._candidates():
            if job.lengths[job.done] > self._token_budget and not pieces:
                return self._advance_long(owner, job)
            end = job.done
            while end < len(job.lengths) and inputs and job.lengths[end] <= rows:
                rows, inputs, end = rows - job.lengths[end], inputs - 1, end + 1
            if end > job.done:
                pieces.append(piece := Piece(job, job.done, end))
                owner.served, job.done = owner.served + piece.rows, end
            if not rows or not inputs:
                break
        for name in {piece.job.owner for piece in pieces}:
            self._tiers[pieces[0].job.low_priority][name].steps += 1
        return PackedStep(pieces) if pieces else None

    def _candidates(self) -> Iterator[tuple[OwnerJobs, PoolingJob]]:
        """Yields the jobs of the tier whose turn it is, in the order of their claim to this step."""
        normal, low = self._tiers[False], self._tiers[True]
        self._passed_by = (self._passed_by + 1) % LOW_PRIORITY_TURN if normal and low else 0
        owners = (normal if normal and (self._passed_by or not low) else low).values()
        floor = max((owner.served for owner in owners), default=0) - max(MAX_LEAD, 2 * self._token_budget)
        for owner in owners:
            owner.served = max(owner.served, floor)
        for owner in sorted(owners, key=lambda owner: (owner.served, owner.steps)):
            yield from ((owner, job) for job in owner.in_order())

    def _advance_long(self, owner: OwnerJobs, waiting: PoolingJob) -> PackedStep:
        """Plans about a budget's worth of the long input that is in progress, or else of the waiting job's."""
        job, first = self._long or (waiting, 0)
        piece = Piece(job, job.done, job.done + 1)
        end = min(first + max(self._stages * self._token_budget // piece.rows, 1), self._stages)
        charged = self._tiers[job.low_priority][job.owner]
        charged.served += piece.rows * (end - first) // self._stages
        owner.steps += 1
        self._long = (job, end) if end < self._stages else None
        job.done += end == self._stages
        return PackedStep([piece], range(first, end))
