"""The peaks of an engine's load, held for longer than its readers sleep, so that they miss no burst."""

from collections import deque

from inference_site.registry.replicas import EngineLoad
from workers.ipc.messages import Stepped

BEATS = 4  # the one under way, and three before it


class LoadMeter:
    def __init__(self) -> None:
        self._latest: tuple[int, int, float] = (0, 0, 0)
        self._peaks: deque[tuple[int, int, float]] = deque([self._latest], BEATS)

    def note(self, report: Stepped) -> None:
        self._latest = report.running, report.waiting, report.cache_use
        self._peaks[-1] = _highest([self._peaks[-1], self._latest])

    def read(self) -> EngineLoad | None:
        """Once a beat."""
        peak = _highest(list(self._peaks))
        self._peaks.append(self._latest)
        return EngineLoad(*peak) if any(peak) else None


def _highest(readings: list[tuple[int, int, float]]) -> tuple[int, int, float]:
    running, waiting, cache_use = zip(*readings, strict=True)
    return max(running), max(waiting), max(cache_use)
