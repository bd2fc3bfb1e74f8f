"""Submits, cancels, deletes and resumes requests. Each changes the row first, and only then tells a worker."""

from collections import Counter
from collections.abc import Collection
from contextlib import nullcontext, suppress
from datetime import datetime

from django.conf import settings
from django.db import DatabaseError, IntegrityError
from django.db.models import Count, QuerySet
from django.utils import timezone

from engine.types import InvalidRequest
from inference_site.accounts.models import NOT_ALLOWED, ApiKey
from inference_site.common.calls import current_call
from inference_site.common.errors import ApiError, Failure
from inference_site.db.compiled import compiled
from inference_site.db.syncing import deferred_sync
from inference_site.jobs.limits import Admission
from inference_site.jobs.messaging.broker import broker
from inference_site.jobs.models import Request
from inference_site.jobs.queries import Unindexed
from inference_site.jobs.shares import has_slot, owner_of
from inference_site.jobs.spec import RequestSpec
from inference_site.jobs.values import AttemptId, ChoiceOutput, Follow
from inference_site.media import store
from inference_site.media.models import Link
from inference_site.registry.models import ServedModel
from inference_site.registry.names import ServedName, Target, look_up, served_names
from inference_site.registry.placements import PlacementStatus

BROKEN = Failure(503, "model_unavailable", "The model failed to load. The admin shows an operator why.", "model")
ALL_STOPPED = Failure(503, "model_unavailable", "The models that this alias leads to are stopped.", "model")
ONLY_GENERATES = Failure(400, "wrong_task", "This model is a LoRA adapter, which only generates text.", "model")
IN_A_BATCH = Failure(409, "batch_unfinished", "This request is a row of an unfinished batch. Cancel the batch first.")


def submit(request: Request, links: Collection[Link] = (), admission: Admission | None = None) -> Request:
    """Stores and queues a new request with the held links to its media, or returns the earlier one that it repeats.

    The row is on the disk when this returns. A worker starts during the wait for the disk, unless the request
    outlives its connection: one in the background could run though a failed sync refused it, and a repeat could be
    told of the row too soon.
    """
    if not request.key.stores_content:
        _store_no_content(request)
    if earlier := _repeated(request):
        return earlier
    served = find_name(request.model_name, request.key)
    request.route(served, target := choose_target(served, request.spec))
    request.team_id = request.key.team_id
    _require_room(target, request.key)
    try:
        with nullcontext() if request.idempotency_key or request.background else deferred_sync():
            request.insert(links, (admission or Admission(request.key)).admit)
            broker().enqueue(request.id, target.model.pk)
            if target.model.on_demand and not target.model.is_ready():
                broker().tell_nodes()
    except IntegrityError:  # a twin got in first, or the model was just deleted
        if earlier := _repeated(request):
            return earlier
        find_name(request.model_name)
        raise
    return request


def precheck(model_name: str, admission: Admission) -> None:
    """Raises the `ApiError` that `submit` would raise now, and uses up none of the key's allowance."""
    _require_room(choose_target(find_name(model_name, admission.key)), admission.key)
    admission.check()


def find_name(name: str, key: ApiKey | None = None) -> ServedName:
    """Returns what a name stands for, if `key` may use it. Raises `ApiError`."""
    if served := look_up(name):
        current_call().model_name = served.target.name if served.target else ""
        if key and not key.may_use(served.name):
            raise ApiError(NOT_ALLOWED)
        return served
    message = f"The model {name[:200]!r} isn't served here. GET /v1/models lists those that are."
    raise ApiError(Failure(404, "model_not_found", message, "model"))


def choose_target(served: ServedName, spec: RequestSpec | None = None) -> Target:
    """Returns what is to answer under a name. Raises `ApiError`.

    A candidate gets no call without a spec, such as a tokenizer's, and so no request with token ids either.
    """
    may_try_candidate = bool(served.candidate and spec and not spec.depends_on_tokenizer)
    if (target := served.choose(may_try_candidate=may_try_candidate)) is None:
        raise ApiError(ALL_STOPPED)
    current_call().model_name = target.name
    if target.adapter and spec and spec.pooling:
        raise ApiError(ONLY_GENERATES)
    return target


