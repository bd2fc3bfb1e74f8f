"""Commits the results of pooling requests, many to a transaction, since a batch's rows may each take a millisecond.

This is the only write of an attempt after its claim. There is nothing to resume, so its inputs aren't stored.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.db import transaction

from inference_site.db.compiled import compiled, insert
from inference_site.jobs.models import Request
from inference_site.jobs.queries import PAYER, RequestQuerySet, Status, ending
from inference_site.usage.models import Charge
from inference_site.usage.stats import Details, TrafficStats

RESULTS = ("pooled", "prompt_tokens", "started_at", "checkpoint", "fingerprint")


@transaction.atomic
def complete_pooling(rows: Sequence[tuple[Request, Sequence[int]]]) -> int:
    """Completes and charges for rows, each given with its inputs' lengths. Returns how many still had their claims."""
    changes, completed = ending(Status.COMPLETED, None), 0
    charges: dict[tuple[Any, ...], Charge] = {}
    for row, lengths in rows:
        ended = _claimed(row.pk, row.attempt).update(**changes, **{name: getattr(row, name) for name in RESULTS})
        completed += ended
        if ended or not Request.objects.filter(pk=row.pk).exists():  # deleting a running request doesn't make it free
            shared = {name: getattr(row, name) for name in PAYER} | {"batched": row.batch_id is not None}
            if (group := tuple(shared.values())) not in charges:
                charges[group] = Charge(**shared, status=Status.COMPLETED.value, stats=TrafficStats(details=Details()))
            _add(charges[group], row, lengths, changes["finished_at"])
    for charge in charges.values():
        insert(charge)
    return completed


def _add(charge: Charge, row: Request, lengths: Sequence[int], now: datetime) -> None:
    charge.requests += 1
    charge.prompt_tokens += row.prompt_tokens
    charge.cost += row.cost or 0
    details = charge.stats.details
    details.prompt_length.observe_all(lengths)
    if not charge.batched:  # a batch's rows are meant to wait
        scheduled_at = row.scheduled_at or row.started_at or row.created_at
        details.request.observe((now - row.created_at).total_seconds())
        details.queue.observe((scheduled_at - row.created_at).total_seconds())
        details.prefill.observe((now - scheduled_at).total_seconds())


@compiled
def _claimed(request_id: str, attempt: int) -> RequestQuerySet:
    return Request.objects.claimed(request_id, attempt)
