"""Statistics of one model's traffic. Any two can be added, whichever processes they came from."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from msgspec import Struct, field

# The upper bound of each bucket, in seconds: 0.1 ms to 13 minutes, ten to a decade. One more bucket has the rest.
BOUNDS = tuple(round(step * 10.0**power, 6) for power in range(-4, 3) for step in (1, 1.25, 1.6, 2, 2.5, 3, 4, 5, 6, 8))


class Histogram(Struct):
    """Counts durations by the buckets of `BOUNDS`, as a Prometheus histogram does."""

    counts: dict[int, int] = {}  # by bucket
    seconds: float = 0

    def observe(self, seconds: float | None) -> None:
        if seconds is not None:
            bucket = bisect_left(BOUNDS, seconds)
            self.counts[bucket] = self.counts.get(bucket, 0) + 1
            self.seconds += seconds

    def add(self, other: "Histogram") -> None:
        self.counts = _sum(self.counts, other.counts)
        self.seconds += other.seconds

    def cumulative(self) -> list[int]:
        """Returns, for each bucket, the count of values up to its bound."""
        return list(accumulate(self.counts.get(bucket, 0) for bucket in range(len(BOUNDS) + 1)))

    def quantile(self, share: float) -> float | None:
        """Estimates a quantile, as if the values were spread evenly within each bucket. Returns None with no values."""
        wanted = share * sum(self.counts.values())
        for bucket, count in sorted(self.counts.items()):
            if wanted <= count:
                low, high = BOUNDS[bucket - 1] if bucket else 0, BOUNDS[min(bucket, len(BOUNDS) - 1)]
                return low + (high - low) * wanted / count
            wanted -= count
        return None


class TrafficStats(Struct):
    """The sums, latencies and peaks of one model's traffic over some time."""

    requests: dict[str, int] = {}  # by how they ended
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    per_token: Histogram = field(default_factory=Histogram)
    deepest_queue: int = 0
    fullest_cache: float = 0

    @property
    def total(self) -> int:
        return sum(self.requests.values())

    @property
    def failed(self) -> int:
        return self.requests.get("failed", 0)

    @property
    def cache_hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    def add(self, other: "TrafficStats") -> None:
        self.requests = _sum(self.requests, other.requests)
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.completion_tokens += other.completion_tokens
        self.first_token.add(other.first_token)
        self.per_token.add(other.per_token)
        self.deepest_queue = max(self.deepest_queue, other.deepest_queue)
        self.fullest_cache = max(self.fullest_cache, other.fullest_cache)


def _sum(first: dict, second: dict) -> dict:
    return dict(Counter(first) + Counter(second))
