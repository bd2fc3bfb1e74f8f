"""The web application. However many streams are open, it has a fixed number of threads and database connections.

A view finds two things in its scope: the process's `relay`, and a `cleanup` stack that unwinds when the exchange is
over, whichever way it ended. A generator's `finally` can't promise that, since it may never be started.
"""

import asyncio
import warnings
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle
from typing import Any

from asgiref.sync import ThreadSensitiveContext
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.exception import convert_exception_to_response
from django.urls import get_resolver

from inference_site.api.wire import error_response
from inference_site.errors import ApiError, Failure
from inference_site.jobs.reaper import Reaper
from inference_site.jobs.relay import Relay

THREADS = 4  # for the API, and as many for the admin
ADMIN_PREFIXES = ("/admin/", "/static/")


class ApiHandler(ASGIHandler):
    """Django without middleware, each of which would cost a request two changes of thread."""

    def load_middleware(self, is_async: bool = False) -> None:
        self._view_middleware = self._template_response_middleware = self._exception_middleware = ()
        self._middleware_chain = convert_exception_to_response(self._get_response_async)  # type: ignore[attr-defined]


class Application:
    def __init__(self) -> None:
        # Both are WhiteNoise, serving small files with no collectstatic.
        warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")
        warnings.filterwarnings("ignore", "No directory at")
        get_resolver().url_patterns  # noqa: B018 (imports the views now, not during the first request)
        self.relay = Relay()
        self._api = ApiHandler(), _threads("api")
        self._admin = ASGIHandler(), _threads("admin")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with Reaper().running():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.relay.read()), group.create_task(self.relay.watch())]
                yield
                for task in tasks:
                    task.cancel()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        handler, threads = self._admin if scope["path"].startswith(ADMIN_PREFIXES) else self._api
        async with ThreadSensitiveContext(executor=next(threads)), AsyncExitStack() as cleanup:
            try:
                _check_size(int(dict(scope["headers"]).get(b"content-length", 0)))
                scope.update(relay=self.relay, cleanup=cleanup)
                await handler(scope, _bounded(receive), send)
            except ApiError as error:
                await handler.send_response(error_response(error.failure), send)


def _threads(name: str) -> Iterator[ThreadPoolExecutor]:
    return cycle([ThreadPoolExecutor(1, name) for _ in range(THREADS)])


def _bounded(receive: Any) -> Any:
    """Counts a body as it comes, since a chunked one declares no length."""
    size = 0

    async def receive_bounded() -> dict[str, Any]:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        _check_size(size)
        return message

    return receive_bounded


def _check_size(size: int) -> None:
    if size > settings.MAX_BODY_BYTES:
        message = f"The body is larger than this server's limit of {settings.MAX_BODY_BYTES} bytes."
        raise ApiError(Failure(413, "request_too_large", message))
