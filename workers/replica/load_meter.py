"""Measures an engine's peak load. A peak is held for longer than its readers sleep, so that they miss no burst."""

from collections import deque

from inference_site.registry.replicas import EngineLoad
from inference_site.usage.stats import Details, TrafficStats
from workers.ipc.messages import Stepped

BEATS = 4  # heartbeat intervals: the one under way, and three before it

Reading = tuple[int, int, float]  # sequences running, sequences waiting, and the share of the KV cache in use


class LoadMeter:
    """Keeps the peak of each of the last few heartbeat intervals."""

    def __init__(self) -> None:
        self._latest: Reading = (0, 0, 0)
        self._peaks: deque[Reading] = deque([self._latest], BEATS)

    def note(self, report: Stepped) -> None:
        self._latest = report.running, report.waiting, report.cache_use
        self._peaks[-1] = _highest([self._peaks[-1], self._latest])

    def read(self) -> EngineLoad | None:
        """Returns the peak load, or None if the engine was idle, and starts the next heartbeat interval."""
        running, waiting, cache_use = peak = _highest(list(self._peaks))
        self._peaks.append(self._latest)
        return EngineLoad(running, waiting, cache_use) if any(peak) else None


def step_statistics(report: Stepped) -> TrafficStats:
    """Returns what an engine measured of its steps, as histograms, and how many tokens they made."""
    steps = report.stats
    details = Details(
        preemptions=steps.preemptions,
        draft_tokens=steps.draft_tokens,
        accepted_draft_tokens=steps.accepted_draft_tokens,
    )
    details.step_length.observe_all(steps.step_tokens)
    for seconds, choices in steps.token_gaps:
        details.inter_token.observe(seconds, choices)
    return TrafficStats(generated_tokens=sum(len(delta.token_ids) for delta in report.deltas), details=details)


def _highest(readings: list[Reading]) -> Reading:
    running, waiting, cache_use = zip(*readings, strict=True)
    return max(running), max(waiting), max(cache_use)
