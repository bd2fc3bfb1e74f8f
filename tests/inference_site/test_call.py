"""What a client is sent when messages are lost, or when a second attempt answers differently, as a GPU's may."""

import pytest
from asgiref.sync import async_to_sync

from inference_site.errors import ApiError
from inference_site.jobs.call import Call, Quiet
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import Choice, Ended, Piece, Update

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("redis")]


def spelling(text, finish_reason=None):
    return Choice(list(text.encode()), text, finish_reason=finish_reason)


class Client:
    def __init__(self, request):
        self.id, self.text = request.id, ""
        self._call = Call(request, 1, owner=True)

    def hears(self, event):
        self._call.events.put_nowait(event)
        while not self._call.events.empty():
            self.text += "".join(piece.added.text for piece in async_to_sync(self._call.advance)())

    def hears_from(self, attempt, offset, text):
        self.hears(Update(self.id, attempt.attempt, 1, Piece(0, offset, spelling(text))))


def finish(attempt, text):
    attempt.output = [spelling(text, "stop")]
    return attempt.finish(Status.COMPLETED)


@pytest.fixture
def client(new_request):
    return Client(new_request(stream=True))


@pytest.fixture
def first(client, replica):
    attempt = Request.claim(client.id, replica)
    client.hears_from(attempt, 0, "ab")
    return attempt


def test_after_a_gap_a_new_attempt_carries_on_from_what_was_sent(client, first, replica):
    client.hears_from(first, 3, "d")
    client.hears_from(first, 2, "c")
    assert not finish(first, "abcd")
    second = Request.claim(client.id, replica)
    assert second.output == [spelling("ab")]
    client.hears_from(second, 2, "X")
    assert finish(second, "abXY")
    client.hears(Ended(client.id))
    assert client.text == "abXY"


def test_an_interrupted_request_learns_what_was_sent_while_it_waits(client, first, replica):
    Request.objects.requeue()
    client.hears(Quiet(queued=True))
    assert Request.claim(client.id, replica).output == [spelling("ab")]


def test_an_attempt_that_started_afresh_is_never_spliced_in(client, first, replica):
    Request.objects.requeue()
    afresh = Request.claim(client.id, replica)
    client.hears_from(afresh, 2, "Z")
    assert client.text == "ab"
    assert not finish(afresh, "XYZ")
    assert Request.claim(client.id, replica).output == [spelling("ab")]


def test_lost_pieces_of_a_finished_answer_come_from_its_row(client, first):
    finish(first, "abcde")
    client.hears_from(first, 3, "d")
    assert client.text == "abcde"


def test_a_finished_answer_that_disagrees_with_what_was_sent_is_an_error(client, first, replica):
    Request.objects.requeue()
    finish(Request.claim(client.id, replica), "aXYZ")
    with pytest.raises(ApiError, match="answered differently"):
        client.hears(Ended(client.id))
    assert client.text == "ab"
