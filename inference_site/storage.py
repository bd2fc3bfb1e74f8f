"""What every user of the file storage shares, be it a folder or a bucket: its failures, and downloads from it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import IO

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files.storage import default_storage
from django.http import StreamingHttpResponse

from inference_site.errors import NO_STORAGE, ApiError, Failure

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


def remove_stored(name: str) -> bool:
    """False if it must be tried again later."""
    try:
        with storing():
            default_storage.delete(name)
    except ApiError:
        return False
    return True


def download(stream: IO[bytes], size: int, content_type: str) -> StreamingHttpResponse:
    """A stranger chose the bytes, so no browser may take them for a page."""
    headers = {**DOWNLOAD_HEADERS, "Content-Length": str(size)}
    return StreamingHttpResponse(_chunks(stream), content_type=content_type, headers=headers)


async def _chunks(stream: IO[bytes]) -> AsyncIterator[bytes]:
    with stream:
        while chunk := await asyncio.to_thread(stream.read, READ_BYTES):
            yield chunk
