"""Measures an engine's steps in its own process, since a report may hold several and arrive late."""

from collections import Counter
from typing import TYPE_CHECKING

from engine.types import Delta
from workers.ipc.messages import Stepped, StepStats

if TYPE_CHECKING:
    import engine


class StepMeter:
    """Gathers the statistics of the steps since the last report."""

    def __init__(self, core: "engine.Engine") -> None:
        self._core = core
        self._stats = StepStats()
        self._preemptions = self._drafted = self._accepted = 0  # the engine's totals, as last noted
        self._token_at: dict[tuple[str, int], float | None] = {}  # of each scheduled choice's last token

    def note(self, deltas: list[Delta], started: float, ended: float) -> None:
        """Adds the step that the engine has just run. The times are `time.monotonic()`'s."""
        if chunks := self._core.scheduler.last_chunks:
            self._stats.step_tokens.append(sum(chunk.rows for chunk in chunks))
        for chunk in chunks:
            if (choice := (chunk.sequence.request_id, chunk.sequence.index)) not in self._token_at:
                self._token_at[choice] = None
                self._stats.scheduled.setdefault(choice[0], started)
        earlier: Counter[float] = Counter()  # most choices had their last token in the same step
        for delta in deltas:
            last = self._token_at.pop(choice := (delta.request_id, delta.index), None)
            if (
                delta.token_ids and last is not None and last != ended
            ):  # accepted draft tokens come together, as one gap
                earlier[last] += 1
            if delta.finish_reason is None:
                self._token_at[choice] = ended if delta.token_ids else last
        self._stats.token_gaps += [(ended - last, count) for last, count in earlier.items()]
        self._stats.preemptions += self._core.scheduler.preemptions - self._preemptions
        self._preemptions = self._core.scheduler.preemptions
        if speculator := self._core.speculator:
            self._stats.draft_tokens += speculator.drafted - self._drafted
            self._stats.accepted_draft_tokens += speculator.accepted - self._accepted
            self._drafted, self._accepted = speculator.drafted, speculator.accepted

    def report(self, deltas: list[Delta]) -> Stepped:
        """Returns a report with what it has gathered and the scheduler's present load, and starts afresh."""
        scheduler = self._core.scheduler
        stats, self._stats = self._stats, StepStats()
        waiting = len(scheduler.waiting) + len(self._core.lora.waiting)
        return Stepped(deltas, len(scheduler.running), waiting, scheduler.cache.usage, stats)


class PoolingMeter:
    """A `StepMeter` for a pooled model, which has no KV cache and no gaps between tokens."""

    def __init__(self, core: "engine.PoolingEngine") -> None:
        self._core = core
        self._stats = StepStats()

    def note(self, deltas: list[Delta], started: float, ended: float) -> None:
        if (step := self._core.last_step) and not (step.stages and step.stages.start):  # a long input counts once
            self._stats.step_tokens.append(sum(piece.rows for piece in step.pieces))
            self._stats.scheduled |= {piece.job.id: started for piece in step.pieces if piece.first == 0}

    def report(self, deltas: list[Delta]) -> Stepped:
        stats, self._stats = self._stats, StepStats()
        return Stepped(deltas, *self._core.load, stats=stats)
