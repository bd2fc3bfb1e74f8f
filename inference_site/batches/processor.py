"""The batch processor, which reads a batch's file before its rows run, and writes its results afterwards.

It works in small steps. Keys take turns, a step each, and so do a key's batches. Every node runs a processor, since the
work would slow a web process's streams. Web processes run one as a standby, for when no node does the work. A lease
keeps processors from repeating each other's work, and runs out if one dies.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta

from django import db
from django.db.models import QuerySet
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.batches.loading import load
from inference_site.batches.models import LEASE, Batch, BatchStatus
from inference_site.batches.results import stop_rows, write_results
from inference_site.batches.revocation import cancel_revoked_work
from inference_site.batches.trial_report import write_report
from inference_site.common.errors import ApiError, Failure
from inference_site.db.compiled import compiled
from inference_site.jobs.failover import follow_aliases
from inference_site.jobs.models import Status
from inference_site.jobs.shares import has_slot

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 0.25
STANDBY = timedelta(seconds=10)
STANDBY_INTERVAL_SECONDS = 2
AT_ONCE = 16
REMOVED = Failure(404, "model_not_found", "The model was removed before it could answer.", "model")


class BatchProcessor:
    """The periodic task. It takes a batch once that has been waiting for a processor for `after`."""

    def __init__(self, after: timedelta = timedelta()) -> None:
        self._after = after
        self._steps: dict[Batch, Iterator[None]] = {}  # the one that has waited longest comes first
        self._next_poll = 0.0

    def work(self) -> bool:
        """Does one step for each key that has a leased batch. Returns True if there are more steps to do."""
        if not self._steps or time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + INTERVAL_SECONDS
            self._poll()
        for batch in {batch.key_id: batch for batch in reversed(self._steps)}.values():
            steps = self._steps.pop(batch)  # after any failure, the work is taken up again once its lease has run out
            try:
                next(steps)
            except StopIteration:
                pass
            except ApiError as error:
                logger.warning("%s will be tried again: %s", batch.pk, error)
            except db.Error:
                raise
            except Exception:
                logger.exception("%s will be tried again.", batch.pk)
            else:
                self._steps[batch] = steps
        return bool(self._steps)

    def _poll(self) -> None:
        """Ends the rows and batches that can't go on, and leases batches that are due, as far as it has slots."""
        if not _unfinished().first():
            return
        cancel_revoked_work()
        for batch in _without_model().all():
            if not follow_aliases():
                batch.requests.queued().filter(model=None).end(Status.FAILED, REMOVED)
        for batch in _budgeted().all():
            batch.enforce_budget()
        for batch in _over(timezone.now()).all():
            batch.finalize()
        held = Counter(batch.key_id for batch in self._steps)
        for batch in _due(timezone.now() - self._after).all():
            if batch not in self._steps and has_slot(held, batch.key_id, AT_ONCE) and batch.lease():
                held[batch.key_id] += 1
                self._steps[batch] = _leased(batch, _process(batch.pk))


def _process(pk: str) -> Iterator[None]:
    """Loads a batch's rows, or stops them and writes its results, whichever it needs. Yields between steps."""
    batch = Batch.objects.get(pk=pk)
    if batch.source_id:
        yield from load(batch)
    elif batch.status in (BatchStatus.FINALIZING, BatchStatus.CANCELLING):
        stop_rows(batch)
        if batch.requests.unfinished().exists():
            batch.release()
        else:
            yield from write_report(batch) if batch.trial else write_results(batch)


def _leased(batch: Batch, steps: Iterator[None]) -> Iterator[None]:
    """Runs the steps, and renews the batch's lease as they go."""
    renewed = time.monotonic()
    for _ in steps:
        if time.monotonic() - renewed > LEASE.total_seconds() / 4:
            renewed = time.monotonic()
            batch.lease(renew=True)
        yield


# These run several times a second beside a batch, on the cores that its engine is using.


@compiled
def _unfinished() -> QuerySet[Batch, str]:
    return Batch.objects.filter(finished_at=None).values_list("pk", flat=True)


@compiled
def _without_model() -> QuerySet[Batch]:
    return Batch.objects.waiting_for(None)


@compiled
def _budgeted() -> QuerySet[Batch]:
    return Batch.objects.in_progress().filter(key__in=ApiKey.objects.budgeted())


@compiled
def _over(now: datetime) -> QuerySet[Batch]:
    return Batch.objects.over(now)


@compiled
def _due(since: datetime) -> QuerySet[Batch]:
    return Batch.objects.due(since).only("key").order_by("due_at")
