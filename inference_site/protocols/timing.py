"""vLLM's timings of one request, which an answer carries as `metrics` when the operator has turned them on."""

from datetime import datetime

from msgspec import Struct

from inference_site.jobs.models import Request


class Metrics(Struct, forbid_unknown_fields=True, kw_only=True):
    """How long a request took. Times to a token, and the rate, count from when the engine first ran it."""

    queue_time_ms: float
    time_to_first_token_ms: float
    time_to_first_content_token_ms: float | None
    generation_time_ms: float
    mean_itl_ms: float | None
    tokens_per_second: float


class StreamMetrics(Metrics, omit_defaults=True, kw_only=True):
    """The same at the end of a stream, where what doesn't apply is left out."""

    time_to_first_content_token_ms: float | None = None
    mean_itl_ms: float | None = None


def metrics(request: Request, *, streamed: bool = False) -> Metrics | None:
    """Returns the timings of a request that recorded them, which only one with a single choice does."""
    if not (request.output and (times := request.output[0].times) and (first := request.first_token_at)):
        return None
    scheduled, tokens = min(times.scheduled, first), request.completion_tokens  # a rewound stream is scheduled anew
    generation = _milliseconds(first, times.last_token)
    return (StreamMetrics if streamed else Metrics)(
        queue_time_ms=_milliseconds(request.created_at, scheduled),
        time_to_first_token_ms=_milliseconds(scheduled, first),
        time_to_first_content_token_ms=(
            _milliseconds(scheduled, times.first_content) if streamed and times.first_content else None
        ),
        generation_time_ms=generation,
        mean_itl_ms=generation / (tokens - 1) if tokens > 1 else None,
        tokens_per_second=1000 * tokens / (_milliseconds(scheduled, times.last_token) or 1),
    )


def _milliseconds(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds() * 1000, 0.0)  # machines' clocks may disagree
