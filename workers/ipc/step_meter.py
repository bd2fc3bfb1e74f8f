"""Measures an engine's steps in its own process, since a report may hold several and arrive late."""

from collections import Counter
from typing import TYPE_CHECKING

from engine.types import Delta
from workers.ipc.messages import StepStats

if TYPE_CHECKING:
    import engine


class StepMeter:
    """Gathers the statistics of the steps since the last report."""

    def __init__(self) -> None:
        self._stats = StepStats()
        self._preemptions = 0
        self._token_at: dict[tuple[str, int], float | None] = {}  # of each scheduled choice's last token

    def note(self, core: "engine.Engine", deltas: list[Delta], started: float, ended: float) -> None:
        """Adds the step that the engine has just run. The times are `time.monotonic()`'s."""
        if chunks := core.scheduler.last_chunks:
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
        self._stats.preemptions += core.scheduler.preemptions - self._preemptions
        self._preemptions = core.scheduler.preemptions

    def take(self) -> StepStats:
        """Returns what it has gathered, and starts afresh."""
        stats, self._stats = self._stats, StepStats()
        return stats
