"""A stored file as a response. A stranger chose its bytes, so no browser may take it for a page."""

import asyncio
from collections.abc import AsyncIterator
from typing import IO

from django.http import StreamingHttpResponse

from inference_site.media import store
from inference_site.media.models import MediaFile

READ_BYTES = 2**18
HEADERS = {
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


def file_response(file: MediaFile) -> StreamingHttpResponse:
    headers = {**HEADERS, "Content-Length": str(file.size)}
    return StreamingHttpResponse(_chunks(store.open_file(file)), content_type=file.mime_type, headers=headers)


async def _chunks(stream: IO[bytes]) -> AsyncIterator[bytes]:
    with stream:
        while chunk := await asyncio.to_thread(stream.read, READ_BYTES):
            yield chunk
