"""Counts the errors that callers of the API are sent, on any route and in any protocol."""

from collections.abc import Iterator
from contextlib import contextmanager

from inference_site.common.calls import Call, call_in_progress
from inference_site.usage.stats import FAILED, Details, TrafficStats
from inference_site.usage.tally import Tally


@contextmanager
def counting_errors(tally: Tally) -> Iterator[None]:
    """Spans one call, and adds its error to the tally, if it ends in one.

    A 5xx that no stored request ended with counts as a failed request too, since nothing else would count it.
    """
    token = call_in_progress.set(call := Call())
    try:
        yield
    finally:
        call_in_progress.reset(token)
        if failure := call.failure:
            details = Details(api_errors={f"{failure.status} {failure.code}": 1})
            requests = {FAILED: 1} if failure.is_ours and not call.charged else {}
            tally.add(call.model_name, TrafficStats(requests=requests, details=details))
