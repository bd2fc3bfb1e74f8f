"""A request, from before it is queued until it is deleted. The row is the truth about it.

Every change of state is one conditional UPDATE, so a request ends exactly once. A worker's writes also name its
attempt, so one that has lost its claim changes nothing.
"""

from collections.abc import Callable, Collection
from copy import copy
from datetime import datetime
from typing import Any

from django.db import models, transaction
from django.db.models import Q
from django.utils import timezone
from msgspec.structs import replace

from engine.types import LoraAdapter
from inference_site.accounts.models import ApiKey, Team
from inference_site.common.errors import Failure
from inference_site.db.compiled import compiled, insert
from inference_site.fields import JSONText
from inference_site.jobs.charges import charge_for, count_cached
from inference_site.jobs.columns import CompressedJSON, Packed, compress
from inference_site.jobs.labels import Label, label_digests
from inference_site.jobs.pooling import Pooled
from inference_site.jobs.queries import UNFINISHED, RequestQuerySet, Status, ending, outcome, routed
from inference_site.jobs.shares import owner_of
from inference_site.jobs.spec import RequestSpec
from inference_site.jobs.values import ChoiceOutput, Input, StoredInputs, count_tokens
from inference_site.media.models import Link, LinkQuerySet
from inference_site.registry.adapters import AdapterSource
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.names import ServedName, Target
from inference_site.registry.prices import Prices

QUARANTINE_AT = 2  # deaths of engines that it was in. One is usually nobody's fault, and quarantine pauses all
MAX_CRASHES = 3  # of engines that it had to itself
FILTERED = ("status", "finish_reason", "model", "key", "batch")  # in one index, so that a filter reads no row in vain
LISTED_CHATS = Q(kind="chat", status=Status.COMPLETED, store=True, batch=None)
BY_ALIAS = Q(alias__isnull=False)
ROUTE = ("model", "alias", "model_name", "on_fallback")  # in one index, so that failover reads no row in vain
CRASHED = Failure(500, "engine_crashed", f"The engine died {MAX_CRASHES} times while it ran only this request.")


