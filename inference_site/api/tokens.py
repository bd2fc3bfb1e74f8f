"""vLLM's /tokenize and /detokenize. This process has no tokenizer, so it checks the body and asks a worker."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import msgspec
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponse
from rest_framework.request import Request

from engine.types import InvalidRequest, Validator
from inference_site.accounts.models import ApiKey
from inference_site.api.http.auth import caller
from inference_site.api.http.views import AsyncView
from inference_site.api.http.wire import json_response
from inference_site.common.errors import ApiError
from inference_site.jobs import dispatch
from inference_site.jobs.rpc import BUSY, WAIT_SECONDS, Topic
from inference_site.protocols.body import read_body
from inference_site.protocols.fields import Fields
from inference_site.protocols.sources import read_detokenize, read_tokenize
from inference_site.registry.models import ServedModel

READERS: dict[Topic, Callable[[Fields], Any]] = {"tokenize": read_tokenize, "detokenize": read_detokenize}

_check = Validator(InvalidRequest)


class Tokens(AsyncView):
    topic: Topic = "tokenize"

    async def post(self, request: Request) -> HttpResponse:
        scope = cast(ASGIRequest, request).scope
        try:
            await asyncio.wait_for((turn := scope["upload"].turn).acquire(), WAIT_SECONDS)
        except TimeoutError:
            raise ApiError(BUSY) from None
        try:
            model, body = await sync_to_async(self._read)(request)
            return json_response(msgspec.Raw(await scope["asker"].ask(model.pk, self.topic, body)))
        finally:
            turn.release()

    def _read(self, request: Request) -> tuple[ServedModel, bytes]:
        fields = Fields(read_body(request.body))
        READERS[self.topic](fields)
        if (model := _find_model(fields.take("model"), caller(request))).is_broken():
            raise ApiError(dispatch.BROKEN)
        return model, request.body


def _find_model(name: Any, key: ApiKey) -> ServedModel:
    """Clients of vLLM, which serves one model, may leave its name out."""
    if name is None and len(models := list(ServedModel.objects.filter(enabled=True)[:2])) == 1:
        name = models[0].name
    if not isinstance(name, str) or not name:
        _check.refuse("model", name, "the name of a served model")
    return dispatch.find_model(name, key)
