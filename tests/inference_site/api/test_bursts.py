"""A caller who opens many requests at once, or reads none of an answer, holds up nobody and fills no memory."""

import asyncio
import json
import socket
import threading

import pytest

from inference_site.api.http.concurrency import PERMITS
from inference_site.common.errors import NO_DATABASE, ApiError
from inference_site.jobs import dispatch
from inference_site.jobs.delivery import waiter
from inference_site.jobs.messaging.broker import broker, listener_channel, queue_name
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput, Ended, Update
from tests.e2e.service import PATIENCE, wait_for
from tests.inference_site.conftest import claim
from tests.web_server import bearer, response_on, web  # noqa: F401
from workers.serve import connection

# ruff: noqa: F811

ROUTE = "/v1/completions"
STREAM = json.dumps({"model": "m", "prompt": "a", "stream": True}).encode()
STEP_TOKENS, TOKEN = 64, "x" * 255
STEPS = 1024  # 16 MiB of text, which is more than sockets buffer


def test_a_burst_that_waits_for_the_database_holds_up_no_reader_and_no_other_key(web, model, monkeypatch):
    greedy, other, burst = bearer("greedy"), bearer("other"), 100
    submitted, unlocked = [], threading.Event()

    def submit(request, *_):
        submitted.append(request.key.name)
        unlocked.wait(PATIENCE)
        raise ApiError(NO_DATABASE)

    monkeypatch.setattr(dispatch, "submit", submit)
    try:
        sent = [web.post(ROUTE, STREAM, **greedy) for _ in range(burst)]
        wait_for(lambda: submitted)
        sent.append(web.post(ROUTE, STREAM, **other, Expect="100-continue"))
        assert sent[-1].recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client = web.client(greedy)
        assert [client.get(route).status_code for route in ("/health", "/v1/models") * 4] == [200] * 8
        assert len(submitted) <= PERMITS + 1, "they were answered while the burst still waited"
    finally:
        unlocked.set()
    assert {response_on(one).status for one in sent} == {503}
    assert submitted.index("other") < burst // 2


def stream_to_nobody(web, replica, redis):
    """Plays the worker of a stream whose client isn't reading. Returns its socket, its waiter and the attempt."""
    relay = web.application.relay
    wait_for(lambda: redis.pubsub_numsub(listener_channel(relay.listener))[0][1], "the relay to listen")
    sent = web.post(ROUTE, STREAM, **bearer())
    sent.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)
    wait_for(lambda: redis.llen(queue_name(replica.model_id)), "the request")
    attempt = claim(Request.objects.get().id, replica)
    (following,) = relay._waiters[attempt.id]
    for step in range(STEPS):
        delta = ChoiceDelta(0, step * STEP_TOKENS, ChoiceOutput([1] * STEP_TOKENS, TOKEN * STEP_TOKENS))
        broker().tell_listener(relay.listener, [Update(attempt.id, attempt.attempt, 1, delta)])
    return sent, following, attempt


def test_a_stream_that_is_not_read_is_not_buffered_and_is_whole_when_it_is(web, replica, redis, monkeypatch):
    monkeypatch.setattr(waiter, "BEHIND_SECONDS", 0)
    sent, following, attempt = stream_to_nobody(web, replica, redis)
    attempt.output = [
        ChoiceOutput([1] * STEP_TOKENS * STEPS, text := TOKEN * STEP_TOKENS * STEPS, finish_reason="length")
    ]
    assert attempt.finish(Status.COMPLETED)
    broker().tell_listener(attempt.listener, [Ended(attempt.id)])
    wait_for(lambda: following.ended, "all the messages")
    assert following.events.qsize() <= waiter.MAX_BACKLOG // STEP_TOKENS + 2
    *chunks, done = (line[6:] for line in response_on(sent).read().splitlines() if line.startswith(b"data: "))
    assert done == b"[DONE]"
    assert "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == text
    assert Request.objects.get().attempt == 1


def test_a_client_that_never_reads_is_taken_to_have_hung_up(web, replica, redis, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 0.1)
    monkeypatch.setattr(waiter, "BEHIND_SECONDS", 3600)
    cancelled = []
    monkeypatch.setattr(dispatch, "cancel", lambda request, hung_up: cancelled.append((request.id, hung_up)))
    *_, attempt = stream_to_nobody(web, replica, redis)
    assert wait_for(lambda: cancelled) == [(attempt.id, True)]


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SLOW_WORK = {
    "/tokenize": ("inference_site.jobs.messaging.rpc.RpcClient.call", {"model": "m", "prompt": "a"}),
    "/v1/chat/completions": (
        "inference_site.api.http.async_intake.AsyncIntake.read_file",
        {"model": "m", "messages": [{"role": "user", "content": [PICTURE]}]},
    ),
}


@pytest.mark.parametrize("route", SLOW_WORK)
def test_a_key_has_only_a_few_bodies_in_the_queue_for_slow_work(web, model, monkeypatch, route):
    (target, body), queued, unlocked = SLOW_WORK[route], [], threading.Event()
    greedy, other = bearer("greedy"), bearer("other")

    async def work(*_):
        queued.append(None)
        while not unlocked.is_set():
            await asyncio.sleep(0.01)
        raise ApiError(NO_DATABASE)

    monkeypatch.setattr(target, work)
    monkeypatch.setattr("inference_site.api.tokens.WAIT_SECONDS", PATIENCE)
    try:
        sent = [web.post(route, json.dumps(body).encode(), **key) for key in [greedy] * 20 + [other]]
        wait_for(lambda: len(queued) > PERMITS)
        assert web.client(greedy).get("/v1/models").status_code == 200
        assert len(queued) == PERMITS + 1
    finally:
        unlocked.set()
    assert {response_on(one).status for one in sent} == {503}
