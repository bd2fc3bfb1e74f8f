"""Sends waiting requests where their alias leads now, when the model that they were given is down.

A running request is never moved, nor is a stream whose client has been told its model. A move is one conditional
UPDATE of queued rows, so any number of processes may do this at once. An idle call only reads an index.
"""

from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from inference_site.db.compiled import compiled
from inference_site.jobs.models import Request
from inference_site.jobs.queries import routed
from inference_site.registry.models import ServedModel
from inference_site.registry.names import ServedName, Target, find_target, look_up

MOVED_ROWS = 900  # of a batch in one go, since each is written anew


class Route(NamedTuple):
    """The columns that say where a request waits, and how it came there."""

    model: int | None
    alias: str
    model_name: str
    on_fallback: bool | None


def follow_aliases() -> bool:
    """Moves the requests that have a better place to wait. Returns True if there may be more rows to move."""
    more = False
    for route in map(Route._make, _routes().all()):
        served = look_up(route.alias)
        if served and served.alias and (target := _better_target(served, route)):
            waiting, moved = (
                Request.objects.queued().filter(quarantined=False, **route._asdict()),
                routed(served, target),
            )
            waiting.single().filter(Q(stream=False) | Q(fingerprint=None)).update(**moved)
            rows = list(waiting.filter(batch__isnull=False).values_list("pk", flat=True)[:MOVED_ROWS])
            more |= waiting.filter(pk__in=rows).update(**moved) == MOVED_ROWS
    return more


def _better_target(served: ServedName, route: Route) -> Target | None:
    """Returns where the requests that wait on this route should go, or None if they should stay."""
    target = served.choose()
    if target is None or (target.model.pk, target.name) == (route.model, route.model_name):
        return None
    if route.on_fallback and target is served.target and target.is_up and not target.has_failed:
        return target
    model = ServedModel.objects.filter(pk=route.model, enabled=True).first() if route.model else None
    if model is None or model.is_broken():
        return None if target.is_broken else target
    named = find_target(route.model_name)  # an adapter can be down while its base is up
    is_up = named.is_up if named and named.model == model else model.is_up()
    return target if target.is_up and not is_up else None


@compiled
def _routes() -> QuerySet[Request, tuple[Any, ...]]:
    return Request.objects.queued().filter(alias__isnull=False).values_list(*Route._fields).distinct()
