"""Answers a request for a route that doesn't exist, with advice only where the path shows what went wrong."""

from django.http import HttpRequest, HttpResponse
from django.urls import Resolver404, resolve
from django.views.decorators.csrf import csrf_exempt

from inference_site.api.http.json_responses import error_response
from inference_site.common.errors import Failure

OLLAMA = {  # its routes, each with ours for the same job
    "/api/chat": "/v1/chat/completions",
    "/api/generate": "/v1/completions",
    "/api/tags": "/v1/models",
    "/api/show": "/v1/models",
    "/api/ps": "/v1/models",
    "/api/version": "/health",
    **dict.fromkeys(("/api/pull", "/api/create", "/api/copy", "/api/delete"), "/api/models"),
    **dict.fromkeys(("/api/embed", "/api/embeddings"), "/v1/embeddings"),
    "/api/push": "",
}
MAX_SHOWN = 200  # characters of the path


@csrf_exempt
def unknown_route(request: HttpRequest) -> HttpResponse:
    path = request.path[:MAX_SHOWN]
    message = f"There is no route {request.method} {path!a}. {advice(path)}"
    return error_response(Failure(404, "unknown_route", message), path)


def advice(path: str) -> str:
    """Returns a sentence on the route that was probably meant, or else on where the routes are listed."""
    parts = [part for part in path.split("/") if part]
    given = 0
    while parts[given : given + 1] == ["v1"]:
        given += 1
    rest = "/" + "/".join(parts[given:])
    if rest in OLLAMA:
        ours = f" Here the route is {OLLAMA[rest]}." if OLLAMA[rest] else ""
        return f"That is Ollama's own API. Set the client to use OpenAI's, with a base URL that ends with /v1.{ours}"
    for wanted, meant in enumerate((rest, f"/v1{rest}")):
        if rest == "/" or not _exists(meant):
            continue
        if given < wanted:
            return f"The route is {meant!a}: add /v1 to the base URL."
        if given > 1:
            return f"The route is {meant!a}: this client adds /v1 itself, so leave it out of the base URL."
        return f"The route is {meant!a}."
    return "GET /docs lists the routes."


def _exists(path: str) -> bool:
    try:
        return resolve(path).func is not unknown_route
    except Resolver404:
        return False
