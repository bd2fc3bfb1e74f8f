"""The dashboard's series. They come from the sums, so they cost the same however many requests are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.utils import timezone

from inference_site.usage.models import SPANS, Stretch
from inference_site.usage.tally import Histogram, Tally


@dataclass(frozen=True)
class Period:
    span: int
    stretches: int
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
        last = Stretch.start_of(period.span, now)
        self._period = period
        self._tallies = {last - step * back: Tally() for back in reversed(range(period.stretches))}
        self._seconds = [period.span] * (period.stretches - 1) + [max((now - last).total_seconds(), period.span / 4)]
        self.whole = Tally()
        rows = Stretch.objects.filter(span=period.span, start__range=(min(self._tallies), last))
        for start, tally in (rows.filter(model_name=model_name) if model_name else rows).values_list("start", "tally"):
            self._tallies[start].add(tally)
            self.whole.add(tally)

    @property
    def labels(self) -> list[str]:
        return [start.strftime(self._period.clock) for start in self._tallies]

    def charts(self) -> list[dict[str, Any]]:
        whole, each = self.whole, self._period.each
        speeds = [
            t.completion_tokens / seconds for t, seconds in zip(self._tallies.values(), self._seconds, strict=True)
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
            self._latency("First token", lambda tally: tally.first_token),
            self._latency("Time per token", lambda tally: tally.per_token),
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

    def _latency(self, title: str, histogram: Callable[[Tally], Histogram]) -> dict[str, Any]:
        series = {
            "Median": self._each(lambda tally: histogram(tally).quantile(0.5)),
            "95th percentile": self._each(lambda tally: histogram(tally).quantile(0.95)),
        }
        whole = histogram(self.whole)
        return _chart(title, "seconds", whole.quantile(0.5), "median", series) | {"tail": whole.quantile(0.95)}

    def _each(self, read: Callable[[Tally], float | None]) -> list[float | None]:
        return [read(tally) for tally in self._tallies.values()]


def _hits(tally: Tally) -> float | None:
    return tally.cached_tokens / tally.prompt_tokens if tally.prompt_tokens else None


def _chart(title: str, unit: str, figure: float | None, note: str, series: dict, kind: str = "line") -> dict[str, Any]:
    return {"title": title, "unit": unit, "figure": figure, "note": note, "series": series, "kind": kind}
