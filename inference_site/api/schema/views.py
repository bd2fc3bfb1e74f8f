"""The schema and a page to browse it. Neither needs a key, so neither says anything of this installation."""

from functools import cache
from importlib.metadata import version
from importlib.resources import files

from django.http import HttpRequest, HttpResponse

from inference_site.api.http.wire import json_response
from inference_site.api.schema.answers import ANSWERS
from inference_site.api.schema.bodies import BODIES
from inference_site.api.schema.routes import PATHS
from inference_site.api.schema.shapes import Schema

OWN_ORIGIN_ONLY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"


@cache
def document() -> Schema:
    about = "OpenAI's API, with vLLM's extensions. A null field means \"not set\", and an unknown one is ignored."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inference", "version": version("inference-site"), "description": about},
        "security": [{"key": []}],
        "paths": PATHS,
        "components": {"schemas": BODIES | ANSWERS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def schema(request: HttpRequest) -> HttpResponse:
    return json_response(document())


def page(request: HttpRequest) -> HttpResponse:
    html = files("inference_site.api").joinpath("templates/api/docs.html").read_bytes()
    return HttpResponse(html, headers={"Content-Security-Policy": OWN_ORIGIN_ONLY})
