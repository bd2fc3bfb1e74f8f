"""A request, from before it is queued until it is deleted. The row is the truth about it.

Every change of state is one conditional UPDATE, so a request ends exactly once. A worker's writes also name its
attempt, so one that has lost its claim changes nothing.
"""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any

from django.db import models, transaction
from django.db.models import F, Q
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.errors import NO_STORAGE, ApiError, Failure
from inference_site.fields import JSONText
from inference_site.jobs.values import Choice, Input
from inference_site.media.models import Link, LinkQuerySet
from inference_site.registry.models import Replica, ServedModel

MAX_ATTEMPTS = 5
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


UNFINISHED = (Status.QUEUED, Status.RUNNING)


class RequestQuerySet(models.QuerySet["Request"]):
    def queued(self) -> "RequestQuerySet":
        return self.filter(status=Status.QUEUED)

    def running(self) -> "RequestQuerySet":
        return self.filter(status=Status.RUNNING)

    def unfinished(self) -> "RequestQuerySet":
        return self.filter(status__in=UNFINISHED)

    def claimable(self, replica: Replica) -> "RequestQuerySet":
        return self.queued().filter(model=replica.model_id, cancel_requested=False, attempt__lt=MAX_ATTEMPTS)

    def orphaned(self) -> "RequestQuerySet":
        return self.running().exclude(replica__in=Replica.objects.live())

    def due_for_erasing(self) -> "RequestQuerySet":
        abandoned = Q(listener="") | Q(finished_at__lt=timezone.now() - UNDELIVERED_LIFE)
        return self.filter(abandoned, store=False, erased=False, finished_at__isnull=False)

    def pass_over(self) -> int:
        """Leave waiting requests out of Redis for a while: the worker that had no room for them will come back."""
        return self.queued().update(queued_at=timezone.now() + PASSED_OVER)

    def requeue(self, **changes: Any) -> int:
        return self.unfinished().update(status=Status.QUEUED, replica=None, queued_at=timezone.now(), **changes)

    def end(self, status: Status, error: Failure | None = None, **changes: Any) -> int:
        if error and error.status >= 500:
            changes["idempotency_key"] = None  # the fault was ours, so a repeat deserves a new try
        return self.unfinished().update(status=status, error=error, finished_at=timezone.now(), **changes)

    @transaction.atomic
    def erase(self) -> int:
        ids = list(self.values_list("pk", flat=True)[:ERASE_ROWS])
        rows = Request.objects.filter(pk__in=ids)
        count = rows.update(erased=True, body=None, inputs=None, output=None, error=None, ignored_fields=None)
        Link.objects.filter(request__in=ids).release()
        return count


