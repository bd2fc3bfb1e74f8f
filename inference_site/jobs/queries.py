"""Sets of requests, and the changes of state that apply to a whole set. Each is one conditional UPDATE."""

import secrets
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from django.db import models, transaction
from django.db.models import Case, F, Q, When
from django.utils import timezone

from inference_site.errors import Failure
from inference_site.media.models import Link
from inference_site.registry.models import Replica

if TYPE_CHECKING:
    from inference_site.jobs.models import Request

PASSED_OVER = timedelta(seconds=10)
ERASE_ROWS = 5000  # in one go
UNDELIVERED_LIFE = timedelta(minutes=1)  # of content that wasn't to be stored, if its web process died


class Status(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Kind(models.TextChoices):
    CHAT = "chat"
    COMPLETION = "completion"

    def new_id(self) -> str:
        return f"{'chatcmpl' if self == Kind.CHAT else 'cmpl'}-{secrets.token_hex(16)}"


UNFINISHED = (Status.QUEUED, Status.RUNNING)


class RequestQuerySet(models.QuerySet["Request"]):
    def queued(self) -> "RequestQuerySet":
        return self.filter(status=Status.QUEUED)

    def running(self) -> "RequestQuerySet":
        return self.filter(status=Status.RUNNING)

    def unfinished(self) -> "RequestQuerySet":
        return self.filter(status__in=UNFINISHED)

    def single(self) -> "RequestQuerySet":
        """Those that aren't rows of a batch. Only they go through Redis."""
        return self.filter(batch=None)

    def claimable(self, replica: Replica, *, suspect: bool = False) -> "RequestQuerySet":
        return self.queued().filter(model=replica.model_id, suspect=suspect)

    @transaction.atomic
    def claim(self, replica: Replica, count: int = 1) -> list["Request"]:
        """Start the next attempt of the first few that are waiting, and that no other worker is claiming."""
        ids = list(self.queued().select_for_update(skip_locked=True).values_list("pk", flat=True)[:count])
        rows = RequestQuerySet(self.model).filter(pk__in=ids)
        rows.update(status=Status.RUNNING, replica=replica, attempt=F("attempt") + 1)
        return sorted(rows, key=lambda row: row.queued_at)

    def orphaned(self) -> "RequestQuerySet":
        return self.running().exclude(replica__in=Replica.objects.live())

    def due_for_erasing(self) -> "RequestQuerySet":
        abandoned = Q(listener="") | Q(finished_at__lt=timezone.now() - UNDELIVERED_LIFE)
        return self.single().filter(abandoned, store=False, erased=False, finished_at__isnull=False)

    def pass_over(self) -> int:
        """Leave waiting requests out of Redis for a while: the worker that had no room for them will come back."""
        return self.queued().update(queued_at=timezone.now() + PASSED_OVER)

    def requeue(self, **changes: Any) -> int:
        at = Case(When(batch=None, then=timezone.now()), default=F("queued_at"))  # a row keeps its place in its batch
        return self.unfinished().update(status=Status.QUEUED, replica=None, queued_at=at, **changes)

    def end(self, status: Status, error: Failure | None = None, **changes: Any) -> int:
        if error and error.status >= 500:
            changes["idempotency_key"] = None  # the fault was ours, so a repeat deserves a new try
        return self.unfinished().update(
            status=status, error=error, suspect=False, finished_at=timezone.now(), **changes
        )

    @transaction.atomic
    def erase(self) -> int:
        ids = list(self.values_list("pk", flat=True)[:ERASE_ROWS])
        rows = RequestQuerySet(self.model).filter(pk__in=ids)
        count = rows.update(erased=True, body=None, inputs=None, output=None, error=None, ignored_fields=None)
        Link.objects.filter(request__in=ids).release()
        return count
