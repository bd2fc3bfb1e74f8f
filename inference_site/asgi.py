"""The web application. However many streams are open, it has a fixed number of threads and database connections.

A view finds four things in its scope: the process's `relay` and `asker`, its own `upload`, and a `cleanup` stack that
unwinds when the exchange is over, whichever way it ended. A generator's `finally` can't promise that, since it may
never be started.
"""

import asyncio
import warnings
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle
from typing import IO, Any

from asgiref.sync import ThreadSensitiveContext
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.exception import convert_exception_to_response
from django.db import DatabaseError, InterfaceError
from django.urls import get_resolver

from inference_site import retention
from inference_site.api.headers import Stamp
from inference_site.api.uploads import Upload, Uploads
from inference_site.api.wire import error_response, explain
from inference_site.batches import clerk
from inference_site.errors import NO_STORAGE, ApiError
from inference_site.jobs import reaper
from inference_site.jobs.questions import Asker
from inference_site.jobs.relay import Relay
from inference_site.rounds import repeating

THREADS = 4  # for the API, and as many for the admin
ADMIN_PREFIXES = ("/admin/", "/static/")


class ApiHandler(ASGIHandler):
    """Django without middleware, each of which would cost a request two changes of thread."""

    def load_middleware(self, is_async: bool = False) -> None:
        self._view_middleware = self._template_response_middleware = self._exception_middleware = ()
        self._middleware_chain = convert_exception_to_response(self._get_response_async)  # type: ignore[attr-defined]

    async def read_body(self, receive: Any) -> IO[bytes]:
        try:
            return await super().read_body(receive)
        except OSError as error:  # a large body waits in a temporary file
            raise ApiError(NO_STORAGE) from error

    def create_request(self, scope: Any, body_file: IO[bytes]) -> Any:
        scope["upload"].file = body_file
        return super().create_request(scope, body_file)


class Application:
    def __init__(self) -> None:
        # Both are WhiteNoise, serving small files with no collectstatic.
        warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")
        warnings.filterwarnings("ignore", "No directory at")
        get_resolver().url_patterns  # noqa: B018 (imports the views now, not during the first request)
        self.relay = Relay()
        self._asker = Asker()
        self._uploads = Uploads()
        self._api = ApiHandler(), _threads("api")
        self._admin = ASGIHandler(), _threads("admin")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with (
            repeating("reaper", reaper.Reaper().reap, reaper.ROUND_SECONDS),
            repeating("sweeper", retention.sweep, retention.ROUND_SECONDS),
            repeating("clerk", clerk.Clerk(after=clerk.STANDBY).work, clerk.STANDBY_ROUND_SECONDS),
        ):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.relay.read()), group.create_task(self.relay.watch())]
                yield
                for task in tasks:
                    task.cancel()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["path"].startswith(ADMIN_PREFIXES):
            await self._serve(*self._admin, scope, receive, send)
        elif (stamp := Stamp(scope, send)).is_preflight:
            await stamp.allow()
        else:
            await self._serve(*self._api, scope, receive, stamp)

    async def _serve(
        self, handler: ASGIHandler, threads: Iterator[ThreadPoolExecutor], scope: Any, receive: Any, send: Any
    ) -> None:
        async with ThreadSensitiveContext(executor=next(threads)), AsyncExitStack() as cleanup:
            upload = Upload(self._uploads, scope, receive)
            cleanup.callback(upload.close)
            scope.update(relay=self.relay, asker=self._asker, upload=upload, cleanup=cleanup)
            try:
                await upload.begin()
                await handler(scope, upload.receive, send)
            except (ApiError, DatabaseError, InterfaceError) as error:
                await handler.send_response(error_response(explain(error)), send)


def _threads(name: str) -> Iterator[ThreadPoolExecutor]:
    return cycle([ThreadPoolExecutor(1, name) for _ in range(THREADS)])
