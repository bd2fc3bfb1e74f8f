"""Follows one request for one client, so that what it is sent has no gap, no repeat and no mix of two answers.

Only the waiter knows what the client has. When deltas are lost, or come from an attempt that didn't start from
there, it stores what was sent and has a new attempt resume. The end is always what was committed. It is read from
the row, unless it is a few vectors, and so is all the rest for a client that has fallen too far behind.
"""

import asyncio
import time
from collections import defaultdict
from copy import copy
from dataclasses import dataclass
from datetime import datetime

from django.utils import timezone

from inference_site.common.calls import current_call
from inference_site.common.errors import NO_SUCH_REQUEST, ApiError, Failure
from inference_site.common.threads import on_database_thread
from inference_site.db.compiled import compiled
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request, RequestQuerySet, Status
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput, Ended, Update

MAX_BACKLOG = 4096  # tokens and logprobs that wait for a client, once it has been behind for BEHIND_SECONDS
BEHIND_SECONDS = 2  # one step of many choices can pass that limit, though its client reads at once
ASK_SECONDS = 0.5  # between a resumed stream's requests for the answer so far
CANCELLED = Failure(409, "request_cancelled", "The request was cancelled. What it generated is stored with it.")
ABANDONED = Failure(503, "request_abandoned", "The client that first sent this request hung up. Send it again.")
DIVERGED = Failure(500, "stream_diverged", "The request was run again and answered differently. Fetch it by its id.")


@dataclass(frozen=True)
class Unfinished:
    """What a poll of the database found: no message has come for a while, and the request isn't over."""

    queued: bool = False
    accepted: bool = False
    listener: str = ""


Event = Update | Ended | Unfinished | Failure


