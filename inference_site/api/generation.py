"""Chat and text completions. No header is sent until a worker has accepted the prompt, so a refusal is a real 4xx."""

import secrets
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, StreamingHttpResponse
from rest_framework.request import Request as HttpRequest

from engine import InvalidRequest
from inference_site.accounts.models import digest
from inference_site.api.auth import caller
from inference_site.api.body import read_body
from inference_site.api.formats import Chunks, event, request_object, response_object
from inference_site.api.parsing import Order, parse
from inference_site.api.views import AsyncPostView
from inference_site.api.wire import explain, json_response, large_json_response
from inference_site.jobs import dispatch
from inference_site.jobs.call import Call
from inference_site.jobs.models import Kind, Request
from inference_site.jobs.values import Ended, Piece

KEEP_ALIVE_SECONDS = 5
WRITE_BYTES = 2**14
MAX_IDEMPOTENCY_KEY_LENGTH = 255
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Generation(AsyncPostView):
    kind: Kind
    id_prefix: str

    async def post(self, request: HttpRequest) -> HttpResponseBase:
        order, new = await sync_to_async(self._read)(request)
        if order.background:
            stored = await sync_to_async(dispatch.submit)(new)
            self.headers["X-Request-Id"] = stored.id
            return json_response(request_object(stored), 202)
        call = await self._submit(cast(ASGIRequest, request).scope, order, new)
        self.headers["X-Request-Id"] = call.request.id
        pieces: list[Piece] = []
        while call.result is None and not (order.stream and call.accepted):
            pieces = await call.advance()
        if order.stream:
            events = _stream(call, Chunks(call.request, order), pieces)
            return StreamingHttpResponse(events, content_type="text/event-stream", headers=STREAM_HEADERS)
        assert call.result is not None
        return await large_json_response(response_object, call.result)

    def _read(self, request: HttpRequest) -> tuple[Order, Request]:
        body = read_body(request.body)
        order = parse(body, chat=self.kind == Kind.CHAT)
        once = request.META.get("HTTP_IDEMPOTENCY_KEY")
        if once and (not order.store or len(once) > MAX_IDEMPOTENCY_KEY_LENGTH):
            message = f"An Idempotency-Key has at most {MAX_IDEMPOTENCY_KEY_LENGTH} characters, and needs store true."
            raise InvalidRequest(message, "Idempotency-Key")
        return order, Request(
            id=f"{self.id_prefix}-{secrets.token_hex(16)}",
            kind=self.kind,
            key=caller(request),
            model_name=order.model,
            stream=order.stream,
            background=order.background,
            store=order.store,
            idempotency_key=digest(once) if once else None,
            ignored_fields=order.ignored,
            body=body,
        )

    async def _submit(self, scope: Mapping[str, Any], order: Order, new: Request) -> Call:
        """The call opens before the row exists, so it misses no message, and a hang-up at any moment cancels."""
        relay, cleanup = scope["relay"], scope["cleanup"]
        new.listener = relay.listener
        call = await cleanup.enter_async_context(relay.follow(new, order.choices, owner=True))
        stored = await sync_to_async(dispatch.submit)(new)
        if stored is not new:
            call = await cleanup.enter_async_context(relay.follow(stored, order.choices, owner=False))
            if stored.finished:
                call.events.put_nowait(Ended(stored.id))
        return call


class ChatCompletions(Generation):
    kind = Kind.CHAT
    id_prefix = "chatcmpl"


class Completions(Generation):
    kind = Kind.COMPLETION
    id_prefix = "cmpl"


async def _stream(call: Call, chunks: Chunks, pieces: list[Piece]) -> AsyncIterator[bytes]:
    """Ends with [DONE] or with an error event, never by just stopping."""
    written_at, unwritten = time.monotonic(), b""
    try:
        while True:
            for piece in pieces:
                unwritten += chunks.of(piece, call.prompt_tokens)
            if call.result is not None:
                break
            due = unwritten or time.monotonic() - written_at >= KEEP_ALIVE_SECONDS
            if due and (call.events.empty() or len(unwritten) >= WRITE_BYTES):  # what has piled up shares a write
                yield unwritten or b": waiting\n\n"
                written_at, unwritten = time.monotonic(), b""
            pieces = await call.advance()
        yield unwritten + chunks.end(call.result)
    except Exception as error:
        yield unwritten + event({"error": explain(error).as_openai()})
