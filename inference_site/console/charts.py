"""The dashboard's charts. They are read from usage buckets, so they cost the same however many requests are stored."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.utils import timezone

from inference_site.usage.models import SPANS, UsageBucket
from inference_site.usage.stats import TrafficStats


@dataclass(frozen=True)
class Period:
    """A length of time that the dashboard can show."""

    span: int  # of one bucket, in seconds
    buckets: int
    label: str
    each: str  # the span, in words
    clock: str  # the format of a bucket's label


PERIODS = {
    "1h": Period(SPANS[0], 60, "Hour", "1 min", "%H:%M"),
    "24h": Period(SPANS[1], 48, "Day", "30 min", "%H:%M"),
    "7d": Period(SPANS[2], 56, "Week", "3 h", "%b %d %H:%M"),
    "30d": Period(SPANS[3], 60, "Month", "12 h", "%b %d %H:%M"),
}
QUANTILES = {"Median": 0.5, "95th percentile": 0.95}


class Traffic:
    """The traffic of one model, or of all if its name is empty, over a period that ends now."""

    def __init__(self, period: Period, model_name: str) -> None:
        now, step = timezone.now(), timedelta(seconds=period.span)
        last = UsageBucket.start_of(period.span, now)
        self._period = period
        self._buckets = {last - step * back: TrafficStats() for back in reversed(range(period.buckets))}
        # The last bucket is under way. It counts as at least a quarter of its span, so that its rate doesn't spike.
        self._seconds = [period.span] * (period.buckets - 1) + [max((now - last).total_seconds(), period.span / 4)]
        self._whole = TrafficStats()
        rows = UsageBucket.objects.filter(span=period.span, start__range=(min(self._buckets), last))
        for start, stats in (rows.filter(model_name=model_name) if model_name else rows).values_list("start", "stats"):
            self._buckets[start].add(stats)
            self._whole.add(stats)

    @property
    def labels(self) -> list[str]:
        return [start.strftime(self._period.clock) for start in self._buckets]

    def charts(self) -> list[dict[str, Any]]:
        """Returns each chart as the dashboard's template and charts.js read it."""
        buckets = zip(self._buckets.values(), self._seconds, strict=True)
        speeds = [stats.completion_tokens / seconds for stats, seconds in buckets]
        return [
            self._single("Requests", "count", f"in all · {self._period.each} per bar", "Requests", "total", kind="bar"),
            _chart("Tokens a second", "count", max(speeds), "generated, at the peak", {"Tokens a second": speeds}),
            self._latency("First token", "first_token"),
            self._latency("Time per token", "per_token"),
            self._single("Errors", "count", "failures of the service", "Errors", "failed", kind="alarm"),
            self._single("Queue depth", "count", "at the peak", "Waiting", "deepest_queue"),
            self._single("KV cache use", "share", "at the peak", "In use", "fullest_cache"),
            self._single("Cache hits", "share", "of prompt tokens", "Cached", "cache_hit_rate"),
        ]

    def _single(self, title: str, unit: str, note: str, series: str, stat: str, kind: str = "line") -> dict[str, Any]:
        """Returns the chart of one attribute of `TrafficStats`."""
        points = [getattr(stats, stat) for stats in self._buckets.values()]
        return _chart(title, unit, getattr(self._whole, stat), note, {series: points}, kind)

    def _latency(self, title: str, histogram: str) -> dict[str, Any]:
        """Returns the chart of the median and the 95th percentile of one histogram of `TrafficStats`."""
        whole, points = getattr(self._whole, histogram), [getattr(stats, histogram) for stats in self._buckets.values()]
        series = {name: [point.quantile(share) for point in points] for name, share in QUANTILES.items()}
        return _chart(title, "seconds", whole.quantile(0.5), "median", series) | {"tail": whole.quantile(0.95)}


def _chart(title: str, unit: str, figure: float | None, note: str, series: dict, kind: str = "line") -> dict[str, Any]:
    return {"title": title, "unit": unit, "figure": figure, "note": note, "series": series, "kind": kind}
