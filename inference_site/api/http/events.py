"""Sends an answer as server-sent events, in any protocol's encoding."""

import asyncio
import time
from collections.abc import AsyncIterator

from django.http import StreamingHttpResponse

from inference_site.api.http.json_responses import explain
from inference_site.jobs.delivery.waiter import Waiter
from inference_site.jobs.values import ChoiceDelta
from inference_site.protocols.base import EventStream

KEEP_ALIVE_SECONDS = 5
WRITE_BYTES = 2**14
LARGE_DELTA = 256  # tokens; spelling more could hold up the event loop
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event_response(events: AsyncIterator[bytes]) -> StreamingHttpResponse:
    return StreamingHttpResponse(events, content_type="text/event-stream", headers=STREAM_HEADERS)


async def follow_events(waiter: Waiter, encoder: EventStream, deltas: list[ChoiceDelta]) -> AsyncIterator[bytes]:
    """Yields a stream's bytes. It ends with the protocol's last event or with an error, never by just stopping."""
    written_at, unwritten = time.monotonic(), b""
    try:
        unwritten = encoder.start(waiter.prompt_tokens)
        while True:
            for delta in deltas:
                if len(delta.added.token_ids) > LARGE_DELTA or delta.added.echoed:
                    unwritten += await asyncio.to_thread(encoder.add, delta, waiter.prompt_tokens)
                else:
                    unwritten += encoder.add(delta, waiter.prompt_tokens)
                if len(unwritten) >= WRITE_BYTES:
                    yield unwritten
                    written_at, unwritten = time.monotonic(), b""
            if waiter.result is not None:
                break
            due = unwritten or time.monotonic() - written_at >= KEEP_ALIVE_SECONDS
            if due and waiter.events.empty():  # what has piled up shares a write
                yield unwritten or b": waiting\n\n"
                written_at, unwritten = time.monotonic(), b""
            deltas = await waiter.advance()
        yield unwritten + encoder.end(waiter.result)
    except Exception as error:
        yield unwritten + encoder.fail(explain(error))
