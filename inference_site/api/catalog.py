"""The models that clients can name."""

from typing import Any

from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.views import APIView

from inference_site.api.http.auth import caller
from inference_site.api.http.wire import json_response
from inference_site.jobs.dispatch import find_model
from inference_site.registry.models import ServedModel


class ModelList(APIView):
    def get(self, request: Request) -> HttpResponse:
        key, models = caller(request), ServedModel.objects.filter(enabled=True).order_by("pk")
        return json_response(
            {"object": "list", "data": [_model_object(model) for model in models if key.may_use(model.name)]}
        )


class ModelDetail(APIView):
    def get(self, request: Request, name: str) -> HttpResponse:
        return json_response(_model_object(find_model(name, caller(request))))


def _model_object(model: ServedModel) -> dict[str, Any]:
    replica = model.replicas.ready().first()
    limits = {name: most for name, most in replica.info.media_limits.items() if most} if replica else {}
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.created_at.timestamp()),
        "owned_by": "inference-site",
        "ready": replica is not None,
        "max_model_len": replica.info.max_model_len if replica else model.max_model_len,
        "input_modalities": ["text", *limits] if replica else None,
        "media_limits": limits if replica else None,
    }
