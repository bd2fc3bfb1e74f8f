"""What a client is sent when messages are lost, or when a second attempt answers differently, as a GPU's may."""

import asyncio

import pytest
from asgiref.sync import async_to_sync

from inference_site.common.errors import ApiError
from inference_site.jobs.delivery import waiter
from inference_site.jobs.delivery.waiter import ResumingWaiter, Unfinished, Waiter
from inference_site.jobs.messaging.broker import broker, replica_channel
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput, Ended, Update
from tests.inference_site.conftest import claim

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("redis")]


def spelling(text, finish_reason=None):
    return ChoiceOutput(list(text.encode()), text, finish_reason=finish_reason)


class Client:
    def __init__(self, request):
        self.id, self.text = request.id, ""
        self.waiter = Waiter(request, is_original=True)

    def hears(self, event):
        self.waiter.hear(event)
        self.reads()

    def reads(self):
        while not self.waiter.events.empty():
            self.text += "".join(delta.added.text for delta in async_to_sync(self.waiter.advance)())

    def hears_from(self, attempt, offset, text):
        self.hears(Update(self.id, attempt.attempt, 1, ChoiceDelta(0, offset, spelling(text))))


def finish(attempt, text):
    attempt.output = [spelling(text, "stop")]
    return attempt.finish(Status.COMPLETED)


@pytest.fixture
def client(new_request):
    return Client(new_request(stream=True))


@pytest.fixture
def first(client, replica):
    attempt = claim(client.id, replica)
    client.hears_from(attempt, 0, "ab")
    return attempt


def test_after_a_gap_a_new_attempt_carries_on_from_what_was_sent(client, first, replica):
    client.hears_from(first, 3, "d")
    client.hears_from(first, 2, "c")
    assert not finish(first, "abcd")
    second = claim(client.id, replica)
    assert second.output == [spelling("ab")]
    client.hears_from(second, 2, "X")
    assert finish(second, "abXY")
    client.hears(Ended(client.id))
    assert client.text == "abXY"


def test_an_interrupted_request_learns_what_was_sent_while_it_waits(client, first, replica):
    Request.objects.requeue()
    client.hears(Unfinished(queued=True))
    assert claim(client.id, replica).output == [spelling("ab")]


def test_an_attempt_that_started_afresh_is_never_spliced_in(client, first, replica):
    Request.objects.requeue()
    afresh = claim(client.id, replica)
    client.hears_from(afresh, 2, "Z")
    assert client.text == "ab"
    assert not finish(afresh, "XYZ")
    assert claim(client.id, replica).output == [spelling("ab")]


def test_lost_deltas_of_a_finished_answer_come_from_its_row(client, first):
    finish(first, "abcde")
    client.hears_from(first, 3, "d")
    assert client.text == "abcde"


def test_a_finished_answer_that_disagrees_with_what_was_sent_is_an_error(client, first, replica):
    Request.objects.requeue()
    finish(claim(client.id, replica), "aXYZ")
    with pytest.raises(ApiError, match="answered differently"):
        client.hears(Ended(client.id))
    assert client.text == "ab"


def test_a_client_that_is_behind_gets_an_unstored_answer_though_its_row_is_erased(new_request, replica, monkeypatch):
    monkeypatch.setattr(waiter, "BEHIND_SECONDS", 0)
    client = Client(new_request(stream=True, store=False))
    finish(claim(client.id, replica), "abc")

    async def read_late():
        client.waiter.hear(Ended(client.id))
        client.waiter.keep_result()
        while not await Request.objects.filter(erased=True).aexists():
            await asyncio.sleep(0.01)
        return await client.waiter.advance()

    assert [delta.added.text for delta in async_to_sync(read_late)()] == ["abc"]


def test_one_large_step_is_streamed_to_a_client_that_keeps_up(client, first, monkeypatch):
    monkeypatch.setattr(waiter, "BEHIND_SECONDS", 3600)
    for offset in range(2, 2 + 3 * waiter.MAX_BACKLOG, waiter.MAX_BACKLOG):
        client.waiter.hear(
            Update(client.id, first.attempt, 1, ChoiceDelta(0, offset, spelling("x" * waiter.MAX_BACKLOG)))
        )
    client.reads()
    assert client.text == "ab" + "x" * 3 * waiter.MAX_BACKLOG


def test_a_resumed_stream_that_has_been_taken_over_stops_asking_for_the_answer(client, first, redis, monkeypatch):
    monkeypatch.setattr(waiter, "ASK_SECONDS", 0)
    client.waiter = ResumingWaiter(client.waiter.request)
    with redis.pubsub() as worker:
        worker.subscribe(channel := replica_channel(first.replica_id))
        worker.get_message(timeout=30)
        client.hears(Unfinished())
        client.waiter.step_aside()
        client.hears(Unfinished())
        broker().flush(30)
        redis.publish(channel, "no more")
        assert [worker.get_message(timeout=30)["data"] == b"no more" for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("kind", "text"), [("response", "abcd"), ("completion", "ab")])
def test_a_stream_with_numbered_events_gets_all_of_a_cancelled_answer_first(new_request, replica, kind, text):
    client = Client(new_request(kind=kind, body={"input" if kind == "response" else "prompt": "a"}, stream=True))
    client.hears_from(attempt := claim(client.id, replica), 0, "ab")
    client.waiter.step_aside()
    attempt.output = [spelling("abcd", "abort")]
    attempt.finish(Status.CANCELLED)
    client.waiter.hear(Ended(client.id))
    with pytest.raises(ApiError, match="cancelled"):
        client.hears(Ended(client.id))
    assert client.text == text
