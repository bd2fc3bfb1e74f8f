"""Queues again or ends whatever a dead process left behind, so that no request waits for ever.

Every web process runs a reaper. Each step is conditional, so they need no leader, and an idle run only reads.
"""

import logging
import time
from datetime import datetime, timedelta

from django import db
from django.conf import settings
from django.utils import timezone

from inference_site.batches.revocation import cancel_revoked_work
from inference_site.common.errors import Failure
from inference_site.jobs.dispatch import BROKEN
from inference_site.jobs.failover import follow_aliases
from inference_site.jobs.models import Request, RequestQuerySet, Status
from inference_site.registry.models import Replica, ServedModel

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 1
RECOVERY_SECONDS = 5  # after the database was down, for workers to be heard again
WITHDRAWN = Failure(503, "model_unavailable", "The model was disabled or removed before it could answer.", "model")


class Reaper:
    """The periodic task. It remembers since when each model with waiting requests has had no replica."""

    def __init__(self) -> None:
        self._down_since: dict[int, datetime] = {}  # for the models that have requests waiting
        self._not_before = 0.0

    def reap(self) -> None:
        """Makes one pass. After a failure of the database it pauses, so that workers can be heard from again."""
        if time.monotonic() < self._not_before:
            return
        try:
            self._reap()
        except db.Error:  # then no heartbeat could be written, and no request claimed
            self._down_since, self._not_before = {}, time.monotonic() + RECOVERY_SECONDS
            raise

    def _reap(self) -> None:
        """Ends silent replicas, queues their requests again, erases what is due, and checks each model's queue."""
        if (silent := Replica.objects.silent()).exists():
            silent.end("Its worker stopped sending heartbeats.")
        if (orphans := Request.objects.orphaned()).exists():
            logger.warning("Queued %d interrupted requests again.", orphans.requeue())
        if (delivered := Request.objects.due_for_erasing()).exists():
            delivered.erase()
        cancel_revoked_work()
        waiting = Request.objects.single().queued()
        model_ids = set(waiting.values_list("model", flat=True).distinct())
        self._down_since = {pk: since for pk, since in self._down_since.items() if pk in model_ids}
        models = {pk: ServedModel.objects.filter(pk=pk).first() for pk in model_ids}
        follow_aliases()  # after the models were read, so that a stopped one fails no request that could move
        for model_id, model in models.items():
            self._check_queue(model, waiting.filter(model=model_id))

    def _check_queue(self, model: ServedModel | None, waiting: RequestQuerySet) -> None:
        """Ends the requests in a model's queue that were cancelled, or that it can't answer."""
        waiting.filter(cancel_requested=True).end(Status.CANCELLED)
        if model is None or not model.enabled:
            waiting.end(Status.FAILED, WITHDRAWN)
            return
        with_callers = waiting.filter(background=False)
        if model.is_broken():
            with_callers.end(Status.FAILED, BROKEN)
        elif model.is_up() or model.is_reloading():
            self._down_since.pop(model.pk, None)
        else:
            self._give_up_waiting(model, with_callers)

    def _give_up_waiting(self, model: ServedModel, waiting: RequestQuerySet) -> None:
        """Fails the requests that have waited too long for a model that has had no replica for as long."""
        now = timezone.now()
        deadline = now - timedelta(seconds=settings.REPLICA_WAIT_SECONDS)
        if self._down_since.setdefault(model.pk, now) <= deadline:
            message = f"No replica of the model could be reached for {settings.REPLICA_WAIT_SECONDS} seconds."
            failure = Failure(503, "model_unavailable", f"{message} GET /ready says when one is.", "model")
            waiting.filter(queued_at__lte=deadline).end(Status.FAILED, failure)
