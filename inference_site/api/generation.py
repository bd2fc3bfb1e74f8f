"""The view of every protocol. It sends no header until a worker has accepted the prompt, so a refusal is a real 4xx."""

import re
from typing import IO, Any, cast

from asgiref.sync import sync_to_async
from django.conf import settings
from django.http import HttpResponseBase
from msgspec.structs import asdict
from rest_framework.request import Request as HttpRequest

from engine.types import InvalidRequest
from inference_site.accounts.models import digest
from inference_site.api.http.async_intake import AsyncIntake
from inference_site.api.http.auth import caller
from inference_site.api.http.events import event_response, follow_events
from inference_site.api.http.json_responses import json_response, large_json_response
from inference_site.api.http.uploads import Upload
from inference_site.api.http.views import AsyncView
from inference_site.common.logs import current_request
from inference_site.common.threads import on_database_thread
from inference_site.jobs import dispatch
from inference_site.jobs.delivery.waiter import Waiter
from inference_site.jobs.limits import Admission
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceDelta, Ended
from inference_site.media.models import Link
from inference_site.protocols.base import ApiProtocol, ParsedRequest
from inference_site.protocols.reading.body import read_body
from inference_site.protocols.reading.intake import parse_body
from inference_site.protocols.stored import request_object

MAX_IDEMPOTENCY_KEY_LENGTH = 255
SMALL_TOKENS = 512
SMALL_VECTOR_BYTES = 2**15
DATA_URL = re.compile(rb'"data:(image|video)|"base64"')  # the second is how Anthropic's clients send a picture


class Generation(AsyncView):
    """Parses a body, stores and queues the request, and returns its answer whole, as a stream or as an id to poll."""

    protocol = cast(ApiProtocol, None)  # given to `as_view`

    _plain: ParsedRequest | None = None

    def initial(self, request: HttpRequest, *args: Any, **kwargs: Any) -> None:
        """Authenticates the caller, and parses a body of plain text in the same turn on the request's thread."""
        super().initial(request, *args, **kwargs)
        if request.method == "POST" and (upload := self.request.scope["upload"]).size <= settings.MAX_TEXT_BYTES:
            self._plain = self._read_plain(upload.file)

    async def post(self, request: HttpRequest) -> HttpResponseBase:
        intake = AsyncIntake(caller(request).pk, self.request.scope["upload"].threads, self._precheck)
        await self.request.scope["cleanup"].enter_async_context(intake)
        return await self.answer(await self._read(self.request.scope["upload"], intake), intake)

    async def answer(self, parsed: ParsedRequest, intake: AsyncIntake) -> HttpResponseBase:
        """Runs a body that has been read, whose media `intake` holds."""
        new = self._new_request(self.request, parsed)
        current_request.set(new.id)
        if parsed.background and not parsed.stream:
            stored = await self._store(new, intake.links)
            self.headers["X-Request-Id"] = stored.id
            if self.protocol.has_status:
                return await large_json_response(self.protocol.render, stored)
            return json_response(request_object(stored), 202)
        waiter = await self._submit(new, intake.links)
        self.headers["X-Request-Id"] = waiter.request.id
        deltas: list[ChoiceDelta] = []
        while waiter.result is None and not (parsed.stream and (waiter.accepted or parsed.background)):
            deltas = await waiter.advance()
        if parsed.stream and self.protocol.stream:
            if waiter.request.alias:  # it may have gone to a fallback while it waited
                await on_database_thread(waiter.request.read_route)
            return event_response(follow_events(waiter, self.protocol.stream(waiter.request), deltas))
        assert waiter.result is not None
        if _is_small(waiter.result):
            return json_response(self.protocol.render(waiter.result))
        return await large_json_response(self.protocol.render, waiter.result)

    async def _read(self, upload: Upload, intake: AsyncIntake) -> ParsedRequest:
        """Returns the parsed body. One that `initial` has left is parsed on an upload thread."""
        if (parsed := self._plain) is None:
            upload.release()  # media has threads of its own, and may wait long for them
            async with upload.slow_work_permit:
                parsed = await intake.read_file(upload.file, self.protocol)
        upload.close()
        return parsed

    def _read_plain(self, file: IO[bytes]) -> ParsedRequest | None:
        """Parses the body. Returns None if it may have media, which would keep this shared thread too long."""
        raw, media = file.read(), self.protocol.media
        if media and DATA_URL.search(raw):
            return None
        body = read_body(raw)
        if media and media.file_ids(body):
            return None
        parsed = parse_body(self.protocol, body, caller(self.request).pk)
        return None if parsed.spec.media else parsed

    def _precheck(self, model_name: str) -> None:
        """Refuses what `submit` would. A repeat under an idempotency key gets its answer whatever the limits."""
        key, once = caller(self.request), self.request.META.get("HTTP_IDEMPOTENCY_KEY")
        if once and key.requests.filter(idempotency_key=digest(once)).exists():
            return
        dispatch.precheck(model_name, Admission(key, self.headers))

    def _new_request(self, request: HttpRequest, parsed: ParsedRequest) -> Request:
        once = request.META.get("HTTP_IDEMPOTENCY_KEY")
        if once and (not parsed.store or len(once) > MAX_IDEMPOTENCY_KEY_LENGTH):
            message = f"An Idempotency-Key has at most {MAX_IDEMPOTENCY_KEY_LENGTH} characters, and needs store true."
            raise InvalidRequest(message, "Idempotency-Key")
        return Request(
            id=self.protocol.new_id(),
            kind=self.protocol.kind,
            key=caller(request),
            has_media=bool(parsed.spec.media),
            idempotency_key=digest(once) if once else None,
            **asdict(parsed),
        )

    async def _submit(self, new: Request, links: list[Link]) -> Waiter:
        """Stores the request, and returns its waiter.

        The waiter opens before the row exists, so it misses no message, and a hang-up at any moment cancels.
        """
        relay, cleanup = self.request.scope["relay"], self.request.scope["cleanup"]
        new.listener = relay.listener
        waiter = await cleanup.enter_async_context(relay.follow(Waiter(new, is_original=True)))
        stored = await self._store(new, links)
        if stored is not new:
            waiter = await cleanup.enter_async_context(relay.follow(Waiter(stored, is_original=False)))
            if stored.finished:
                waiter.events.put_nowait(Ended(stored.id))
        return waiter

    async def _store(self, new: Request, links: list[Link]) -> Request:
        try:
            return await sync_to_async(dispatch.submit)(new, links, Admission(new.key, self.headers))
        finally:
            self.request.scope["upload"].release()


def _is_small(result: Request) -> bool:
    """Tells whether an answer is sure to be rendered in about the time that a change of thread would take."""
    if result.pooled:
        return len(result.pooled.data) <= SMALL_VECTOR_BYTES and result.prompt_tokens <= SMALL_TOKENS
    has_logprobs = any(choice.logprobs or choice.echoed for choice in result.output or ())
    return not has_logprobs and result.prompt_tokens + result.completion_tokens <= SMALL_TOKENS
