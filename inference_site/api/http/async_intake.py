"""Runs an `Intake` for a waiting client, on the upload threads.

So only as many large bodies are in memory as there are of those threads. The rest wait on disk.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import copy_context
from typing import IO

from django import db

from inference_site.common.threads import on_database_thread
from inference_site.media.models import Link
from inference_site.protocols.base import ApiProtocol, ParsedRequest
from inference_site.protocols.reading.intake import Intake


class AsyncIntake(Intake):
    """An `Intake` as an async context, which on exit releases the links that no stored request has taken over."""

    def __init__(self, key_id: int, threads: Executor, precheck: Callable[[str], None]) -> None:
        super().__init__(key_id, precheck)
        self._threads = threads
        self._work: Future[ParsedRequest] | None = None

    async def __aenter__(self) -> "AsyncIntake":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abandoned = True
        if self._work and not self._work.done():  # the client hung up
            await asyncio.gather(asyncio.wrap_future(self._work), return_exceptions=True)
        if self.links:
            with suppress(db.Error):  # the holds run out by themselves
                await on_database_thread(Link.objects.held(self.links).release)

    async def read_file(self, file: IO[bytes], protocol: ApiProtocol) -> ParsedRequest:
        """Reads a body from its file, as `read` does, on one of the upload threads."""
        self._work = self._threads.submit(copy_context().run, self._read, file, protocol)
        return await asyncio.wrap_future(self._work)

    def _read(self, file: IO[bytes], protocol: ApiProtocol) -> ParsedRequest:
        db.close_old_connections()
        file.seek(0)
        return self.read(file.read(), protocol)
