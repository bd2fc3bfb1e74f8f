"""The table of batches. A batch's rows are ordinary requests, so they are claimed, recovered and counted as such.

Every change of state is conditional, so two processors that work on one batch at once waste time and break nothing.
"""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db import models, transaction
from django.db.models import Count, Exists, OuterRef, Q, Sum
from django.utils import timezone

from inference_site.accounts.models import NOT_ALLOWED, ApiKey
from inference_site.batches.lines import Problem
from inference_site.batches.trial import Report, Trial
from inference_site.common.errors import ApiError, Failure
from inference_site.fields import JSONText
from inference_site.files.models import File, Purpose
from inference_site.jobs.limits import check_budget
from inference_site.jobs.models import Request, RequestQuerySet, Status
from inference_site.jobs.queries import charge
from inference_site.media.models import Link

MAX_UNFINISHED = 1000  # of one key
LEASE = timedelta(seconds=8)
TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
TALLIED = (Status.RUNNING, Status.COMPLETED, Status.FAILED, Status.CANCELLED)  # each is an attribute of a batch
NO_INPUT = Failure(
    400, "invalid_value", 'input_file_id must name a file of this key with the purpose "batch".', "input_file_id"
)
TOO_MANY = Failure(429, "too_many_batches", f"This key has {MAX_UNFINISHED} unfinished batches. Wait for one to end.")


class BatchStatus(models.TextChoices):
    """Where a batch stands, in OpenAI's words. The last four are final."""

    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


CANCELLABLE = (BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS)


def new_batch_id() -> str:
    return f"batch_{secrets.token_hex(16)}"


def _rows() -> RequestQuerySet:
    return Request.objects.filter(batch=OuterRef("pk"))


class BatchQuerySet(models.QuerySet["Batch"]):
    """Selects batches by the work that they need."""

    def in_progress(self) -> "BatchQuerySet":
        return self.filter(status=BatchStatus.IN_PROGRESS)

    def waiting_for(self, model_id: int | None) -> "BatchQuerySet":
        """Selects those that have queued rows for this model. None stands for a model that was deleted."""
        return self.in_progress().filter(Exists(_rows().queued().filter(model=model_id, quarantined=False)))

    def over(self, now: datetime) -> "BatchQuerySet":
        """Selects those in progress that have expired, or have no unfinished row."""
        return self.in_progress().filter(Q(expires_at__lte=now) | ~Exists(_rows().unfinished()))

    def due(self, since: datetime) -> "BatchQuerySet":
        """Selects those that have been waiting for a batch processor since then or longer."""
        stages = (BatchStatus.VALIDATING, BatchStatus.FINALIZING, BatchStatus.CANCELLING)
        return self.filter(status__in=stages, due_at__lte=since)


