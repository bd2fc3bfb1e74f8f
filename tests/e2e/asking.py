"""Asks the service, and holds both the body and what comes back to its own OpenAPI schema."""

import json
from functools import cache

from jsonschema import Draft202012Validator

from inference_site.api.schema.views import document
from tests.e2e.service import events

CHAT = ("/v1/chat/completions", "ChatRequest", "ChatCompletion")
TEXT = ("/v1/completions", "CompletionRequest", "Completion")
CHECKED_CHUNKS = 5  # at each end of a stream


@cache
def validator(name):
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": document()["components"]})


def fitting(name, value):
    validator(name).validate(value)
    return value


def answer(service, body):
    route, takes, gives = CHAT if "messages" in body else TEXT
    response = service.http.post(route, json=body)
    assert response.status_code == 200, response.text
    fitting(takes, json.loads(response.request.content))
    return fitting(gives, response.json())


def stream(service, body, **options):
    route, _, gives = CHAT if "messages" in body else TEXT
    with service.http.stream("POST", route, json={**body, "stream": True, "stream_options": options}) as response:
        assert response.headers["content-type"] == "text/event-stream"
        *chunks, last = events(response)
    assert last == "[DONE]"
    for chunk in chunks[:CHECKED_CHUNKS] + chunks[-CHECKED_CHUNKS:]:
        fitting(f"{gives}Chunk", chunk)
    return chunks
