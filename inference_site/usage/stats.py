"""Statistics of one model's traffic. Any two can be added, whichever processes they came from.

They are stored as JSON, with each histogram's buckets by index, so a histogram's bounds must never change.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import ClassVar

from msgspec import Struct, field

COMPLETED, CANCELLED, FAILED, REFUSED = OUTCOMES = ("completed", "cancelled", "failed", "refused")


def _decades(powers: range, *steps: float) -> tuple[float, ...]:
    return tuple(round(step * 10.0**power, 6) for power in powers for step in steps)


class Histogram(Struct, omit_defaults=True):
    """Counts short durations by bucket, as a Prometheus histogram does: from 0.1 ms to 13 minutes, ten to a decade."""

    # The upper bound of each bucket, and those that /metrics shows. One more bucket has the rest.
    BOUNDS: ClassVar[tuple[float, ...]] = _decades(range(-4, 3), 1, 1.25, 1.6, 2, 2.5, 3, 4, 5, 6, 8)
    SHOWN: ClassVar[tuple[float, ...]] = _decades(range(-4, 3), 1, 2.5, 5)

    counts: dict[int, int] = {}  # by bucket
    total: float = field(default=0, name="seconds")

    def observe(self, value: float, times: int = 1) -> None:
        """Counts a value. Two machines' clocks can make a duration negative, which counts as 0, so no sum falls."""
        bucket = bisect_left(self.BOUNDS, value)
        self.counts[bucket] = self.counts.get(bucket, 0) + times
        self.total += max(value, 0) * times

    def observe_all(self, values: Iterable[float]) -> None:
        for value in values:
            self.observe(value)

    def add(self, other: "Histogram") -> None:
        self.counts = _sum(self.counts, other.counts)
        self.total += other.total

    def cumulative(self) -> list[tuple[float, int]]:
        """Returns each bound that is shown, and then infinity, with the count of values up to it."""
        counts = list(accumulate(self.counts.get(bucket, 0) for bucket in range(len(self.BOUNDS) + 1)))
        return [(bound, counts[bisect_left(self.BOUNDS, bound)]) for bound in (*self.SHOWN, float("inf"))]

    def quantile(self, share: float) -> float | None:
        """Estimates a quantile, as if the values were spread evenly within each bucket. Returns None with no values."""
        wanted, bounds = share * sum(self.counts.values()), self.BOUNDS
        for bucket, count in sorted(self.counts.items()):
            if wanted <= count:
                low, high = bounds[bucket - 1] if bucket else 0, bounds[min(bucket, len(bounds) - 1)]
                return low + (high - low) * wanted / count
            wanted -= count
        return None


class LongHistogram(Histogram):
    """Counts durations from 10 ms to 83 minutes."""

    BOUNDS = SHOWN = _decades(range(-2, 4), 1, 1.5, 2, 3, 5)


class TokenHistogram(Histogram):
    """Counts lengths from one token to 500,000."""

    BOUNDS = SHOWN = _decades(range(6), 1, 2, 5)


class Details(Struct):
    """The statistics that only /metrics shows. They are summed over all time, and for no chart."""

    finish_reasons: dict[str, int] = {}  # of choices
    api_errors: dict[str, int] = {}  # by status and code, as in "429 queue_full"
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    request: LongHistogram = field(default_factory=LongHistogram)
    queue: LongHistogram = field(default_factory=LongHistogram)
    prefill: LongHistogram = field(default_factory=LongHistogram)
    decode: LongHistogram = field(default_factory=LongHistogram)
    inter_token: Histogram = field(default_factory=Histogram)
    prompt_length: TokenHistogram = field(default_factory=TokenHistogram)
    completion_length: TokenHistogram = field(default_factory=TokenHistogram)
    longest_completion: TokenHistogram = field(default_factory=TokenHistogram)
    step_length: TokenHistogram = field(default_factory=TokenHistogram)

    def add(self, other: "Details") -> None:
        self.finish_reasons = _sum(self.finish_reasons, other.finish_reasons)
        self.api_errors = _sum(self.api_errors, other.api_errors)
        self.preemptions += other.preemptions
        self.draft_tokens += other.draft_tokens
        self.accepted_draft_tokens += other.accepted_draft_tokens
        for name in self.__struct_fields__:
            if isinstance(more := getattr(other, name), Histogram) and more.counts:
                getattr(self, name).add(more)


class TrafficStats(Struct, omit_defaults=True):
    """The sums, latencies and peaks of one model's traffic over some time."""

    requests: dict[str, int] = {}  # by outcome
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    generated_tokens: int = 0  # counted as they are made, and not when their request ends
    first_token: Histogram = field(default_factory=Histogram)
    per_token: Histogram = field(default_factory=Histogram)
    deepest_queue: int = 0
    fullest_cache: float = 0
    details: Details | None = None

    @property
    def total(self) -> int:
        return sum(self.requests.values())

    @property
    def failed(self) -> int:
        return self.requests.get(FAILED, 0)

    @property
    def cache_hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    def add(self, other: "TrafficStats") -> None:
        self.requests = _sum(self.requests, other.requests)
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.completion_tokens += other.completion_tokens
        self.generated_tokens += other.generated_tokens
        self.first_token.add(other.first_token)
        self.per_token.add(other.per_token)
        self.deepest_queue = max(self.deepest_queue, other.deepest_queue)
        self.fullest_cache = max(self.fullest_cache, other.fullest_cache)
        if other.details:
            self.details = self.details or Details()
            self.details.add(other.details)


def _sum(first: dict, second: dict) -> dict:
    return first | {key: first.get(key, 0) + count for key, count in second.items()}
