"""Keeps bytes in the file storage in step with the row that names them. Uploaded files and media are both built on it.

Whatever dies, every stored name has a row, and every row that clients can find has its bytes:

1. The row is saved as a draft, which clients can't find, and which a sweep removes if it isn't published in time.
2. `Blob.write` stores the bytes. The model's own `publish` then lists the row.
3. Once nothing needs the row, `sweep` unlists it, removes the bytes, and only then deletes it.

No name is used twice, so a removal never takes the bytes of a new upload. No transaction waits for the storage.
"""

import asyncio
import hashlib
import io
import logging
import operator
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import IO, Any

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files.storage import default_storage
from django.db import models
from django.http import StreamingHttpResponse

from inference_site.common.errors import NO_STORAGE, ApiError

logger = logging.getLogger(__name__)

READ_BYTES = 2**18
RETRY = timedelta(minutes=10)  # after a removal that failed
# A client chose the bytes, so no browser may take them for a page.
DOWNLOAD_HEADERS = {
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turns a failure of the disk or the bucket into an `ApiError` with a 503."""
    try:
        yield
    except (OSError, Boto3Error, BotoCoreError, ClientError) as error:
        logger.warning("The file storage can't be used: %s", error)
        raise ApiError(NO_STORAGE) from error


class Blob(models.Model):
    """A row that names bytes in the file storage.

    A model supplies the four attributes below, as columns or as properties, and says how its rows are unlisted.
    """

    name: Any  # in the storage
    sha256: Any
    mime_type: Any
    lost: Any  # the `Failure` that a reader gets if the bytes are missing or damaged
    size = models.BigIntegerField()

    class Meta:
        abstract = True

    @abstractmethod
    def unlist_if_unused(self) -> bool:
        """Hides the row for good and returns True, unless something still needs its bytes."""

    @abstractmethod
    def sweep_after(self, delay: timedelta) -> None:
        """Makes this unlisted row due for a sweep once `delay` has passed."""

    def forget(self) -> None:
        """Deletes the row, whose bytes have been removed."""
        self.delete()

    def write(self, content: IO[bytes], run: Callable[..., Any] = operator.call) -> None:
        """Stores the bytes of this saved draft. If that fails, leaves it to the next sweep and raises `ApiError`.

        `run(function, *args)` makes each query, for a process that has one thread for the database.
        """
        try:
            with storage_errors():
                default_storage.save(self.name, content)
        except ApiError:
            run(self.sweep_after, timedelta())
            raise

    def open(self) -> IO[bytes]:
        """Opens the bytes, once it has checked them whole against their size and SHA-256.

        They are checked again as they are read, so both this and a later read can raise `ApiError`.
        """
        with storage_errors(), ExitStack() as on_failure:
            try:
                reader = _VerifyingReader(on_failure.enter_context(default_storage.open(self.name)), self)
            except FileNotFoundError:
                logger.error("The stored file %s is missing. Do all machines share one storage?", self.name)
                raise ApiError(self.lost) from None
            while reader.read(READ_BYTES):
                pass
            reader.rewind()
            on_failure.pop_all()
        return io.BufferedReader(reader, READ_BYTES)

    def read(self) -> bytes:
        """Returns all the bytes, verified. Raises `ApiError`."""
        with self.open() as stream:
            return stream.read()

    def download(self) -> StreamingHttpResponse:
        """Returns a response that streams the verified bytes as an attachment. Raises `ApiError`."""
        headers = {**DOWNLOAD_HEADERS, "Content-Length": str(self.size)}
        return StreamingHttpResponse(read_chunks(self.open()), content_type=self.mime_type, headers=headers)

    def remove_bytes(self) -> bool:
        """Removes the bytes from the storage. Returns False if that must be tried again later."""
        # A `BlockingIOError` is no failure to log: a backup is running.
        with suppress(ApiError), storage_errors(), suppress(BlockingIOError):
            default_storage.delete(self.name)
            return True
        return False


def sweep(due: Iterable[Blob]) -> None:
    """Removes those of these blobs that nothing needs. Any number of processes may do so at once."""
    for blob in due:
        if not blob.unlist_if_unused():
            continue
        if not blob.remove_bytes():
            blob.sweep_after(RETRY)
            return  # each further failure might take a timeout
        blob.forget()


class _VerifyingReader(io.RawIOBase):
    """Hashes a stream as it is read, and withholds the last bytes of one that isn't what was stored."""

    def __init__(self, stream: IO[bytes], blob: Blob) -> None:
        self._stream, self._blob = stream, blob
        self.rewind()

    def rewind(self) -> None:
        self._stream.seek(0)
        self._hash, self._left = hashlib.sha256(), self._blob.size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with storage_errors():
            chunk, blob = self._stream.read(len(buffer)), self._blob
            self._hash.update(chunk)
            self._left -= len(chunk)
            if (not chunk or self._left <= 0) and (self._hash.hexdigest() != blob.sha256 or self._stream.read(1)):
                logger.error("The stored file %s is damaged: it isn't the %d bytes written.", blob.name, blob.size)
                raise ApiError(blob.lost)
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._stream.close()
        super().close()


async def read_chunks(stream: IO[bytes]) -> AsyncIterator[bytes]:
    """Yields a file for a response, and closes it."""
    with stream:
        while chunk := await asyncio.to_thread(stream.read, READ_BYTES):
            yield chunk
