"""The playground. Its scripts call the API as any app would, with a token from here."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse

from engine.types import NEUTRAL, ModelInfo
from inference_site.accounts import console_keys
from inference_site.accounts.models import digest
from inference_site.console.pages import get_readable, page, require
from inference_site.console.transcript import media_url
from inference_site.jobs.models import Request
from inference_site.jobs.replay import repeatable_body
from inference_site.registry.models import ServedModel
from inference_site.registry.names import served_names

MOST_BYTES = settings.MAX_BODY_BYTES * 3 // 4  # of a file, once it is base64


def playground(request: HttpRequest) -> HttpResponse:
    """Renders the page for chats or the one for ranking, filled in from a stored request if the query names one."""
    usable = list(_usable())
    tasks = {name: info.task for name, _, info in usable if info and info.task != "generate"}
    models = {name: _chat_facts(model, info) for name, model, info in usable if name not in tasks}
    ranks = "rank" in request.GET or request.GET.get("model") in tasks or not models
    start: dict[str, Any] = {"body": {"model": request.GET.get("model")}, "media": []}
    if (request_id := request.GET.get("request", "")) and request_id.isprintable():
        row = get_readable(request, Request, request_id)
        media = {source: media_url(row, file) for source, file in row.links.by_source().items()}
        body = repeatable_body(row)
        if body.get("seed") is not None:
            body["seed"] = str(body["seed"])  # it may have more digits than JavaScript keeps
        if ranks := row.kind == "rerank":
            body |= {"query": row.spec.pooling.queries[0], "documents": row.spec.pooling.inputs}
        start = {"body": body, "media": [media.get(digest(part.source)) for part in row.spec.media]}
    setup = {"models": tasks if ranks else models, "most_bytes": MOST_BYTES, **start}
    template = "ranking" if ranks and tasks else "playground"
    return page(request, template, "Playground", setup=setup, ranks=ranks, has_both=bool(models and tasks))


def _usable() -> Iterator[tuple[str, ServedModel, ModelInfo | None]]:
    """Yields each name that can answer now or on demand, with its model: models, then adapters, then aliases."""
    known_info = cache(ServedModel.known_info)
    for name, served in served_names().items():
        target = served.choose() if name == served.name else None
        if target and (known_info(target.model) or target.model.on_demand):
            yield name, target.model, known_info(target.model)


def _chat_facts(model: ServedModel, info: ModelInfo | None) -> dict[str, Any]:
    """Returns what the page's script needs of a model. One that loads on demand has no `info` before its first load."""
    return {
        "media": info.media_limits if info else {},
        "defaults": (info.sampling_defaults if info else NEUTRAL) | model.sampling_defaults(),
        "context": info.max_model_len if info else model.max_model_len,
        "cap": info.max_new_tokens if info else None,
    }


def token(request: HttpRequest) -> HttpResponse:
    """Returns a short-lived token with which a page's script can call the API."""
    require(console_keys.may_call(request.user))
    return JsonResponse({"token": console_keys.issue_token(request)})
