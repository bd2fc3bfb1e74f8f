"""Probes for load balancers. They need no key, so they say what is missing and no more."""

import asyncio
from typing import Literal, cast

from django import db
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse

from inference_site.api.http.json_responses import error_response, json_response
from inference_site.common.errors import NO_DATABASE, Failure
from inference_site.common.threads import on_database_thread
from inference_site.jobs.messaging.broker import broker
from inference_site.protocols.rendering import Response
from inference_site.registry.models import ServedModel
from inference_site.registry.names import look_up

NO_REPLICA = Failure(503, "model_unavailable", "A model has no ready replica.", "model")


class Health(Response):
    """The answer of a probe that passed."""

    status: Literal["ok", "ready"]


async def ready(request: HttpRequest) -> HttpResponse:
    """Says whether requests can be served. Redis is checked first, since no replica gets ready without it."""
    flights = cast(ASGIRequest, request).scope["flights"]
    if problem := await flights.run("redis", lambda: asyncio.to_thread(broker().problem)):
        return error_response(Failure(503, "redis_unavailable", problem))
    try:
        has_replicas = await on_database_thread(_has_replicas, request.GET.get("model"))
    except db.Error:
        return error_response(NO_DATABASE)
    return json_response(Health("ready")) if has_replicas else error_response(NO_REPLICA)


def _has_replicas(name: str | None) -> bool:
    if name is None:
        return all(model.is_up() for model in ServedModel.objects.filter(enabled=True, serve_flags__isnull=False))
    return bool((served := look_up(name)) and (target := served.choose()) and target.is_up)