def only_model_name(key_id: int) -> str:
    """Returns the name of the one model that a key can use. Clients of vLLM, which serves one, may leave it out."""
    key = ApiKey.objects.get(pk=key_id)
    usable = [served for served in served_names().values() if key.may_use(served.name)]
    models = {served.name for served in usable if not (served.alias or (served.target and served.target.adapter))}
    names = list(
        models or {served.name for served in usable}
    )  # a new alias or adapter doesn't take a key's model from it
    if len(names) != 1:
        raise InvalidRequest(f"model must be given, since this key can use {len(names)}. See /v1/models.", "model")
    return names[0]


def call_for(model: ServedModel) -> bool:
    """Asks for an on-demand model to be loaded, for a call that stores no request. Returns whether to wait for that."""
    if not (model.row().filter(enabled=True).exists() and model.is_up()):
        return False
    PlacementStatus.record(model.pk, called_at=timezone.now())  # which also keeps a ready one from going just now
    if must_wait := not model.is_ready():
        broker().tell_nodes()
    return must_wait


def cancel(request: Request, *, hung_up: bool = False) -> None:
    if request.ask_to_cancel(hung_up=hung_up):
        _stop_attempt(request)


def delete(request: Request) -> None:
    """Cancels a request and removes it with its media. Raises `ApiError` for a row of an unfinished batch."""
    if request.is_awaited_by_batch:
        raise ApiError(IN_A_BATCH)
    cancel(request)
    request.remove()
    _sweep(request)


def erase(request: Request) -> None:
    """Removes a request's content and media, and keeps its row."""
    Request.objects.filter(pk=request.pk).erase()
    _sweep(request)


def rewind(request: Request, sent: list[ChoiceOutput], first_token_at: datetime | None) -> bool:
    """Queues a stream again, to resume from what its client was sent. Returns False if it has ended."""
    if not request.rewind(sent, first_token_at):
        return False
    _stop_attempt(request)
    assert request.model_id is not None
    broker().enqueue(request.id, request.model_id)
    return True


def ask_for_stream(request: Request) -> None:
    """Asks the worker that is running a request, if any, to send its listener the answer so far and from then on."""
    row = Request.objects.filter(pk=request.pk, listener=request.listener).running()
    for attempt, replica_id in row.values_list("attempt", "replica"):
        broker().tell_replica(replica_id, Follow(AttemptId(request.id, attempt), request.listener))


def _store_no_content(request: Request) -> None:
    """Has a new request erased once it is delivered. Refuses one whose answer would have to be kept for later."""
    for field, asked in (("background", request.background), ("Idempotency-Key", request.idempotency_key)):
        if asked:
            message = f"This key stores no content, and {field} needs the answer to be kept. Leave it out."
            raise ApiError(Failure(400, "unsupported_parameter", message, field))
    request.store = False


def _require_room(target: Target, key: ApiKey) -> None:
    """Raises `ApiError` unless the target can answer, and its queue has a slot for this key."""
    if target.is_broken:
        raise ApiError(BROKEN)
    model = target.model
    if (_queue_length(model.pk).first() or 0) >= settings.MAX_QUEUE:
        waiting = Request.objects.single().queued().filter(model=model)
        held: Counter[int] = Counter()
        for key_id, team_id, count in waiting.values_list(Unindexed("key"), "team").annotate(count=Count("*")):
            held[owner_of(key_id, team_id)] += count
        if not has_slot(held, owner := owner_of(key.pk, key.team_id), settings.MAX_QUEUE):
            whose = "this key's team" if key.team_id else "this key"
            message = f"The model's queue is full, with {held[owner]} requests of {whose}. Try again shortly."
            raise ApiError(Failure(429, "queue_full", message))


@compiled
def _queue_length(model_id: int) -> QuerySet[Request, int]:
    return Request.objects.single().queued().filter(model=model_id).counted()


def _sweep(request: Request) -> None:
    if request.has_media:
        with suppress(DatabaseError):  # the reaper sweeps too
            store.sweep()


def _stop_attempt(request: Request) -> None:
    if request.replica_id is not None:
        broker().tell_replica(request.replica_id, AttemptId(request.id, request.attempt))


def _repeated(request: Request) -> Request | None:
    """Returns the stored request that has the same idempotency key, if any. Raises `ApiError` if its body differs."""
    if request.idempotency_key is None:
        return None
    earlier = Request.objects.filter(key=request.key, idempotency_key=request.idempotency_key).first()
    if earlier and (earlier.kind, earlier.body) != (request.kind, request.body):
        message = "This Idempotency-Key was used with another body. Send a new key with a new request."
        raise ApiError(Failure(422, "idempotency_key_reused", message, "Idempotency-Key"))
    return earlier
