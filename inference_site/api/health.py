"""Probes for load balancers. They need no key, so they say what is missing and no more."""

from django.db import DatabaseError, InterfaceError
from django.http import HttpRequest, HttpResponse

from inference_site.api.wire import error_response, json_response
from inference_site.errors import NO_DATABASE, Failure
from inference_site.jobs.broker import broker
from inference_site.registry.models import ServedModel

NO_REDIS = Failure(503, "redis_unavailable", "The service can't reach Redis.")
NO_REPLICA = Failure(503, "model_unavailable", "A model has no ready replica.", "model")


async def health(request: HttpRequest) -> HttpResponse:
    return json_response({"status": "ok"})


def ready(request: HttpRequest) -> HttpResponse:
    try:
        if (name := request.GET.get("model")) is None:
            models: list[ServedModel | None] = list(ServedModel.objects.filter(enabled=True, serve_flags__isnull=False))
        else:
            models = [ServedModel.named(name)]
        if not all(model and model.is_ready() for model in models):
            return error_response(NO_REPLICA)
    except (DatabaseError, InterfaceError):
        return error_response(NO_DATABASE)
    return json_response({"status": "ready"}) if broker().is_up() else error_response(NO_REDIS)
