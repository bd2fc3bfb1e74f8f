"""Measures the lengths and latencies of a request that has ended, for its charge."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from inference_site.jobs.values import ChoiceOutput
from inference_site.usage.stats import Details, TrafficStats


class Timeline(NamedTuple):
    """When a request reached each stage."""

    arrived: datetime
    scheduled: datetime
    first_token: datetime
    ended: datetime


def measure_lengths(prompt_lengths: Sequence[int], choices: Sequence[ChoiceOutput]) -> TrafficStats:
    """Returns the lengths of its prompts and answers, and why each answer ended."""
    details = Details(finish_reasons=dict(Counter(one.finish_reason for one in choices if one.finish_reason)))
    details.prompt_length.observe_all(prompt_lengths)
    details.completion_length.observe_all(len(choice.token_ids) for choice in choices)
    details.longest_completion.observe(_longest(choices))
    return TrafficStats(details=details)


def measure_latencies(times: Timeline, choices: Sequence[ChoiceOutput]) -> TrafficStats:
    """Returns how long it took in all, and in each phase."""
    stats = TrafficStats(details=(details := Details()))
    details.request.observe((times.ended - times.arrived).total_seconds())
    details.queue.observe((times.scheduled - times.arrived).total_seconds())
    details.prefill.observe((times.first_token - times.scheduled).total_seconds())
    details.decode.observe(decode_seconds := (times.ended - times.first_token).total_seconds())
    stats.first_token.observe((times.first_token - times.arrived).total_seconds())
    if (later_tokens := _longest(choices) - 1) > 0:
        stats.per_token.observe(decode_seconds / later_tokens)
    return stats


def _longest(choices: Sequence[ChoiceOutput]) -> int:
    return max(len(choice.token_ids) for choice in choices)
