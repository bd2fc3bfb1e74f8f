"""Sends waiting requests where their alias leads now, when the model that they were given is down.

A running request is never moved, nor is a stream whose client has been told its model. A move is one conditional
UPDATE of queued rows, so any number of processes may do this at once. An idle call only reads an index.
"""

from typing import Any

from django.db.models import Q, QuerySet

from inference_site.db.compiled import compiled
from inference_site.jobs.models import Request
from inference_site.jobs.queries import routed_to
from inference_site.registry.models import ServedModel
from inference_site.registry.names import ServedName, Target, look_up

MOVED_ROWS = 900  # of a batch in one go, since each is written anew


def follow_aliases() -> bool:
    """Moves the requests that have a better place to wait. Returns True if there may be more rows to move."""
    more = False
    for model_id, alias in _waiting().all():
        served = look_up(alias)
        if served and served.alias and (target := _better_target(served, model_id)):
            waiting = Request.objects.queued().filter(model=model_id, alias=alias, quarantined=False)
            waiting.single().filter(Q(stream=False) | Q(fingerprint=None)).update(**routed_to(target))
            rows = list(waiting.filter(batch__isnull=False).values_list("pk", flat=True)[:MOVED_ROWS])
            more |= waiting.filter(pk__in=rows).update(**routed_to(target)) == MOVED_ROWS
    return more


def _better_target(served: ServedName, model_id: int | None) -> Target | None:
    """Returns where the requests that wait for this model should go, or None if they should stay."""
    target = served.choose()
    if target is None or target.model.pk == model_id:
        return None
    if served.fallback and served.fallback.model.pk == model_id:  # the alias's own model is back
        return target if target.is_up else None
    model = ServedModel.objects.filter(pk=model_id, enabled=True).first() if model_id else None
    if model is None or model.is_broken():
        return None if target.is_broken else target
    return target if target.is_up and not model.is_up() else None


@compiled
def _waiting() -> QuerySet[Request, tuple[Any, ...]]:
    return Request.objects.queued().filter(alias__isnull=False).values_list("model", "alias").distinct()
