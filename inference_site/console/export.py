"""Exports requests as JSON Lines, streamed a few at a time."""

from collections.abc import AsyncIterator

import msgspec

from inference_site.common.threads import on_database_thread
from inference_site.console.search import RequestCursor, RequestFilter
from inference_site.jobs.models import Request
from inference_site.jobs.queries import CONTENT
from inference_site.protocols.rendering import json_line
from inference_site.protocols.stored import request_object

ROWS = 100
CHUNK_BYTES = 2**24  # a page ends early at this size, since one request's vectors can pass it


async def lines(form: RequestFilter) -> AsyncIterator[bytes]:
    """Yields the lines of all the requests that match. Their content is left out unless the user may read it."""
    cursor = None
    while True:
        chunk, cursor = await on_database_thread(_chunk, form, cursor)
        yield chunk
        if cursor is None:
            return


def _chunk(form: RequestFilter, after: RequestCursor | None) -> tuple[bytes, RequestCursor | None]:
    """Returns the lines of one page, and the cursor of the next."""
    rows, cursor = form.find(after, ROWS)
    unread = [] if form.may_read else CONTENT
    chunk = bytearray()
    for row in rows.defer(*unread).iterator(10):
        chunk += _line(row, form.may_read and row.store)
        if len(chunk) > CHUNK_BYTES:
            return bytes(chunk), RequestCursor(row.created_at, row.pk)
    return bytes(chunk), cursor


def _line(row: Request, readable: bool) -> bytes:
    if not readable:
        row.body = row.inputs = row.output = row.pooled = row.ignored_fields = None
        row.error = row.error and msgspec.structs.replace(row.error, message="", param=None)
    more = {
        "key": row.key.name,
        "key_id": row.key_id,
        "checkpoint": row.checkpoint,
        "finish_reason": row.finish_reason or None,
        "rendered_prompts": [prompt.text for prompt in row.inputs.prompts] if row.inputs else [],
    }
    return json_line({"object": "request", **msgspec.structs.asdict(request_object(row)), **more}) + b"\n"
