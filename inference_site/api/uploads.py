"""Counts bodies as they come, since a chunked one declares no length.

Only a chat or a file with a good key may pass the limit on text, and the bytes past it that wait on disk have a limit
together.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from django.conf import settings

from inference_site.api.auth import find_key
from inference_site.api.body import too_large, too_large_a_file, too_much_text
from inference_site.errors import ApiError, Failure
from inference_site.jobs.threads import on_database_thread

MEDIA_ROUTE = "/v1/chat/completions"
FILE_ROUTE = "/v1/files"
FORM_BYTES = 2**16  # around a file
THREADS = 2
WAITING_BODIES = 10  # of the largest size
BUSY = Failure(429, "uploads_busy", "Too many large bodies are arriving at once. Try again shortly.")


class Uploads:
    """What the large bodies of one web process share."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(THREADS, "upload")
        self.file_threads = ThreadPoolExecutor(THREADS, "file")  # so that no chat waits for a large file to be stored
        self.waiting_bytes = 0


class Upload:
    """One request's body. Everything but `file` belongs to the event loop."""

    def __init__(self, uploads: Uploads, scope: Any, receive: Any) -> None:
        self.threads = uploads.file_threads if scope["path"] == FILE_ROUTE else uploads.threads
        self.file: IO[bytes]  # once it has all come
        self.size = 0
        self._uploads = uploads
        self._headers = dict(scope["headers"])
        self._route = scope["path"]
        self._receive = receive
        self._authenticated = False
        self._counted = 0

    async def begin(self) -> None:
        await self._check(int(self._headers.get(b"content-length", 0)))

    async def receive(self) -> Any:
        message = await self._receive()
        if chunk := message.get("body"):
            self.size += len(chunk)
            await self._check(self.size)
            self._count(max(0, self.size - settings.MAX_TEXT_BYTES))
            room = max(WAITING_BODIES * settings.MAX_BODY_BYTES, self._counted)
            if self._counted and self._uploads.waiting_bytes > room:
                raise ApiError(BUSY)
        return message

    def close(self) -> None:
        """Frees the body, which a long stream would otherwise keep to its end."""
        self._count(0)
        if hasattr(self, "file"):
            self.file.close()

    async def _check(self, size: int) -> None:
        if size <= settings.MAX_TEXT_BYTES:
            return
        if self._route not in (MEDIA_ROUTE, FILE_ROUTE):
            raise too_much_text()
        if self._route == MEDIA_ROUTE and size > settings.MAX_BODY_BYTES:
            raise too_large(settings.MAX_BODY_BYTES)
        if self._route == FILE_ROUTE and size > settings.MAX_FILE_BYTES + FORM_BYTES:
            raise too_large_a_file()
        if not self._authenticated:
            await on_database_thread(find_key, self._headers.get(b"authorization", b"").decode("latin1"))
            self._authenticated = True

    def _count(self, size: int) -> None:
        self._uploads.waiting_bytes += size - self._counted
        self._counted = size