class Request(models.Model):
    id = models.CharField(primary_key=True, max_length=48)
    kind = models.CharField(max_length=16, choices=Kind)
    status = models.CharField(max_length=16, choices=Status, default=Status.QUEUED)
    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="requests", db_index=False)
    model = models.ForeignKey(ServedModel, models.SET_NULL, null=True, related_name="requests", db_index=False)
    model_name = models.CharField("model", max_length=1024)
    checkpoint = models.TextField(blank=True)  # the source and revision that answered

    stream = models.BooleanField(default=False)
    background = models.BooleanField(default=False)
    store = models.BooleanField(default=True)
    has_media = models.BooleanField(default=False)
    erased = models.BooleanField(default=False)
    idempotency_key = models.CharField(max_length=64, null=True)  # a digest of the header

    listener = models.CharField(max_length=32, blank=True)  # the web process whose client is waiting
    replica = models.ForeignKey(
        Replica, models.DO_NOTHING, null=True, related_name="+", db_constraint=False, db_index=False
    )
    attempt = models.IntegerField("attempts", default=0)
    cancel_requested = models.BooleanField(default=False)

    created_at = models.DateTimeField("created", default=timezone.now)
    queued_at = models.DateTimeField(default=timezone.now)  # for the next attempt
    started_at = models.DateTimeField("started", null=True)
    first_token_at = models.DateTimeField("first token", null=True)
    finished_at = models.DateTimeField("finished", null=True)

    prompt_tokens = models.IntegerField(default=0)
    cached_tokens = models.IntegerField(default=0)
    completion_tokens = models.IntegerField(default=0)
    finish_reason = models.CharField(max_length=16, blank=True)  # of the first choice

    error = JSONText(Failure)
    ignored_fields = JSONText(list[str])
    body = JSONText(dict[str, Any])
    inputs = JSONText(list[Input])
    output = JSONText(list[Choice])  # until the request ends: what its client has been sent, if it was interrupted

    objects = RequestQuerySet.as_manager()
    _inserting = False

    class Meta:
        indexes = [
            models.Index(name="request_by_status", fields=["status", "model"]),
            models.Index(name="request_by_time", fields=["created_at"]),
            models.Index(name="request_by_key", fields=["key", "created_at"]),
            models.Index(name="request_by_model", fields=["model", "created_at"]),
            models.Index(name="request_to_erase", fields=["finished_at"], condition=Q(store=False, erased=False)),
        ]
        constraints = [
            models.UniqueConstraint(
                name="request_once", fields=["key", "idempotency_key"], condition=Q(idempotency_key__isnull=False)
            )
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def is_stored(self) -> bool:
        """Whether other threads can see the row."""
        return not (self._state.adding or self._inserting)

    @property
    def links(self) -> LinkQuerySet:
        return Link.objects.filter(request=self.pk)

    def insert(self, links: Collection[Link]) -> None:
        """Store the new request, which takes over the held links to its media."""
        self._inserting = True
        with transaction.atomic():
            self.save(force_insert=True)
            if links and Link.objects.among(links).attach(self.pk) < len(links):
                raise ApiError(NO_STORAGE)  # storing them took so long that a hold ran out
        self._inserting = False

    @classmethod
    @transaction.atomic
    def claim(cls, request_id: str, replica: Replica, *, text_only: bool = False) -> "Request | None":
        """Start the next attempt. None if the request isn't waiting: a message may come twice, or late."""
        row = cls.objects.filter(pk=request_id)
        waiting = row.claimable(replica).filter(has_media=False) if text_only else row.claimable(replica)
        return row.get() if waiting.update(status=Status.RUNNING, replica=replica, attempt=F("attempt") + 1) else None

    @transaction.atomic
    def attach(self, link: Link) -> bool:
        """Record what a URL gave, for every later attempt. False, letting it go, if this attempt shouldn't go on."""
        held = Link.objects.among([link]).held()
        if self._claimed().filter(cancel_requested=False).update(has_media=True):  # which also locks the row
            if not held.attach(self.pk):
                raise ApiError(NO_STORAGE)
            return True
        held.release()
        return False

    def accept(self, inputs: list[Input], checkpoint: str) -> bool:
        """Record what the engine is about to get, without any pixels. False if the attempt shouldn't go on."""
        self.inputs = inputs = [Input(item.prompt.outline(), item.params) for item in inputs]
        self.prompt_tokens = sum(len(item.prompt.token_ids) for item in inputs)
        row = self._claimed().filter(cancel_requested=False)
        started_at = self.started_at or timezone.now()
        return bool(
            row.update(inputs=inputs, checkpoint=checkpoint, prompt_tokens=self.prompt_tokens, started_at=started_at)
        )

    @transaction.atomic
    def finish(self, status: Status, error: Failure | None = None) -> bool:
        """Commit `output` and `first_token_at` as the result. False if the attempt has lost its claim."""
        choices = self.output or []
        results = {
            "output": self.output,
            "first_token_at": self.first_token_at,
            "finish_reason": (choices[0].finish_reason or "") if choices else "",
            "completion_tokens": sum(len(choice.token_ids) for choice in choices),
            "cached_tokens": self._count_cached(),
        }
        ended = bool(self._claimed().end(status, error, **results))
        if ended and self.has_media and error and error.status < 500:
            self.links.release()  # a refused request keeps no media
        return ended

    @transaction.atomic
    def rewind(self, sent: list[Choice], first_token_at: datetime | None) -> bool:
        """Have the next attempt carry on from what the client was sent. False if the request has ended.

        Afterwards `attempt` and `replica_id` are those of the last attempt, which has lost its claim.
        """
        row = self._row()
        if not (last := row.unfinished().select_for_update().values_list("attempt", "replica").first()):
            return False
        self.attempt, self.replica_id = last
        tokens = sum(len(choice.token_ids) for choice in sent)
        return bool(row.requeue(output=sent, completion_tokens=tokens, first_token_at=first_token_at))

    def ask_to_cancel(self, *, hung_up: bool = False) -> bool:
        """End it if it is waiting. True if it is running instead, as `attempt` on `replica_id`, which must end it."""
        row = self._row()
        left = {"listener": "", "idempotency_key": None} if hung_up else {}  # so that a repeat gets a whole answer
        row.unfinished().update(cancel_requested=True, **left)
        row.queued().end(Status.CANCELLED)
        if running := row.running().values_list("attempt", "replica").first():
            self.attempt, self.replica_id = running
        return running is not None

    @transaction.atomic
    def remove(self) -> None:
        self._row().update(cancel_requested=True)  # locks the row before its links, as every other change does
        self._row().only("pk").delete()

    def _count_cached(self) -> int:
        """A prompt's choices reuse each other's blocks, so the one that found the fewest tells what was cached."""
        if not self.inputs or not self.output:
            return 0
        n = self.inputs[0].params.n
        return sum(
            min(len(item.prompt.token_ids), *(choice.cached_tokens for choice in self.output[i * n : i * n + n]))
            for i, item in enumerate(self.inputs)
        )

    def _row(self) -> RequestQuerySet:
        return Request.objects.filter(pk=self.pk)

    def _claimed(self) -> RequestQuerySet:
        return self._row().running().filter(attempt=self.attempt)
