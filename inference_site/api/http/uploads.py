"""Receives bodies. Each has a known uploader, a largest size and a deadline, and is counted until it has been read.

Bytes are counted as they come, since a chunked body declares no length.
"""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from django.conf import settings

from inference_site.api.http.concurrency import KeyedSemaphores
from inference_site.api.http.uploaders import Uploader
from inference_site.common.errors import ApiError, Failure
from inference_site.protocols.reading.body import too_large, too_large_a_file, too_much_text
from inference_site.protocols.table import PARSED_ROUTES

FILE_ROUTE = "/v1/files"
FORM_BYTES = 2**16  # of a multipart form, beside its file
SMALL_BYTES = 2**16  # what the server buffers of any connection, so refusing such a body would save nothing
ANONYMOUS_BYTES = 2**20  # for all the bodies from one address that has no login
THREADS = 2
WAITING_BODIES = 20  # of the largest size
PAUSE_SECONDS = 30
SLOWEST_BYTES_PER_SECOND = 4096
BUSY = Failure(429, "uploads_busy", "Too many large bodies are arriving at once. Try again shortly.")
TOO_SLOW = Failure(
    408,
    "request_timeout",
    f"The body paused for {PAUSE_SECONDS} seconds, or came slower than {SLOWEST_BYTES_PER_SECOND} bytes a second.",
)


class Uploads:
    """The threads, permits and byte counts that all the bodies of one web process share."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(THREADS, "upload")
        self.file_threads = ThreadPoolExecutor(THREADS, "file")  # so that no chat waits for a large file to be stored
        self.permits = KeyedSemaphores()  # for generations on their way into the database
        self.slow_work_permits = KeyedSemaphores()
        self._waiting: Counter[Uploader] = Counter()  # bytes
        self._total = 0

    def count(self, uploader: Uploader, size: int) -> None:
        """Adds to the bytes that an uploader has waiting. A negative size takes them off again."""
        self._total += size
        self._waiting[uploader] += size
        if not self._waiting[uploader]:
            del self._waiting[uploader]

    def has_room(self, uploader: Uploader, size: int) -> bool:
        """Tells whether a body that has grown to this size may go on.

        An uploader may hold as much as is left free, so some is always left for the next, and may always send one body.
        """
        held = self._waiting[uploader]
        if uploader.anonymous:
            return held <= ANONYMOUS_BYTES
        return size <= SMALL_BYTES or held <= max(size, WAITING_BODIES * settings.MAX_BODY_BYTES - self._total)


class Upload:
    """One request's body, as it arrives. Everything but `file` belongs to the event loop.

    A generation's body is handed to its view only with one of its uploader's permits, which `release` gives back.
    """

    def __init__(self, uploads: Uploads, scope: Any, receive: Any) -> None:
        self.threads = uploads.file_threads if scope["path"] == FILE_ROUTE else uploads.threads
        self.file: IO[bytes]  # set once the whole body has arrived
        self.size = 0  # in bytes, until it is closed
        self._uploads = uploads
        self._route = scope["path"]
        self._receive = receive
        self._uploader: Uploader | None = None  # None if there is no body
        self._deadline: float | None = None  # None unless the body is arriving
        self._permit: asyncio.Semaphore | None = None

    def begin(self, uploader: Uploader, declared_size: int) -> None:
        """Starts the body's deadline. Raises `ApiError` if its declared size is too large."""
        self._uploader, self._deadline = uploader, time.monotonic() + PAUSE_SECONDS
        self._check_size(uploader, declared_size)

    async def receive(self) -> Any:
        """Wraps ASGI's `receive`. Raises `ApiError` if the body is too slow or too large, or there is no room."""
        if self._uploader is None or self._deadline is None:
            return await self._receive()
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                message = await self._receive()
        except TimeoutError:
            raise ApiError(TOO_SLOW) from None
        self._take(self._uploader, size := len(message.get("body", b"")))
        self._deadline = min(self._deadline + size / SLOWEST_BYTES_PER_SECOND, time.monotonic() + PAUSE_SECONDS)
        if not message.get("more_body"):
            self._deadline = None
            if self._route in PARSED_ROUTES:
                await (permit := self._uploads.permits.of(self._uploader)).acquire()
                self._permit = permit
        return message

    @property
    def slow_work_permit(self) -> asyncio.Semaphore:
        """The semaphore to hold during slow work, so that each uploader has only a few bodies in its queue."""
        return self._uploads.slow_work_permits.of((self._uploader, self._route))

    def release(self) -> None:
        """Gives the permit back, which lets the uploader's next generation in."""
        if self._permit:
            self._permit.release()
            self._permit = None

    def close(self) -> None:
        """Frees the body, which a long stream would otherwise keep to its end."""
        if self._uploader:
            self._uploads.count(self._uploader, -self.size)
            self.size = 0
        if hasattr(self, "file"):
            self.file.close()

    def _take(self, uploader: Uploader, size: int) -> None:
        self._uploads.count(uploader, size)
        self.size += size
        self._check_size(uploader, self.size)
        if not self._uploads.has_room(uploader, self.size):
            raise ApiError(BUSY)

    def _check_size(self, uploader: Uploader, size: int) -> None:
        if uploader.anonymous and size > SMALL_BYTES:
            raise too_large(SMALL_BYTES, " for someone who isn't logged in")
        if self._route == FILE_ROUTE:
            if size > settings.MAX_FILE_BYTES + FORM_BYTES:
                raise too_large_a_file()
        elif self._route in PARSED_ROUTES and PARSED_ROUTES[self._route].media:
            if size > settings.MAX_BODY_BYTES:
                raise too_large(settings.MAX_BODY_BYTES)
        elif size > settings.MAX_TEXT_BYTES:
            raise too_much_text()
