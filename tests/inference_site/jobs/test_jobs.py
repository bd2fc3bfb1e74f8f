"""Claims, fences and the reaper."""

import zlib
from datetime import timedelta
from unittest.mock import Mock

import pytest
from django.db import OperationalError
from django.utils import timezone

from engine import SamplingParams
from engine.types.messages import Prompt
from inference_site.common.errors import INTERNAL
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput, Input
from inference_site.monitoring.reaper import Reaper
from inference_site.registry.models import Replica, ReplicaQuerySet
from inference_site.usage.models import Charge
from tests.inference_site.conftest import claim

pytestmark = pytest.mark.usefixtures("redis")
LONG_AGO = timezone.now() - timedelta(hours=1)


def after_reaping(request):
    Reaper().reap()
    return Request.objects.get(pk=request.pk)


def test_a_request_is_claimed_once(new_request, replica):
    request = new_request()
    assert claim(request.id, replica).attempt == 1
    assert claim(request.id, replica) is None


def test_a_spec_is_compressed_before_the_write_lock_is_taken(new_request, monkeypatch):
    like, compress = new_request(), Mock(wraps=zlib.compress)
    request = Request(id="new", kind=like.kind, key=like.key, model=like.model, spec=like.spec)
    monkeypatch.setattr(zlib, "compress", compress)
    request.insert([], admit=compress.reset_mock)
    assert not compress.called and request.is_stored
    assert Request.objects.get(pk="new").spec == request.spec == like.spec


def test_a_worker_that_wakes_up_late_cannot_overwrite_its_successor(new_request, replica):
    request = new_request()
    sleeper = claim(request.id, replica)
    Request.objects.requeue()
    successor = claim(request.id, replica)
    sleeper.output, successor.output = [ChoiceOutput([1], "late")], [ChoiceOutput([1, 2], "right")]
    assert not sleeper.record_inputs([Input(Prompt((1,)), SamplingParams())], "owner/m")
    assert not sleeper.finish(Status.COMPLETED)
    assert successor.finish(Status.COMPLETED)
    assert not successor.finish(Status.CANCELLED)
    request.refresh_from_db()
    assert (request.status, request.output[0].text, request.completion_tokens) == ("completed", "right", 2)


def test_the_requests_of_a_silent_worker_are_queued_again_and_it_cannot_come_back(new_request, replica):
    request = claim(new_request().id, replica)
    assert after_reaping(request).status == "running"
    Replica.objects.update(heartbeat_at=LONG_AGO)
    assert after_reaping(request).status == "queued"
    assert replica.beat() is None


def test_a_request_cancelled_as_it_is_claimed_is_charged_what_its_row_shows(new_request, replica):
    request = claim(new_request().id, replica)
    dispatch.cancel(request, hung_up=True)
    assert not request.record_inputs([Input(Prompt((1, 2, 3)), SamplingParams())], "owner/m")
    assert request.finish(Status.CANCELLED)
    assert Charge.objects.get().prompt_tokens == Request.objects.get().prompt_tokens == 0


def test_the_deaths_of_workers_never_count_against_a_request(new_request, model):
    request = new_request(background=True)
    for _ in range(12):
        replica = Replica.begin(model, "a node")
        assert claim(request.id, replica)
        replica.end()
        request = after_reaping(request)
        assert (request.status, request.crashes, request.quarantined) == ("queued", 0, False)


def test_workers_get_time_to_be_heard_after_the_database_was_down(new_request, replica, monkeypatch):
    request, reaper = claim(new_request().id, replica), Reaper()
    Replica.objects.update(heartbeat_at=LONG_AGO)
    with monkeypatch.context() as outage, pytest.raises(OperationalError):
        outage.setattr(ReplicaQuerySet, "end", Mock(side_effect=OperationalError))
        reaper.reap()
    reaper.reap()
    assert replica.beat() == "ready"
    assert after_reaping(request).status == "running"


def test_a_cancel_outlives_the_worker_that_was_to_obey_it(new_request, replica):
    request = claim(new_request().id, replica)
    dispatch.cancel(request)
    replica.end()
    assert after_reaping(request).status == "cancelled"


@pytest.mark.parametrize("withdraw", [lambda rows: rows.update(enabled=False), lambda rows: rows.delete()])
def test_waiting_requests_fail_when_their_model_is_withdrawn(new_request, model, withdraw):
    request = new_request(background=True)
    withdraw(type(model).objects.all())
    assert after_reaping(request).error.status == 503


def test_undelivered_content_that_was_not_to_be_stored_is_erased_in_the_end(new_request):
    ended = {"store": False, "status": "completed", "listener": "a dead web process"}
    recent, old = new_request(**ended, finished_at=timezone.now()), new_request(**ended, finished_at=LONG_AGO)
    assert (after_reaping(recent).body, after_reaping(old).body) == ({"prompt": "a"}, None)


def test_a_hang_up_or_a_fault_of_ours_frees_the_idempotency_key(new_request):
    abandoned, failed, cancelled = (new_request(idempotency_key=key) for key in "abc")
    dispatch.cancel(abandoned, hung_up=True)
    dispatch.cancel(cancelled)
    Request.objects.filter(pk=failed.pk).end(Status.FAILED, INTERNAL)
    assert [after_reaping(row).idempotency_key for row in (abandoned, failed, cancelled)] == [None, None, "c"]
