"""Builds JSON responses, and turns whatever goes wrong in the API into an error object."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from django import db
from django.core.exceptions import SuspiciousOperation
from django.http import HttpResponse
from rest_framework.exceptions import APIException
from rest_framework.negotiation import BaseContentNegotiation

from engine.types import InvalidRequest
from inference_site.common.calls import current_call
from inference_site.common.errors import INTERNAL, NO_DATABASE, NO_QUOTA, ApiError, Failure
from inference_site.jobs.models import CRASHED
from inference_site.protocols.rendering import render_error
from inference_site.protocols.table import POST_ROUTES

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Stops OpenAI's SDKs from retrying a request that was cancelled, that kills engines, or whose key's budget is spent.
NO_RETRY = {"x-should-retry": "false"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    409: NO_RETRY,
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class AnyMediaType(BaseContentNegotiation):
    """Ignores the Accept header, since the body decides between JSON and a stream."""

    def select_renderer(self, request: Any, renderers: Any, format_suffix: str | None = None) -> tuple[Any, str]:
        return renderers[0], renderers[0].media_type


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> HttpResponse:
    body = msgspec.json.encode(content)
    headers = {"Content-Length": str(len(body)), "X-Content-Type-Options": "nosniff", **(headers or {})}
    return HttpResponse(body, content_type="application/json", status=status, headers=headers)


async def large_json_response(build: Callable[[T], Any], source: T) -> HttpResponse:
    """Returns `build(source)` as JSON, made on a spare thread, since an answer with logprobs can take seconds."""
    return await asyncio.to_thread(lambda: json_response(build(source)))


def error_response(failure: Failure, path: str = "") -> HttpResponse:
    """Returns the error in the format of the protocol at or above `path`, or in OpenAI's on any other route."""
    renders = (one.error for route, one in POST_ROUTES.items() if f"{path}/".startswith(f"{route}/"))
    render = next(renders, render_error)
    headers = NO_RETRY if failure == CRASHED or failure.code == NO_QUOTA else HEADERS.get(failure.status)
    return json_response(render(failure), failure.status, headers)


def explain(error: Exception) -> Failure:
    """Returns the `Failure` that a caller gets for an exception, and notes it for the metrics."""
    current_call().failure = failure = _failure_of(error)
    return failure


def _failure_of(error: Exception) -> Failure:
    """Returns an exception's `Failure`, and logs one that isn't the caller's doing."""
    match error:
        case ApiError():
            return error.failure
        case InvalidRequest():
            return Failure.of(error)
        case SuspiciousOperation():
            return Failure(400, "invalid_request", str(error))
        case APIException():
            return Failure(error.status_code, error.default_code, str(error.detail))
        case db.Error():
            logger.warning("A request couldn't use the database: %s", error)
            return NO_DATABASE
    logger.error("A request failed.", exc_info=error)
    return INTERNAL


def handle_exception(error: Exception, context: Any) -> HttpResponse:
    """Answers for a view that has raised. It is DRF's `EXCEPTION_HANDLER`."""
    return error_response(explain(error), context["request"].path)
