"""The queries by which `Claims` finds work. Those that run for every request or few are compiled."""

from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Count, Q, QuerySet
from django.db.models.functions import Coalesce, Left

from engine.resources import FINGERPRINT_LENGTH
from engine.types import ModelInfo
from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.db.compiled import compiled
from inference_site.jobs.models import Request, RequestQuerySet
from inference_site.registry.models import Replica


class Summary(NamedTuple):
    """The columns of a waiting request that decide its turn."""

    pk: str
    key_id: int
    team_id: int | None
    batch_id: str | None
    has_media: bool
    created_at: datetime
    queued_at: datetime
    stream: bool
    fingerprint: str | None
    priority: int


def waiting_singles(model_id: int) -> RequestQuerySet:
    waiting = Request.objects.single().claimable(model_id).filter(cancel_requested=False)
    return waiting.order_by("priority", "created_at")


@compiled
def summaries(model_id: int) -> QuerySet[Request, tuple[Any, ...]]:
    return waiting_singles(model_id).values_list(*Summary._fields)


@compiled
def summary(request_id: str, model_id: int) -> QuerySet[Request, tuple[Any, ...]]:
    return waiting_singles(model_id).filter(pk=request_id).values_list(*Summary._fields)


@compiled
def offered(request_id: str, model_id: int, fingerprint: str) -> RequestQuerySet:
    """Locks a request to claim it, unless it is a stream that began under a model of another fingerprint."""
    ours = Q(stream=False) | Q(fingerprint=None) | Q(of_model=fingerprint)
    rows = waiting_singles(model_id).alias(of_model=Left("fingerprint", FINGERPRINT_LENGTH))  # without its adapter's
    return rows.filter(ours, pk=request_id).to_claim()


@compiled
def waiting_batches(model_id: int) -> QuerySet[Batch, tuple[int, int | None, str, int | None]]:
    """Selects each batch's key, its team, its id, and a budget if it is under one."""
    budget = Coalesce("key__monthly_tokens", "key__team__monthly_tokens")
    return Batch.objects.waiting_for(model_id).order_by("created_at").values_list("key", "key__team", "pk", budget)


@compiled
def budgeted_key(key_id: int) -> QuerySet[ApiKey, int]:
    return ApiKey.objects.budgeted().filter(pk=key_id).values_list("pk", flat=True)


@compiled
def other_replicas(model_id: int, replica_id: int, heard_since: datetime) -> QuerySet[Replica, tuple[int, ModelInfo]]:
    """Selects the model's other replicas that are ready."""
    return Replica.objects.ready(heard_since).filter(model=model_id).exclude(pk=replica_id).values_list("pk", "info")


@compiled
def running_by_replica() -> QuerySet[Request, tuple[int, int]]:
    return Request.objects.single().running().values_list("replica").annotate(count=Count("*"))
