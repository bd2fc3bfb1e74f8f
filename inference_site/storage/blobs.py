"""What every user of the file storage shares, be it a folder or a bucket: its failures, reads and downloads."""

import asyncio
import hashlib
import io
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files.storage import default_storage
from django.http import StreamingHttpResponse

from inference_site.common.errors import NO_STORAGE, ApiError, Failure

logger = logging.getLogger(__name__)

READ_BYTES = 2**18
DOWNLOAD_HEADERS = {
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


@contextmanager
def storing() -> Iterator[None]:
    """A full disk and a bucket that can't be reached are both a 503."""
    try:
        yield
    except (OSError, Boto3Error, BotoCoreError, ClientError) as error:
        logger.warning("The file storage can't be used: %s", error)
        raise ApiError(NO_STORAGE) from error


def open_stored(name: str, if_lost: Failure) -> IO[bytes]:
    with storing():
        try:
            return default_storage.open(name)
        except FileNotFoundError:
            logger.error("The stored file %s is missing. Do all machines share one storage?", name)
            raise ApiError(if_lost) from None


def open_verified(name: str, size: int, digest: str, if_lost: Failure) -> IO[bytes]:
    """Opens a file whose size and SHA-256 are known. Raises `ApiError` if it differs, now or while it is being read."""
    with storing(), ExitStack() as on_failure:
        stream = on_failure.enter_context(open_stored(name, if_lost))
        verified = _Verified(stream, name, size, digest, if_lost)
        while verified.read(READ_BYTES):
            pass
        verified.rewind()
        on_failure.pop_all()
    return io.BufferedReader(verified, READ_BYTES)


class _Verified(io.RawIOBase):
    """Hashes a stream as it is read, and withholds the last bytes of one that isn't what was stored."""

    def __init__(self, stream: IO[bytes], name: str, size: int, digest: str, if_lost: Failure) -> None:
        self._stream, self._name, self._size, self._digest, self._if_lost = stream, name, size, digest, if_lost
        self.rewind()

    def rewind(self) -> None:
        self._stream.seek(0)
        self._hash, self._left = hashlib.sha256(), self._size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        self._hash.update(chunk)
        self._left -= len(chunk)
        if (not chunk or self._left <= 0) and (self._hash.hexdigest() != self._digest or self._stream.read(1)):
            logger.error(
                "The stored file %s is damaged: it isn't the %d bytes that were stored.", self._name, self._size
            )
            raise ApiError(self._if_lost)
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._stream.close()
        super().close()


def remove_stored(name: str) -> bool:
    """False if it must be tried again later."""
    with suppress(ApiError), storing(), suppress(BlockingIOError):  # which is no failure: a backup is being taken
        default_storage.delete(name)
        return True
    return False


def download(stream: IO[bytes], size: int, content_type: str) -> StreamingHttpResponse:
    """A stranger chose the bytes, so no browser may take them for a page."""
    headers = {**DOWNLOAD_HEADERS, "Content-Length": str(size)}
    return StreamingHttpResponse(_chunks(stream), content_type=content_type, headers=headers)


async def _chunks(stream: IO[bytes]) -> AsyncIterator[bytes]:
    with stream:
        while chunk := await asyncio.to_thread(stream.read, READ_BYTES):
            yield chunk
