"""Sets of requests, and the changes of state that apply to a whole set. Each is conditional and atomic."""

import logging
import zlib
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec
from django.db import models, transaction
from django.db.models import Case, F, Func, Q, When
from django.utils import timezone

from inference_site.common.errors import INTERNAL, Failure
from inference_site.media.models import Link
from inference_site.registry.models import Replica
from inference_site.registry.names import ServedName, Target
from inference_site.usage.models import Charge
from inference_site.usage.stats import REFUSED

logger = logging.getLogger(__name__)

UNDECODABLE = (msgspec.DecodeError, zlib.error, RecursionError)
CONTENT = ("body", "spec", "inputs", "output", "pooled", "ignored_fields")  # the columns that tell of a client's text
END_ROWS = 900  # in one statement
PAYER = ("key_id", "team_id", "model_id", "model_name")  # what a charge copies from its requests
CHARGED = (*PAYER, "adapter", "prices", "batch_id", "prompt_tokens", "completion_tokens")
ERASE_ROWS = 5000  # in one go
UNDELIVERED_LIFE = timedelta(minutes=1)  # of content that wasn't to be stored, if its web process died


class Status(models.TextChoices):
    """Where a request stands. The last three are final."""

    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


Row = TypeVar("Row", bound=models.Model)  # `Request`, whose module imports this one
UNFINISHED = (Status.QUEUED, Status.RUNNING)


class Unindexed(Func):
    """Hides a column from SQLite's choice of index, since it keeps no statistics and would take any that fits."""

    template = "%(expressions)s"

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template="+%(expressions)s", **context)


def routed(served: ServedName, target: Target) -> dict[str, Any]:
    """Returns the columns of a request that say what is to answer it, and how its name has led there."""
    return {
        "alias": served.alias.name if served.alias else None,
        "on_fallback": target is served.fallback or None,
        "model_id": target.model.pk,
        "model_name": target.name,
        "adapter": target.adapter.located if target.adapter else None,
        "prices": target.model.prices,
    }


def outcome(status: Status, error: Failure | None) -> str:
    """Returns how a request's end is counted: as its status, unless it failed by its caller's fault."""
    return REFUSED if error and not error.is_ours else status.value


def ending(status: Status, error: Failure | None) -> dict[str, Any]:
    """Returns the changes that end an unfinished request. The caller charges for it, in the same transaction."""
    freed = {"idempotency_key": None} if error and error.is_ours else {}  # our fault, so a repeat deserves a new try
    return {"status": status, "error": error, "quarantined": False, "finished_at": timezone.now(), **freed}


def charge(status: Status, rows: Iterable[Mapping[str, Any]]) -> None:
    """Records the usage of requests that end with no worker. Each row has its `error` and the fields in `CHARGED`."""
    charges: dict[tuple[Any, ...], Charge] = {}
    for row in rows:
        shared = {name: row[name] for name in PAYER} | ({"model_id": None} if row["adapter"] else {})
        shared |= {"batched": row["batch_id"] is not None, "status": outcome(status, row["error"])}
        if (group := tuple(shared.values())) not in charges:
            charges[group] = Charge(**shared)
        charges[group].requests += 1
        charges[group].prompt_tokens += row["prompt_tokens"]
        charges[group].completion_tokens += row["completion_tokens"]
        if row["prices"]:
            charges[group].cost += row["prices"].cost(row["prompt_tokens"], 0, row["completion_tokens"])
    Charge.objects.bulk_create(charges.values())


class RequestQuerySet(models.QuerySet[Row]):
    """The manager of `Request`."""

    def queued(self) -> Self:
        return self.filter(status=Status.QUEUED)

    def running(self) -> Self:
        return self.filter(status=Status.RUNNING)

    def unfinished(self) -> Self:
        return self.filter(status__in=UNFINISHED)

    def single(self) -> Self:
        """Selects those that aren't rows of a batch. Only they go through Redis."""
        return self.filter(batch=None)

    def of_keys(self, *key_ids: int) -> Self:
        """Selects by key without the key's index, since a key may have millions of requests that are finished."""
        return self.alias(its_key=Unindexed("key")).filter(its_key__in=key_ids)

    def counted(self) -> models.QuerySet[Row, int]:
        """Selects one value, their number. It is `count` for a compiled query."""
        return self.values_list(Func(template="COUNT(*)", output_field=models.IntegerField()), flat=True)

    def claimable(self, model_id: int, *, quarantined: bool = False) -> Self:
        return self.queued().filter(model=model_id, quarantined=quarantined)

    def claimed(self, request_id: str, attempt: int) -> Self:
        """Selects a request only while this attempt holds its claim, which fences off the writes of any other."""
        return self.running().filter(pk=request_id, attempt=attempt)

    def to_claim(self) -> Self:
        """Selects and locks those that are queued. Requests that another worker is claiming are skipped."""
        return self.queued().select_for_update(skip_locked=True).defer("body")

    @transaction.atomic
    def claim(self, replica: Replica, count: int = 1) -> list[Row]:
        """Starts the next attempt of the first `count` of these requests that are queued, and returns them."""
        rows: list[Any] = self.to_claim()._read_or_fail(count)
        for row in rows:
            row.start_attempt(replica)
        return rows

    def _read_or_fail(self, count: int) -> list[Row]:
        """Loads the first `count`. One that can't be decoded fails instead, since no worker could run it."""
        try:
            return list(self[:count])
        except UNDECODABLE:
            rows: list[Row] = []
        for pk in self.values_list("pk", flat=True)[:count]:
            try:
                rows.append(self.get(pk=pk))
            except UNDECODABLE:
                logger.exception("%s failed, because its row can't be read.", pk)
                self._among([pk]).update(output=None)  # which its client or its batch would read next
                self._among([pk]).end(Status.FAILED, INTERNAL)
        return rows

    def orphaned(self) -> Self:
        """Selects those that are running on a replica that has ended."""
        return self.running().exclude(replica__in=Replica.objects.live())

    def due_for_erasing(self) -> Self:
        """Selects those that were sent with `store` false, and that no client will still read."""
        abandoned = Q(listener="") | Q(finished_at__lt=timezone.now() - UNDELIVERED_LIFE)
        return self.single().filter(abandoned, store=False, erased=False, finished_at__isnull=False)

    def requeue(self, **changes: Any) -> int:
        at = Case(When(batch=None, then=timezone.now()), default=F("queued_at"))  # a row keeps its turn in its batch
        return self.unfinished().update(status=Status.QUEUED, replica=None, queued_at=at, **changes)

    @transaction.atomic
    def end(self, status: Status, error: Failure | None = None) -> int:
        """Ends those that are unfinished, and charges for them. Returns how many there were."""
        rows = list(self.unfinished().select_for_update().values("pk", *CHARGED))
        for start in range(0, len(rows), END_ROWS):
            ids = [row["pk"] for row in rows[start : start + END_ROWS]]
            self._among(ids).update(**ending(status, error))
        charge(status, (row | {"error": error} for row in rows))
        return len(rows)

    @transaction.atomic
    def erase(self) -> int:
        """Removes the content and media of up to `ERASE_ROWS` of them. Returns how many."""
        ids = list(self.values_list("pk", flat=True)[:ERASE_ROWS])
        count = self._among(ids).update(erased=True, error=None, **dict.fromkeys(CONTENT))
        Link.objects.filter(request__in=ids).release()
        return count

    def _among(self, ids: Iterable[str]) -> Self:
        """Selects requests by id alone, without this set's filters."""
        return type(self)(self.model).filter(pk__in=list(ids))
