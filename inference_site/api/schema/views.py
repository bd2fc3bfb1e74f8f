"""The schema and a page to browse it. Neither needs a key, so neither says anything of this installation."""

import re
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import msgspec
from django.http import HttpRequest, HttpResponse

from inference_site.api.http.json_responses import json_response
from inference_site.api.schema.routes import ROUTES
from inference_site.protocols.base import Json

OWN_ORIGIN_ONLY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"
KEY_HEADERS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@cache
def document() -> Json:
    """Returns the OpenAPI document, with a component for each struct that a route mentions."""
    paths: Json = {}
    schemas: Json = {}

    def describe(kind: Any) -> Json:
        (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        schemas.update(components)
        return schema

    for tag, operations in msgspec.to_builtins(ROUTES, enc_hook=describe).items():
        for route, operation in operations.items():
            method, path = route.split()
            for name in re.findall(r"\{(\w+)\}", path):
                operation["parameters"] += [{"name": name, "in": "path", "required": True, "schema": describe(str)}]
            paths.setdefault(path, {})[method.lower()] = {"tags": [tag], **operation}
    for fields in (schema.get("properties", {}) for schema in schemas.values()):
        for name, field in fields.items():
            if field.get("default") is not None:  # a null asks for the default
                fields[name] = {"anyOf": [field, {"type": "null"}], "default": field["default"]}
    about = "OpenAI's API, with vLLM's extensions. A null field means \"not set\", and an unknown one is ignored."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inference", "version": version("inference-site"), "description": about},
        "security": [{name: []} for name in KEY_HEADERS],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": KEY_HEADERS},
    }


def schema(request: HttpRequest) -> HttpResponse:
    return json_response(document())


def page(request: HttpRequest) -> HttpResponse:
    html = files("inference_site.api").joinpath("templates/api/docs.html").read_bytes()
    return HttpResponse(html, headers={"Content-Security-Policy": OWN_ORIGIN_ONLY})
