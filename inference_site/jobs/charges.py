"""Makes the charge of a request that a worker has ended: its tokens, its lengths and its latencies."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from inference_site.jobs.spec import RequestSpec
from inference_site.jobs.values import ChoiceOutput, StoredInputs, count_tokens
from inference_site.registry.adapters import AdapterSource
from inference_site.registry.prices import Prices
from inference_site.usage.models import Charge
from inference_site.usage.stats import REFUSED, Details, TrafficStats


class Answered(Protocol):
    """What is read of a `Request`, whose module imports this one."""

    key_id: int
    team_id: int | None
    batch_id: str | None
    model_id: int | None
    model_name: str
    adapter: AdapterSource | None
    prices: Prices | None
    prompt_tokens: int
    spec: RequestSpec
    inputs: StoredInputs | None
    output: list[ChoiceOutput] | None
    created_at: datetime
    started_at: datetime | None
    scheduled_at: datetime | None
    first_token_at: datetime | None


class Timeline(NamedTuple):
    """When a request reached each stage."""

    arrived: datetime
    scheduled: datetime
    first_token: datetime
    ended: datetime


def charge_for(request: Answered, counted_as: str) -> Charge:
    """Returns the unsaved charge for a request's prompts and its `output`."""
    charge = Charge(
        key_id=request.key_id,
        team_id=request.team_id,
        model_id=None if request.adapter else request.model_id,
        model_name=request.model_name,
        status=counted_as,
        batched=request.batch_id is not None,
        requests=1,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=count_cached(request),
        completion_tokens=count_tokens(request.output),
    )
    if request.prices:
        charge.cost = request.prices.cost(charge.prompt_tokens, charge.cached_tokens, charge.completion_tokens)
    if request.output and counted_as != REFUSED:
        prompts = [len(prompt.token_ids) for prompt in request.inputs.prompts] if request.inputs else []
        charge.stats = _lengths(prompts, request.output)
        if request.first_token_at and not charge.batched:  # a batch's rows are meant to wait
            scheduled_at = request.scheduled_at or request.started_at or request.created_at
            times = Timeline(request.created_at, scheduled_at, request.first_token_at, charge.at)
            charge.stats.add(_latencies(times, request.output))
    return charge


def count_cached(request: Answered) -> int:
    """Counts the cached prompt tokens. A prompt's choices share blocks, so the one that found fewest tells."""
    if not request.inputs or not request.output:
        return 0
    n = request.spec.params.n
    return sum(
        min(len(prompt.token_ids), *(choice.cached_tokens for choice in request.output[i * n : i * n + n]))
        for i, prompt in enumerate(request.inputs.prompts)
    )


def _lengths(prompt_lengths: Sequence[int], choices: Sequence[ChoiceOutput]) -> TrafficStats:
    """Returns the lengths of its prompts and answers, and why each answer ended."""
    details = Details(finish_reasons=dict(Counter(one.finish_reason for one in choices if one.finish_reason)))
    details.prompt_length.observe_all(prompt_lengths)
    details.completion_length.observe_all(len(choice.token_ids) for choice in choices)
    details.longest_completion.observe(_longest(choices))
    return TrafficStats(details=details)


def _latencies(times: Timeline, choices: Sequence[ChoiceOutput]) -> TrafficStats:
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