class Batch(models.Model):
    """One run of a file of requests, with its progress and its result files."""

    id = models.CharField(primary_key=True, max_length=48, default=new_batch_id)
    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="batches", db_index=False)
    status = models.CharField(max_length=16, choices=BatchStatus, default=BatchStatus.VALIDATING)
    endpoint = models.CharField(max_length=64)
    completion_window = models.CharField(max_length=16)
    model_name = models.CharField("model", max_length=1024, blank=True)  # of its first row that can run
    metadata = JSONText(dict[str, str])
    errors = JSONText(list[Problem])  # the problems with its file

    # Plain ids, since a batch outlives its files. `source` keeps the input's bytes until they have become rows.
    input_file_id = models.CharField(max_length=48)
    output_file_id = models.CharField(max_length=48, null=True)
    error_file_id = models.CharField(max_length=48, null=True)
    source = models.ForeignKey(File, models.PROTECT, null=True, related_name="readers")
    output_life_seconds = models.IntegerField(null=True)
    store = models.BooleanField(default=True)  # False if its key stored no content when it was submitted
    retry_of = models.OneToOneField("self", models.SET_NULL, null=True, related_name="retry")  # so at most one runs
    trial = JSONText(Trial)  # if its file names stored requests, which its rows are copies of
    report = JSONText(Report)  # a trial's, in place of result files

    total = models.IntegerField("rows", default=0)  # how many are stored so far
    # These are written when it ends. Until then, `tally` counts the rows.
    completed = models.IntegerField(default=0)
    failed = models.IntegerField(default=0)
    cancelled = models.IntegerField(default=0)  # singly, or by the batch's end
    prompt_tokens = models.BigIntegerField(default=0)
    cached_tokens = models.BigIntegerField(default=0)
    completion_tokens = models.BigIntegerField(default=0)
    reasoning_tokens = models.BigIntegerField(default=0)

    created_at = models.DateTimeField("created", default=timezone.now)
    expires_at = models.DateTimeField("expires")
    in_progress_at = models.DateTimeField("started", null=True)
    finalizing_at = models.DateTimeField(null=True)
    cancelling_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField("finished", null=True)
    due_at = models.DateTimeField(default=timezone.now)  # until then, other batch processors leave it alone

    running = 0  # how many rows workers hold, once `tally` has counted them

    objects = BatchQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "batches"
        indexes = [
            models.Index(name="batch_by_status", fields=["status"]),
            models.Index(name="batch_by_key", fields=["key", "created_at"]),
            models.Index(name="batch_by_end", fields=["finished_at"]),
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def finished(self) -> bool:
        return self.finished_at is not None

    @property
    def cancellable(self) -> bool:
        return self.status in CANCELLABLE

    @property
    def unanswered(self) -> int:
        """How many rows have ended with no answer, which OpenAI's API calls failed."""
        return self.failed + self.cancelled

    @property
    def left(self) -> int:
        return self.total - self.completed - self.unanswered

    @property
    def state(self) -> str:
        """The status that operators see, in which a batch that answered nothing hasn't completed."""
        return "no answers" if self.status == BatchStatus.COMPLETED and not self.completed else self.status

    @property
    def requests(self) -> RequestQuerySet:
        return Request.objects.filter(batch=self.pk)

    def kept_file(self, file_id: str | None) -> File | None:
        """Returns its input, output or error file, unless there is none, or it has expired or was deleted."""
        return File.objects.owned_by(self.key_id).filter(pk=file_id).first()

    @transaction.atomic
    def submit(self, window: timedelta) -> None:
        """Stores the new batch, which expires once `window` has passed. Raises `ApiError`."""
        inputs = File.objects.owned_by(self.key_id).filter(purpose=Purpose.BATCH).select_for_update()
        if (source := inputs.named(self.input_file_id)) is None:
            raise ApiError(NO_INPUT)
        if Batch.objects.filter(key=self.key_id, finished_at=None).count() >= MAX_UNFINISHED:
            raise ApiError(TOO_MANY)
        check_budget(self.key)
        self.source, self.expires_at = source, self.created_at + window
        self.store = self.key.stores_content and source.store
        if not self.store:
            File.objects.filter(pk=source.pk).update(store=False)
        self.save(force_insert=True)

    @staticmethod
    def tally(batches: Sequence["Batch"]) -> None:
        """Brings these batches' counts of rows up to date, with one query that reads only an index."""
        if running := {batch.pk: batch for batch in batches if not batch.finished}:
            begun = Request.objects.filter(status__in=TALLIED, batch__in=list(running))
            for status, pk, count in begun.values_list("status", "batch").annotate(count=Count("*")):
                setattr(running[pk], status, count)

    def cancel(self) -> None:
        """Marks it as cancelling, unless it is already ending. A batch processor then stops its rows."""
        now = timezone.now()
        self._row().filter(status__in=CANCELLABLE).update(status=BatchStatus.CANCELLING, cancelling_at=now, due_at=now)

    def lease(self, *, renew: bool = False) -> bool:
        """Keeps other batch processors away for `LEASE`. Returns False if one holds it, unless this is a renewal."""
        now = timezone.now()
        row = self._row() if renew else self._row().filter(due_at__lte=now)
        return bool(row.update(due_at=now + LEASE))

    def release(self) -> None:
        """Ends the lease, so that any batch processor may take the batch."""
        self._row().update(due_at=timezone.now())

    def reject(self, problems: list[Problem]) -> None:
        """Fails it for these problems with its file, unless the file has already been read to its end."""
        now = timezone.now()
        if (
            self._row()
            .filter(source__isnull=False, total=0)
            .update(status=BatchStatus.FAILED, errors=problems, source=None, finished_at=now)
        ):
            self._drop_input()
            return
        # Its file was lost after some rows were stored. They never run.
        self._row().filter(source__isnull=False).update(
            status=BatchStatus.FINALIZING, errors=problems, source=None, finalizing_at=now, due_at=now
        )

    @transaction.atomic
    def add(self, rows: Sequence[Request], links: Mapping[str, Sequence[Link]]) -> bool:
        """Stores the next rows, which take over the held links to their media.

        Returns False if another batch processor stored them first.
        """
        name = self.model_name or next((row.alias or row.model_name for row in rows if row.model_id), "")
        unchanged = self._row().filter(source__isnull=False, total=self.total)
        if not unchanged.update(total=self.total + len(rows), model_name=name):
            return False
        for row in rows:
            row.store &= self.store
            row.team_id = self.key.team_id
            if row.model_id and not self.key.may_use(row.alias or row.model_name):
                row.status, row.error, row.finished_at = Status.FAILED, NOT_ALLOWED, timezone.now()
        Request.objects.bulk_create(rows)
        charge(Status.FAILED, (vars(row) for row in rows if row.error))
        for request_id, held in links.items():
            Link.attach(held, request_id)
        self.total, self.model_name = self.total + len(rows), name
        return True

    @transaction.atomic
    def start(self) -> None:
        """Lets go of its file, and lets workers claim its rows unless it was cancelled meanwhile."""
        now = timezone.now()
        self._row().update(source=None, due_at=now)
        if (team_id := ApiKey.objects.get(pk=self.key_id).team_id) != self.key.team_id:  # while the file was read
            self.requests.unfinished().update(team=team_id)
        self._row().filter(status=BatchStatus.VALIDATING).update(status=BatchStatus.IN_PROGRESS, in_progress_at=now)

    def finalize(self) -> None:
        """Marks it as ready for a batch processor to write its results."""
        now = timezone.now()
        self._row().in_progress().update(status=BatchStatus.FINALIZING, finalizing_at=now, due_at=now)

    def enforce_budget(self) -> None:
        """Fails the rows that are waiting, if its key's budget is spent."""
        try:
            check_budget(self.key)
        except ApiError as error:
            self.requests.queued().end(Status.FAILED, error.failure)

    def outcome(self) -> BatchStatus:
        """Returns its final status. None of its rows may be unfinished."""
        if self.errors:
            return BatchStatus.FAILED
        if self.cancelling_at:
            return BatchStatus.CANCELLED
        late = self.finalizing_at is not None and self.finalizing_at >= self.expires_at
        return (
            BatchStatus.EXPIRED
            if late and self.requests.filter(status=Status.CANCELLED).exists()
            else BatchStatus.COMPLETED
        )

    def finish(self, outcome: BatchStatus, output: File | None, errors: File | None) -> bool:
        """Ends it and publishes its result files, atomically. Returns False if another processor was first."""
        Batch.tally([self])
        results: dict[str, Any] = {
            **self.requests.aggregate(**{name: Sum(name, default=0) for name in TOKENS}),
            "completed": self.completed,
            "failed": self.total - self.completed - self.cancelled,
            "cancelled": self.cancelled,
            "output_file_id": output and output.pk,
            "error_file_id": errors and errors.pk,
        }
        with transaction.atomic():
            if not self._row().filter(finished_at=None).update(status=outcome, finished_at=timezone.now(), **results):
                return False
            for file in filter(None, (output, errors)):
                file.store = self.store
                file.publish(self.output_life_seconds)
            self._drop_input()
            while self.requests.filter(store=False, erased=False).erase():  # the files have delivered them
                pass
        return True

    def _drop_input(self) -> None:
        """Deletes the input of a batch that has ended and stores no content, unless another batch still needs it."""
        if not (self.store or Batch.objects.filter(finished_at=None, input_file_id=self.input_file_id).exists()):
            File.objects.filter(pk=self.input_file_id).discard()

    def _row(self) -> BatchQuerySet:
        return Batch.objects.filter(pk=self.pk)
