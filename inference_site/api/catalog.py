"""OpenAI's Models API: the models that a key may name."""

from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal

from django.http import HttpResponse
from msgspec import UNSET, UnsetType
from rest_framework.request import Request
from rest_framework.views import APIView

from engine.types import ModelInfo, Task
from inference_site.api.http.auth import caller
from inference_site.api.http.clients import is_anthropics
from inference_site.api.http.json_responses import json_response
from inference_site.jobs.dispatch import find_name
from inference_site.protocols.fields import about
from inference_site.protocols.rendering import ApiObject, Count, UnixTime
from inference_site.registry.models import ServedModel
from inference_site.registry.names import ServedName, served_names

Status = Callable[[ServedModel | None], tuple[ModelInfo | None, bool]]


class ModelObject(ApiObject, tag="model"):
    """A served model, or an alias with the facts of the model that answers for it now. Most are known only once loaded.

    The fields from `type` on are Anthropic's, and come only to a client that sends the header `anthropic-version`.
    """

    id: str
    created: UnixTime
    owned_by: str
    parent: Annotated[str | None, about("The base model of a LoRA adapter.")]
    ready: bool
    task: Task | None
    dimensions: Annotated[Count | None, about("Of an embedding model's vectors.")]
    prompt_names: Annotated[list[str] | None, about("What an embedding request's prompt_name may be.")]
    max_model_len: Count | None
    input_modalities: list[Literal["text", "image", "video"]] | None
    media_limits: dict[str, Count] | None
    type: Literal["model"] | UnsetType = UNSET
    display_name: str | UnsetType = UNSET
    created_at: datetime | UnsetType = UNSET
    lifecycle: Literal["active"] | UnsetType = UNSET
    max_input_tokens: Count | UnsetType | None = UNSET


class ModelPage(ApiObject, tag="list"):
    data: list[ModelObject]


class ModelList(APIView):
    """Lists the enabled models that the caller may use, once for each of their names, and then adapters and aliases."""

    def get(self, request: Request) -> HttpResponse:
        key, names = caller(request), served_names()
        usable, status = {name: one for name, one in names.items() if key.may_use(one.name)}, cache(_status)
        return json_response(ModelPage([_model_object(request, one, name, status) for name, one in usable.items()]))


class ModelDetail(APIView):
    """Returns one model."""

    def get(self, request: Request, name: str) -> HttpResponse:
        return json_response(_model_object(request, find_name(name, caller(request)), name, _status))


def _status(model: ServedModel | None) -> tuple[ModelInfo | None, bool]:
    """Returns what is known of a model, and whether it is ready."""
    info = model.known_info() if model else None
    return info, bool(model and info and model.is_ready())


def _model_object(request: Request, served: ServedName, name: str, status: Status) -> ModelObject:
    model = target.model if (target := served.choose()) else None
    (info, is_ready), adapter = status(model), target.adapter if target else None
    named = served.alias or adapter or model
    assert named is not None
    limits: dict[Any, int] = {name: most for name, most in info.media_limits.items() if most} if info else {}
    shown = ModelObject(
        id=name,
        created=int(named.created_at.timestamp()),
        owned_by="inference-site",
        parent=model.name if model and adapter else None,
        ready=is_ready,
        task=info.task if info else None,
        dimensions=info.dimensions if info else None,
        prompt_names=list(info.prompts) if info else None,
        max_model_len=info.max_model_len if info else model.max_model_len if model else None,
        input_modalities=["text", *limits] if info else None,
        media_limits=limits if info else None,
    )
    if is_anthropics(request):
        shown.type, shown.display_name, shown.lifecycle = "model", name, "active"
        shown.created_at, shown.max_input_tokens = named.created_at, shown.max_model_len
    return shown
