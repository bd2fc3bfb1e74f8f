"""Passes workers' messages to the waiters of one web process, and polls the database for those that hear nothing."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

import msgspec
from django import db
from django.conf import settings
from redis import RedisError
from redis.asyncio import Redis

from inference_site.common.errors import NO_DATABASE, Failure
from inference_site.common.redis_url import client_options
from inference_site.common.threads import on_database_thread
from inference_site.jobs import dispatch
from inference_site.jobs.delivery.waiter import Event, ResumingWaiter, Unfinished, Waiter
from inference_site.jobs.messaging.broker import listener_channel
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import Ended, Update

STOPPING = "server_stopping"  # the code of an error
WATCH_SECONDS = 1
RECONNECT_SECONDS = 0.2
EVENTS_A_TURN = 64  # of the event loop. Each wakes a stream, and other requests wait for all that are awake


class Relay:
    """A web process's one subscriber to Redis. `listener` names its channel."""

    def __init__(self) -> None:
        self.listener = secrets.token_hex(12)
        self._waiters: dict[str, list[Waiter]] = {}  # several, when a request is repeated or its stream is resumed

    @asynccontextmanager
    async def resume(self, request: Request) -> AsyncIterator[Waiter]:
        """Opens a waiter that takes over a stored request's stream, whichever web process had it."""
        for earlier in self._waiters.get(request.id, ()):
            earlier.step_aside()
        async with self.follow(ResumingWaiter(request)) as waiter:
            await on_database_thread(request.stream_to, self.listener)
            waiter.hear(Unfinished())
            yield waiter

    @asynccontextmanager
    async def follow(self, waiter: Waiter) -> AsyncIterator[Waiter]:
        """Gives a waiter its request's messages.

        If the original client leaves before the end, the request is cancelled, unless a repeat of it is waiting.
        """
        request = waiter.request
        self._waiters.setdefault(request.id, []).append(waiter)
        try:
            yield waiter
        finally:
            others = self._waiters[request.id]
            others.remove(waiter)
            if not others:
                del self._waiters[request.id]
            if others and not waiter.keep_running:
                others[0].keep_running = others[0].result is not None
            elif not waiter.keep_running:
                with suppress(db.Error):
                    await on_database_thread(dispatch.cancel, request, hung_up=True)

    def dismiss(self) -> None:
        """Tells every client that this process is stopping. Their requests carry on."""
        for request_id, waiters in self._waiters.items():
            for waiter in waiters:
                advice = f"The answer will be at /v1/requests/{request_id}" if waiter.request.store else "Try again"
                waiter.events.put_nowait(Failure(503, STOPPING, f"The server is stopping. {advice}."))

    async def read(self) -> None:
        """Delivers messages for ever, and reconnects whenever Redis fails."""
        decoder = msgspec.msgpack.Decoder(list[Update | Ended])
        redis = Redis(**client_options(timeout=None))
        while True:
            with suppress(RedisError, OSError):
                async with redis.pubsub(ignore_subscribe_messages=True) as subscription:
                    await subscription.subscribe(listener_channel(self.listener))
                    async for message in subscription.listen():
                        for count, event in enumerate(decoder.decode(message["data"]), start=1):
                            self._deliver(event)
                            if count % EVENTS_A_TURN == 0:
                                await asyncio.sleep(0)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def watch(self) -> None:
        """Polls the rows of quiet waiters, all in one query, in case a message was lost or a worker died."""
        database_seen = time.monotonic()
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            waiters = [waiter for same in self._waiters.values() for waiter in same]
            quiet = [waiter for waiter in waiters if not (waiter.heard or waiter.ended) and waiter.request.is_stored]
            for waiter in waiters:
                waiter.heard = False
                waiter.keep_result()
            try:
                events = await on_database_thread(_look_up, {waiter.request.id for waiter in quiet}) if quiet else {}
                database_seen = time.monotonic()
            except db.Error:
                still_waiting = time.monotonic() - database_seen < settings.REPLICA_WAIT_SECONDS
                events = {waiter.request.id: Unfinished() if still_waiting else NO_DATABASE for waiter in quiet}
            for waiter in quiet:
                if not waiter.heard:
                    waiter.hear(events[waiter.request.id])

    def _deliver(self, event: Update | Ended) -> None:
        for waiter in self._waiters.get(event.request_id, ()):
            if waiter.is_original or isinstance(event, Ended):
                waiter.hear(event)


def _look_up(request_ids: Collection[str]) -> dict[str, Event]:
    events: dict[str, Event] = {request_id: Ended(request_id) for request_id in request_ids}
    rows = Request.objects.unfinished().filter(pk__in=request_ids)
    for request_id, status, prompt_tokens, listener in rows.values_list("id", "status", "prompt_tokens", "listener"):
        events[request_id] = Unfinished(queued=status == Status.QUEUED, accepted=prompt_tokens > 0, listener=listener)
    return events
