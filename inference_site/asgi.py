"""The web application. However many streams are open, it has a fixed number of threads and database connections.

A view finds these in its ASGI scope: the process's `relay`, `rpc`, `flights` and `tally`, its own `upload`, and a
`cleanup` stack that unwinds when the request is over, however it ended. A generator's `finally` can't promise that,
since the generator may never be started.
"""

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import cycle
from typing import Any

from asgiref.sync import ThreadSensitiveContext
from django import db
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse
from django.urls import get_resolver, is_valid_path

from inference_site.api.health import Health
from inference_site.api.http.concurrency import SingleFlight
from inference_site.api.http.handler import ApiHandler
from inference_site.api.http.headers import HeaderInjector
from inference_site.api.http.json_responses import error_response, explain, json_response
from inference_site.api.http.uploaders import RecentUploaders, Uploader, api_uploader, console_uploader
from inference_site.api.http.uploads import SMALL_BYTES, Upload, Uploads
from inference_site.batches import processor
from inference_site.common.errors import ApiError, Failure
from inference_site.common.periodic import periodic_task
from inference_site.common.threads import on_database_thread
from inference_site.jobs.delivery.relay import Relay
from inference_site.jobs.messaging.rpc import RpcClient
from inference_site.monitoring import reaper, retention
from inference_site.monitoring.api_errors import counting_errors
from inference_site.protocols.table import PARSED_ROUTES
from inference_site.usage.tally import Tally

THREADS = 4  # each for the API's reads, for its writes, which may wait for a lock or the disk, and for the admin
ADMIN_PREFIXES = ("/admin/", "/static/")
API_URLCONFS = ("inference_site.api.urls", "inference_site.automation.urls")


class Application:
    """The ASGI application. It sends a request to the admin's handler or the API's, each on a fixed thread."""

    def __init__(self) -> None:
        # Both are WhiteNoise, serving small files with no collectstatic.
        warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")
        warnings.filterwarnings("ignore", "No directory at")
        get_resolver().url_patterns  # noqa: B018 (imports the views now, not during the first request)
        self.relay = Relay()
        self._rpc = RpcClient()
        self._uploads = Uploads()
        self._recent = RecentUploaders()
        self._flights = SingleFlight()
        self._tally = Tally()
        self._api, self._admin = ApiHandler(), ASGIHandler()
        self._readers, self._writers, self._admin_threads = _threads("reader"), _threads("writer"), _threads("admin")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the process's periodic tasks and its relay while the context is open."""
        with (
            periodic_task("reaper", reaper.Reaper().reap, reaper.INTERVAL_SECONDS),
            periodic_task("sweeper", self._sweep, retention.INTERVAL_SECONDS),
            periodic_task(
                "batch processor",
                processor.BatchProcessor(after=processor.STANDBY).work,
                processor.STANDBY_INTERVAL_SECONDS,
            ),
        ):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.relay.read()), group.create_task(self.relay.watch())]
                yield
                for task in tasks:
                    task.cancel()
        with suppress(db.Error):
            await on_database_thread(self._tally.flush)

    def _sweep(self) -> None:
        """Writes the counts of errors, and removes what has expired. They share a thread, and so a connection."""
        try:
            self._tally.flush()
        finally:
            retention.sweep()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        scope["path"] = _without_root_path(scope["path"])
        if scope["path"].startswith(ADMIN_PREFIXES):
            await self._serve(self._admin, self._admin_threads, scope, receive, send)
        elif (injector := HeaderInjector(scope, send)).is_preflight:
            await injector.answer_preflight()
        elif scope["path"] == "/health":  # answered here, since every view waits for a thread
            await self._api.send_response(json_response(Health("ok")), injector)
        else:
            threads = self._readers if scope["method"] in ("GET", "HEAD") else self._writers
            with counting_errors(self._tally):
                await self._serve(self._api, threads, scope, receive, injector)

    async def _serve(
        self, handler: ASGIHandler, threads: Iterator[ThreadPoolExecutor], scope: Any, receive: Any, send: Any
    ) -> None:
        """Runs one request through a handler, with its blocking work on the next of these threads."""
        async with ThreadSensitiveContext(executor=next(threads)), AsyncExitStack() as cleanup:
            upload = Upload(self._uploads, scope, receive)
            cleanup.callback(upload.close)
            cleanup.callback(upload.release)
            scope.update(relay=self.relay, rpc=self._rpc, flights=self._flights, tally=self._tally)
            scope.update(upload=upload, cleanup=cleanup)
            try:
                await self._authenticate(scope, upload)
                await handler(scope, upload.receive, send)
            except (ApiError, db.Error) as error:
                await handler.send_response(_refusal(explain(error), scope), send)

    async def _authenticate(self, scope: Any, upload: Upload) -> None:
        """Finds who sends the body, if there is one. Its view authenticates again once the body has arrived."""
        headers = {name: value.decode("latin1") for name, value in scope["headers"]}
        if not (size := int(headers.get(b"content-length", 0))) and b"transfer-encoding" not in headers:
            return
        if scope["path"].startswith(ADMIN_PREFIXES):
            cookies = "; ".join(value.decode("latin1") for name, value in scope["headers"] if name == b"cookie")
            uploader = await self._look_up(console_uploader, cookies, scope["client"][0] if scope["client"] else "")
        else:
            is_small = scope["path"] in PARSED_ROUTES and b"transfer-encoding" not in headers and size <= SMALL_BYTES
            given = [headers.get(name, "") for name in (b"authorization", b"x-api-key")]
            uploader = await self._api_uploader(given, is_small=is_small)
        upload.begin(uploader, size)

    async def _api_uploader(self, credentials: list[str], *, is_small: bool) -> Uploader:
        """Looks a key up, unless it is recent and sends a small generation, which the server has buffered anyway."""
        if not (is_small and (uploader := self._recent.get(credentials))):
            uploader = await self._look_up(api_uploader, *credentials)
            self._recent.add(credentials, uploader)
        return uploader

    async def _look_up(self, find: Callable[..., Uploader], *credentials: str) -> Uploader:
        """Calls `find` on a reader thread, once for all concurrent requests that have the same credentials."""

        async def query() -> Uploader:
            async with ThreadSensitiveContext(executor=next(self._readers)):
                return await on_database_thread(find, *credentials)

        return await self._flights.run((find, *credentials), query)


def _refusal(failure: Failure, scope: Any) -> HttpResponse:
    """Returns an error that came before any view: a sentence for a console's page, and otherwise the API's JSON."""
    if scope["path"].startswith(ADMIN_PREFIXES) and b"text/html" in dict(scope["headers"]).get(b"accept", b""):
        return HttpResponse(failure.message, "text/plain; charset=utf-8", failure.status)
    return error_response(failure, scope["path"])


def _without_root_path(path: str) -> str:
    """Strips the prefix that a proxy has left before an API route. The console's links know no prefix."""
    if not settings.ROOT_PATH or not path.startswith(f"{settings.ROOT_PATH}/"):
        return path
    rest = path.removeprefix(settings.ROOT_PATH)
    is_route = rest == "/health" or any(is_valid_path(rest, urlconf) for urlconf in API_URLCONFS)
    return rest if is_route else path  # the prefix may also be how a route begins, as /api is


def _threads(name: str) -> Iterator[ThreadPoolExecutor]:
    """Returns single-thread executors in rotation. Each has one database connection."""
    return cycle([ThreadPoolExecutor(1, name) for _ in range(THREADS)])
