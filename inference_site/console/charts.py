"""The dashboard's series. They come from the sums, so they cost the same however many requests are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.utils import timezone

from inference_site.usage.models import SPANS, UsageBucket
from inference_site.usage.stats import Histogram, TrafficStats


@dataclass(frozen=True)
class Period:
    span: int
    buckets: int
    label: str
    each: str
    clock: str


PERIODS = {
    "1h": Period(SPANS[0], 60, "Hour", "1 min", "%H:%M"),
    "24h": Period(SPANS[1], 48, "Day", "30 min", "%H:%M"),
    "7d": Period(SPANS[2], 56, "Week", "3 h", "%b %d %H:%M"),
    "30d": Period(SPANS[3], 60, "Month", "12 h", "%b %d %H:%M"),
}


class Traffic:
    def __init__(self, period: Period, model_name: str) -> None:
        now, step = timezone.now(), timedelta(seconds=period.span)
        last = UsageBucket.start_of(period.span, now)
        self._period = period
        self._buckets = {last - step * back: TrafficStats() for back in reversed(range(period.buckets))}
        self._seconds = [period.span] * (period.buckets - 1) + [max((now - last).total_seconds(), period.span / 4)]
        self.whole = TrafficStats()
        rows = UsageBucket.objects.filter(span=period.span, start__range=(min(self._buckets), last))
        for start, stats in (rows.filter(model_name=model_name) if model_name else rows).values_list("start", "stats"):
            self._buckets[start].add(stats)
            self.whole.add(stats)

    @property
    def labels(self) -> list[str]:
        return [start.strftime(self._period.clock) for start in self._buckets]

    def charts(self) -> list[dict[str, Any]]:
        whole, each = self.whole, self._period.each
        speeds = [
            t.completion_tokens / seconds for t, seconds in zip(self._buckets.values(), self._seconds, strict=True)
        ]
        return [
            _chart(
                "Requests",
                "count",
                whole.total,
                f"in all · {each} a bar",
                {"Requests": self._each(lambda t: t.total)},
                "bar",
            ),
            _chart("Tokens a second", "count", max(speeds), "generated, at the peak", {"Tokens a second": speeds}),
            self._latency("First token", lambda stats: stats.first_token),
            self._latency("Time per token", lambda stats: stats.per_token),
            _chart(
                "Errors", "count", whole.failed, "failed requests", {"Errors": self._each(lambda t: t.failed)}, "alarm"
            ),
            _chart(
                "Queue depth",
                "count",
                whole.deepest_queue,
                "at the peak",
                {"Waiting": self._each(lambda t: t.deepest_queue)},
            ),
            _chart(
                "KV cache use",
                "share",
                whole.fullest_cache,
                "at the peak",
                {"In use": self._each(lambda t: t.fullest_cache)},
            ),
            _chart("Cache hits", "share", _hits(whole), "of prompt tokens", {"Cached": self._each(_hits)}),
        ]

    def _latency(self, title: str, histogram: Callable[[TrafficStats], Histogram]) -> dict[str, Any]:
        series = {
            "Median": self._each(lambda stats: histogram(stats).quantile(0.5)),
            "95th percentile": self._each(lambda stats: histogram(stats).quantile(0.95)),
        }
        whole = histogram(self.whole)
        return _chart(title, "seconds", whole.quantile(0.5), "median", series) | {"tail": whole.quantile(0.95)}

    def _each(self, read: Callable[[TrafficStats], float | None]) -> list[float | None]:
        return [read(stats) for stats in self._buckets.values()]


def _hits(stats: TrafficStats) -> float | None:
    return stats.cached_tokens / stats.prompt_tokens if stats.prompt_tokens else None


def _chart(title: str, unit: str, figure: float | None, note: str, series: dict, kind: str = "line") -> dict[str, Any]:
    return {"title": title, "unit": unit, "figure": figure, "note": note, "series": series, "kind": kind}