class Waiter:
    """One client's wait for one request. The relay calls `hear`, and the view calls `advance`."""

    def __init__(self, request: Request, *, is_original: bool) -> None:
        self.request = request
        self.is_original = is_original  # if False it only waits for the result, as a repeat of the request does
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.heard = True  # whether a message came since the relay last looked
        self.ended = False  # whether the row is known to hold the result
        self.accepted = False
        self.prompt_tokens = 0
        self.result: Request | None = None
        self.keep_running = not is_original or request.background  # if False, closing the waiter cancels the request
        self._is_repeat = not is_original
        self._sent: defaultdict[int, ChoiceOutput] = defaultdict(ChoiceOutput)
        self._first_token_at: datetime | None = None
        self._attempt = 1  # earlier ones are ignored
        self._row_matches_client = True  # if so, any new attempt starts where the client is
        self._backlog = 0  # the size of the updates in `events`
        self._caught_up_at = time.monotonic()
        self._dropped_attempt = 0  # the last of which an update was dropped
        self._row: asyncio.Task[Request | None] | None = None

    def hear(self, event: Event) -> None:
        """Queues an event, unless the client is too far behind. Then the rest of that attempt is left to its row."""
        if self.events.empty():
            self._caught_up_at = time.monotonic()
        match event:
            case Update():
                if self._backlog > MAX_BACKLOG and self._is_behind():
                    self._dropped_attempt = max(self._dropped_attempt, event.attempt)
                if event.attempt <= self._dropped_attempt:
                    return
                self._backlog += _size(event)
            case Ended():
                self.ended = True
            case Unfinished() if self.is_original and event.listener not in ("", self.request.listener):
                self.step_aside()
            case Unfinished() | Failure() if not self.events.empty():
                return
        self.heard = isinstance(event, Update)
        self.events.put_nowait(event)

    def step_aside(self) -> None:
        """Leaves the live stream to a client that has resumed it. This one gets the rest from the committed row."""
        self.is_original, self.keep_running = False, True

    def keep_result(self) -> None:
        """Fetches a result that isn't to be stored for a client that is behind, since its row will soon be erased."""
        if self.ended and not self.request.store and self._is_behind():
            self._fetch_once()

    async def advance(self) -> list[ChoiceDelta]:
        """Waits for one event, and returns what the client should be sent, often nothing. Sets `result` at the end.

        Raises `ApiError` if the request has no whole answer.
        """
        if isinstance(event := await self.events.get(), Update):
            self._backlog -= _size(event)
        return await self._handle(event)

    async def _handle(self, event: Event) -> list[ChoiceDelta]:
        match event:
            case Update() if event.attempt >= self._attempt and self.is_original:
                if self._follows(event):
                    return self._take(event)
                await self._rewind()
            case Unfinished():
                self.accepted |= event.accepted
                if event.queued and self.is_original and not self._row_matches_client:
                    await self._rewind()
            case Ended() if event.pooled and self.request.store and not self.request.alias:
                # Otherwise its row must be erased, or may name a fallback.
                result = copy(self.request)
                result.status, result.pooled, result.prompt_tokens = Status.COMPLETED, event.pooled, event.prompt_tokens
                return self._conclude(result)
            case Ended():
                return self._conclude(await self._fetch_once())
            case Failure():
                self.keep_running = True  # our trouble is not the client's cancel
                raise ApiError(event)
        return []

    def _is_behind(self) -> bool:
        return time.monotonic() - self._caught_up_at >= BEHIND_SECONDS

    def _follows(self, update: Update) -> bool:
        """Returns whether an update begins exactly where the client is."""
        if update.attempt > self._attempt and not self._row_matches_client:
            return False
        return update.delta is None or update.delta.offset == len(self._sent[update.delta.index].token_ids)

    def _take(self, update: Update) -> list[ChoiceDelta]:
        self.accepted, self._attempt, self.prompt_tokens = True, update.attempt, update.prompt_tokens
        if (delta := update.delta) is None:
            return []
        self._sent[delta.index].extend(delta.added)
        self._first_token_at = self._first_token_at or timezone.now()
        self._row_matches_client = False
        return [delta]

    async def _rewind(self) -> None:
        sent = [self._sent[index] for index in range(self.request.spec.choices)]
        if await on_database_thread(dispatch.rewind, self.request, sent, self._first_token_at):
            self._attempt, self._row_matches_client = self.request.attempt + 1, True
        else:
            self.events = asyncio.Queue()  # it has ended, so the row holds all that these could say
            self.events.put_nowait(Ended(self.request.id))

    def _fetch_once(self) -> asyncio.Task[Request | None]:
        self._row = self._row or asyncio.create_task(on_database_thread(self._fetch))
        return self._row

    def _fetch(self) -> Request | None:
        result = _result(self.request.pk).first()
        if result:
            result.spec = self.request.spec
        if not self.request.store:
            dispatch.erase(self.request)
        return result

    def _conclude(self, result: Request | None) -> list[ChoiceDelta]:
        """Returns what the committed answer has beyond what was sent, or raises why there is none."""
        self.keep_running = True
        if result is None or result.erased:  # deleted, or not to be stored and left unread for too long
            raise ApiError(NO_SUCH_REQUEST)
        if result.status != Status.COMPLETED:
            abandoned = self._is_repeat and result.idempotency_key is None  # hanging up frees the key
            current_call().charged = True
            return self._fail(result, result.error or (ABANDONED if abandoned else CANCELLED))
        deltas = []
        for index, choice in enumerate(result.output or ()):
            sent = self._sent[index]
            if (rest := choice.after(sent)) is None:
                raise ApiError(DIVERGED)
            if sent.finish_reason is None:
                deltas.append(ChoiceDelta(index, len(sent.token_ids), rest))
        self.result, self.prompt_tokens = result, result.prompt_tokens
        return deltas

    def _fail(self, result: Request, failure: Failure) -> list[ChoiceDelta]:
        """Raises the failure. A stream whose events are numbered first gets the rest of what was generated."""
        rest = result.output[0].after(self._sent[0]) if self.request.spec.keeps_steps and result.output else None
        if rest is None or not rest.token_ids:
            raise ApiError(failure)
        self.events = asyncio.Queue()
        self.events.put_nowait(failure)
        return [ChoiceDelta(0, len(self._sent[0].token_ids), rest)]


class ResumingWaiter(Waiter):
    """Takes over the stream of a request that is under way, and gives its answer from the first token.

    It asks the worker for the answer so far until that comes, and is then like any other waiter.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request, is_original=True)
        self.keep_running = True
        self._has_start = False
        self._asked_at = float("-inf")

    async def _handle(self, event: Event) -> list[ChoiceDelta]:
        is_start = isinstance(event, Update) and event.delta is not None and event.delta.offset == 0
        if isinstance(event, Update) and is_start and self._has_start and event.attempt == self._attempt:
            return []  # it had asked twice
        self._has_start |= is_start
        if self._has_start or isinstance(event, Ended | Failure):
            return await super()._handle(event)
        if self.is_original and time.monotonic() - self._asked_at >= ASK_SECONDS:
            self._asked_at = time.monotonic()
            await on_database_thread(dispatch.ask_for_stream, self.request)
        return []


@compiled
def _result(request_id: str) -> RequestQuerySet:
    return Request.objects.filter(pk=request_id).defer("body", "spec", "inputs")


def _size(update: Update) -> int:
    added = update.delta.added if update.delta else ChoiceOutput()
    return len(added.token_ids) + sum(1 + len(position.top) for position in added.logprobs)