class Request(models.Model):
    """One request, sent by itself or as a row of a batch, with its state and its answer."""

    id = models.CharField(primary_key=True, max_length=48)
    kind = models.CharField(max_length=16)  # the protocol that it came by
    status = models.CharField(max_length=16, choices=Status, default=Status.QUEUED)
    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="requests", db_index=False)
    model = models.ForeignKey(ServedModel, models.SET_NULL, null=True, related_name="requests", db_index=False)
    model_name = models.CharField("model", max_length=1024)  # the one that answers, once it has been routed
    alias = models.CharField(max_length=1024, null=True)  # that it came by
    on_fallback = models.BooleanField(null=True)  # True if its alias's model was down, and otherwise None
    adapter = JSONText(AdapterSource)  # that `model_name` stood for, when it was accepted
    prices = JSONText(Prices)  # its model's, when it was accepted
    team = models.ForeignKey(Team, models.DO_NOTHING, null=True, related_name="+", db_constraint=False, db_index=False)
    batch = models.ForeignKey("batches.Batch", models.PROTECT, null=True, related_name="rows", db_index=False)
    line = models.IntegerField(null=True)  # in the batch's file, as an editor counts
    custom_id = JSONText(str)
    checkpoint = models.TextField(blank=True)  # the source and revision that answered
    fingerprint = models.CharField(max_length=64, null=True)  # of the files and settings that answered

    stream = models.BooleanField(default=False)
    background = models.BooleanField(default=False)
    priority = models.IntegerField(default=0)  # among its key's waiting requests, or its batch's; lower is earlier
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
    engine_deaths = models.IntegerField(default=0)  # that it was present at
    crashes = models.IntegerField(default=0)  # those of them at which it ran alone
    quarantined = models.BooleanField(default=False)  # its next attempt must have an engine to itself

    created_at = models.DateTimeField("created", default=timezone.now)
    queued_at = models.DateTimeField(default=timezone.now)  # for the next attempt
    started_at = models.DateTimeField("started", null=True)
    first_token_at = models.DateTimeField("first token", null=True)
    finished_at = models.DateTimeField("finished", null=True)

    prompt_tokens = models.IntegerField(default=0)
    cached_tokens = models.IntegerField(default=0)
    completion_tokens = models.IntegerField(default=0)
    reasoning_tokens = models.IntegerField(default=0)
    reserved_tokens = models.BigIntegerField(null=True)  # of its key's budget, while it runs
    finish_reason = models.CharField(max_length=16, blank=True)  # the first choice's `ending`

    error = JSONText(Failure)
    ignored_fields = JSONText(list[str])
    body = JSONText(dict[str, Any], erased_unless="store")  # as it was sent, for display and search
    spec = CompressedJSON(RequestSpec)  # None if the row is erased, or is a batch's line that couldn't be parsed
    inputs = CompressedJSON(StoredInputs)  # None until an attempt has built the prompts
    output = JSONText(list[ChoiceOutput])  # until the request ends: where the next attempt carries on from
    pooled = Packed(Pooled)  # the answer of a pooling request, which has neither `inputs` nor `output`

    scheduled_at: datetime | None = None  # when an engine first ran it. Only its worker knows: this isn't stored
    lora: LoraAdapter | None = None  # likewise: its adapter, as its worker has found it

    objects = RequestQuerySet.as_manager()

    class Meta:
        permissions = [("read_content", "Can read prompts and answers")]
        indexes = [
            models.Index(name="request_by_status", fields=["status", "batch", "model", "priority", "queued_at"]),
            models.Index(name="request_by_time", fields=["created_at", *FILTERED]),
            models.Index(name="request_by_key", fields=["key", "created_at"]),
            models.Index(name="chat_by_key", fields=["key", "created_at", "id"], condition=LISTED_CHATS),
            models.Index(name="chat_by_model", fields=["key", "model", "created_at", "id"], condition=LISTED_CHATS),
            models.Index(
                name="chat_by_alias", fields=["key", "alias", "created_at", "id"], condition=LISTED_CHATS & BY_ALIAS
            ),
            models.Index(name="request_by_alias", fields=["alias", "created_at"], condition=BY_ALIAS),
            models.Index(name="request_by_route", fields=["status", *ROUTE], condition=BY_ALIAS),
            models.Index(name="request_quarantined", fields=["model", "crashes"], condition=Q(quarantined=True)),
            models.Index(
                name="request_to_erase", fields=["finished_at"], condition=Q(store=False, erased=False, batch=None)
            ),
        ]
        constraints = [
            models.UniqueConstraint(
                name="request_once", fields=["key", "idempotency_key"], condition=Q(idempotency_key__isnull=False)
            ),
            models.UniqueConstraint(name="row_once", fields=["batch", "line"], condition=Q(batch__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def has_begun(self) -> bool:
        """Whether `output` holds any part of an answer."""
        return any(choice.token_ids or choice.finish_reason for choice in self.output or ())

    @property
    def is_stored(self) -> bool:
        """Whether other threads can see the row."""
        return not self._state.adding

    @property
    def is_awaited_by_batch(self) -> bool:
        return self.batch is not None and not self.batch.finished

    @property
    def links(self) -> LinkQuerySet:
        return Link.objects.filter(request=self.pk)

    @property
    def owner(self) -> int:
        return owner_of(self.key_id, self.team_id)

    @property
    def cost(self) -> float | None:
        """What its tokens have cost, or None if its model had no prices."""
        return self.prices and self.prices.cost(self.prompt_tokens, self.cached_tokens, self.completion_tokens)

    def route(self, served: ServedName, target: Target) -> None:
        """Records, before it is stored, what the name that it asked for has led to."""
        vars(self).update(routed(served, target))

    def read_route(self) -> None:
        """Brings its model up to date from its row, if that is still there."""
        vars(self).update(self._row().values("model_id", "model_name").first() or {})

    def insert(self, links: Collection[Link], admit: Callable[[], None]) -> None:
        """Stores the new request, which takes over the held links to its media. `admit` may refuse it first."""
        row = copy(self)
        row.spec = compress(self.spec)  # before the write lock is taken
        with transaction.atomic():
            admit()
            insert(row)
            Link.attach(links, self.pk)
            self._add_labels()
        self._state = row._state

    @transaction.atomic
    def set_metadata(self, metadata: dict[str, str]) -> None:
        """Replaces the metadata of a request that has ended, unless it has just been deleted."""
        self.spec = replace(self.spec, metadata=metadata)
        if self._row().filter(erased=False).update(spec=self.spec):
            self.labels.all().delete()
            self._add_labels()

    def start_attempt(self, replica: Replica) -> None:
        """Claims a row that this transaction has read with `to_claim`. In no other way does a request start to run."""
        self.status, self.replica, self.attempt = Status.RUNNING, replica, self.attempt + 1
        _by_id(self.pk).update(status=self.status, replica_id=replica.pk, attempt=self.attempt)

    @transaction.atomic
    def attach(self, link: Link) -> bool:
        """Records what a URL gave, for every later attempt. Returns False, and lets it go, if this one should stop."""
        if _claimed_and_wanted(self.pk, self.attempt).update(has_media=True):  # which also locks the row
            Link.attach([link], self.pk)
            return True
        Link.objects.held([link]).release()
        return False

    def record_inputs(self, inputs: list[Input], checkpoint: str, fingerprint: str = "") -> bool:
        """Records what the engine is about to get, without any pixels. Returns False if the attempt should stop.

        An answer that hasn't begun is stored as None, which says that only this attempt knows what its client was sent.
        """
        facts = {
            "inputs": StoredInputs.of(inputs, self.spec.params),
            "prompt_tokens": sum(len(item.prompt.token_ids) for item in inputs),
            "started_at": self.started_at or timezone.now(),
            "ignored_fields": self.ignored_fields,
            "checkpoint": checkpoint,
            "fingerprint": fingerprint,
        }
        progress = {"output": self.output if self.has_begun else None, "completion_tokens": count_tokens(self.output)}
        if accepted := _claimed_and_wanted(self.pk, self.attempt).update(**facts, **progress):
            vars(self).update(facts)
        return bool(accepted)

    def reserve(self, tokens: int | None) -> None:
        """Sets aside this much of its key's budget, for as long as it runs."""
        _claimed(self.pk, self.attempt).update(reserved_tokens=tokens)

    @transaction.atomic
    def finish(self, status: Status, error: Failure | None = None) -> bool:
        """Commits `output` and `first_token_at` as the result. Returns False if the attempt has lost its claim."""
        choices = self.output or []
        results = {
            "output": self.output,
            "first_token_at": self.first_token_at,
            "prompt_tokens": self.prompt_tokens,
            "finish_reason": (choices[0].ending or "") if choices else "",
            "completion_tokens": count_tokens(choices),
            "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices),
            "cached_tokens": count_cached(self),
        }
        if error and self.inputs and not choices:  # its prompts were built and then refused
            results |= {"inputs": self.inputs, "checkpoint": self.checkpoint}
        ended = bool(_claimed(self.pk, self.attempt).update(**ending(status, error), **results))
        if ended or not self._row().exists():  # deleting a request that is running doesn't make it free
            insert(charge_for(self, outcome(status, error)))
        if ended and self.has_media and error and not error.is_ours:
            self.links.release()  # a refused request keeps no media
        return ended

    def fail_without_result(self, error: Failure) -> bool:
        """Fails it with what its row holds, when its result can't be stored. Returns False if the claim is lost."""
        return bool(self._claimed().end(Status.FAILED, error))

    def requeue(self, **changes: Any) -> bool:
        """Queues it again, to resume from `output`. Returns False if the attempt has lost its claim."""
        changes |= {"completion_tokens": count_tokens(self.output), "first_token_at": self.first_token_at}
        return bool(self._claimed().requeue(output=self.output, **changes))

    @transaction.atomic
    def record_engine_death(self, *, alone: bool) -> bool:
        """Queues it again, or fails it if it keeps killing engines. Returns False if the attempt lost its claim."""
        deaths, crashes = self.engine_deaths + 1, self.crashes + alone
        if crashes < MAX_CRASHES:
            return self.requeue(engine_deaths=deaths, crashes=crashes, quarantined=deaths >= QUARANTINE_AT)
        for choice in self.output or ():
            choice.finish_reason = choice.finish_reason or "error"
        self._claimed().update(engine_deaths=deaths, crashes=crashes)
        return self.finish(Status.FAILED, CRASHED)

    @transaction.atomic
    def rewind(self, sent: list[ChoiceOutput], first_token_at: datetime | None) -> bool:
        """Has the next attempt resume from what the client was sent. Returns False if the request has ended.

        Afterwards `attempt` and `replica_id` are those of the last attempt, which has lost its claim.
        """
        row = self._row()
        if not (last := row.unfinished().select_for_update().values_list("attempt", "replica").first()):
            return False
        self.attempt, self.replica_id = last
        return bool(row.requeue(output=sent, completion_tokens=count_tokens(sent), first_token_at=first_token_at))

    def stream_to(self, listener: str) -> None:
        """Has later attempts stream to this web process, in place of any other."""
        self.listener, self.stream = listener, True
        self._row().unfinished().update(listener=listener, stream=True)

    def ask_to_cancel(self, *, hung_up: bool = False) -> bool:
        """Cancels it if it is queued. Returns True if it is running instead, as `attempt` on `replica_id`.

        That worker must then end it. A hang-up does nothing once another web process has taken the stream over.
        """
        row = self._row()
        left = {"listener": "", "idempotency_key": None} if hung_up else {}  # so that a repeat gets a whole answer
        ours = row.filter(listener=self.listener) if hung_up else row
        if not ours.unfinished().update(cancel_requested=True, **left):
            return False
        row.queued().end(Status.CANCELLED)
        if running := row.running().values_list("attempt", "replica").first():
            self.attempt, self.replica_id = running
        return running is not None

    @transaction.atomic
    def remove(self) -> None:
        self._row().update(cancel_requested=True)  # locks the row before its links, as every other change does
        self._row().only("pk").delete()

    def _add_labels(self) -> None:
        if self.store and self.spec and (digests := label_digests(self.spec.metadata)):
            copied = {"request_id": self.pk, "key_id": self.key_id, "created_at": self.created_at}
            Label.objects.bulk_create(Label(digest=digest, **copied) for digest in digests)

    def _row(self) -> RequestQuerySet:
        return Request.objects.filter(pk=self.pk)

    def _claimed(self) -> RequestQuerySet:
        return Request.objects.claimed(self.pk, self.attempt)


@compiled
def _by_id(request_id: str) -> RequestQuerySet:
    return Request.objects.filter(pk=request_id)


@compiled
def _claimed(request_id: str, attempt: int) -> RequestQuerySet:
    return Request.objects.claimed(request_id, attempt)


@compiled
def _claimed_and_wanted(request_id: str, attempt: int) -> RequestQuerySet:
    return Request.objects.claimed(request_id, attempt).filter(cancel_requested=False)
