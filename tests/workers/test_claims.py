"""What a worker takes: batch rows in fair shares, single requests by its room, and quarantined ones alone."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import INTERNAL
from inference_site.jobs.models import Request, Status
from inference_site.registry.models import Replica
from tests.batch_files import jsonl
from tests.inference_site.conftest import INFO, app_key, files, model, new_batch, new_request, replica  # noqa: F401
from workers.replica import claims as claims_module
from workers.replica.claims import Claims

ROW = {"model": "m", "prompt": "a"}
LONG_AGO = timezone.now() - timedelta(hours=1)


@pytest.fixture
def claims(replica):
    return Claims(replica, INFO.max_num_seqs)


@pytest.fixture
def other_key(db):
    return ApiKey.objects.create(name="another app", digest="another")


def ready_replica(model, sequences=INFO.max_num_seqs, fingerprint=""):
    other = Replica.begin(model, "another node")
    other.become_ready(replace(INFO, max_num_seqs=sequences, fingerprint=fingerprint))
    return Claims(other, sequences, fingerprint)


def finish(claims, attempts):
    for attempt in attempts:
        attempt.end(Status.COMPLETED)
        assert claims.commit(attempt)


def no_room_for(request_id):
    """Fails every write to that row, as a disk does that is too full for it."""

    def execute(run, sql, params, *rest):
        if sql.startswith("UPDATE") and request_id in params:
            raise OperationalError("database or disk is full")
        return run(sql, params, *rest)

    return connection.execute_wrapper(execute)


def fed(take):
    """The ids that a few calls from a feeder get."""
    taken = []
    for _ in range(5):
        with suppress(OperationalError):
            taken += take()
    return [attempt.row.id for attempt in taken]


def test_a_worker_that_loses_the_oldest_requests_to_another_takes_the_next(claims, model, new_request, monkeypatch):
    for _ in range(3 * claims.single_slots):
        new_request(queued_at=LONG_AGO)
    rival, look = ready_replica(model), claims._overdue

    def look_and_be_overtaken():
        seen = look()
        rival.take_waiting()
        return seen

    monkeypatch.setattr(claims, "_overdue", look_and_be_overtaken)
    assert len(claims.take_waiting()) == len(rival.held) == claims.single_slots


@pytest.mark.parametrize("batched", [False, True])
def test_a_row_too_large_for_the_disk_holds_up_no_other_and_is_taken_later(
    claims, new_batch, new_request, monkeypatch, batched
):
    if batched:
        rows = new_batch(jsonl([ROW] * 3)).requests.order_by("line")
    else:
        rows = [new_request(queued_at=LONG_AGO) for _ in range(3)]
    before, large, after = (row.id for row in rows)
    with no_room_for(large):
        assert fed(claims.take_waiting) == [before, after]
    monkeypatch.setattr(claims_module, "BACKOFF_SECONDS", 0)
    assert fed(claims.take_waiting) == [large]


@pytest.mark.parametrize(("column", "value"), [("spec", b"damaged"), ("inputs", b"damaged"), ("output", "[1]")])
def test_a_row_that_cannot_be_decoded_fails_alone(claims, new_batch, new_request, column, value):
    rows = [*new_batch(jsonl([ROW] * 2)).requests.order_by("line"), *(new_request(queued_at=LONG_AGO) for _ in "ab")]
    bad, good = [row.id for row in rows[::2]], [row.id for row in rows[1::2]]
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE jobs_request SET {column} = %s WHERE id IN (%s, %s)", [value, *bad])
    assert sorted(attempt.row.id for attempt in claims.take_waiting()) == sorted(good)
    ended = Request.objects.filter(pk__in=bad).values_list("status", "error", "output")
    assert list(ended) == [("failed", INTERNAL, None)] * 2


def test_rows_are_taken_in_order_into_slots_of_their_own(claims, model, new_batch, new_request):
    new_batch(jsonl([ROW] * 30))
    first, larger = claims.take_waiting(), ready_replica(model, 8).take_waiting()
    assert [[attempt.row.line for attempt in taken] for taken in (first, larger)] == [[*range(1, 7)], [*range(7, 17)]]
    assert claims.take_waiting() == [] and all(attempt.low_priority for attempt in first)
    assert not claims.take_offered(new_request().id).low_priority
    finish(claims, first[:2])
    first[2].end(Status.QUEUED)
    claims.commit(first[2])
    assert [attempt.row.line for attempt in claims.take_waiting()] == [3, 17, 18]


def test_a_small_batch_gets_the_next_slots_from_a_huge_one(claims, new_batch):
    new_batch(jsonl([ROW] * 50))
    held = claims.take_waiting()
    small = new_batch(jsonl([ROW] * 3))
    finish(claims, held[:3])
    assert [attempt.row.batch_id for attempt in claims.take_waiting()] == [small.pk] * 3


def test_more_batches_than_slots_take_turns(claims, new_batch):
    batches, served = [new_batch(jsonl([ROW] * 5)) for _ in range(claims.batch_slots + 3)], Counter()
    for _ in range(3):
        taken = claims.take_waiting()
        served.update(attempt.row.batch_id for attempt in taken)
        finish(claims, taken)
    assert served == dict.fromkeys([batch.pk for batch in batches], 2)


def test_a_keys_one_batch_gets_half_the_slots_at_once_beside_anothers_many(claims, new_batch, other_key):
    for _ in range(20):
        new_batch(jsonl([ROW] * 5))
    held, lone, served = claims.take_waiting(), new_batch(jsonl([ROW] * 50), key=other_key), Counter()
    assert [attempt.row.batch_id for attempt in claims.take_waiting()] == [lone.pk] * (claims.batch_slots // 2)
    for _ in range(10):
        finish(claims, list(claims.held.values()))
        served.update(attempt.row.key_id for attempt in claims.take_waiting())
    assert served == {other_key.pk: 30, held[0].row.key_id: 30}


def test_a_key_that_comes_to_a_full_worker_is_taken_at_once_and_then_gets_equal_slots(claims, new_request, other_key):
    crowd = [new_request() for _ in range(3 * claims.single_slots)]
    held = list(filter(None, [claims.take_offered(request.id) for request in crowd]))
    assert len(held) == claims.single_slots
    late = [new_request(key=other_key) for _ in range(claims.single_slots)]
    assert sum(bool(claims.take_offered(request.id)) for request in late) == claims.single_slots // 2
    assert claims.take_waiting() == []
    finish(claims, list(claims.held.values()))
    assert claims.take_offered(new_request().id) is None  # its key has older ones
    half = claims.single_slots // 2
    assert {attempt.row for attempt in claims.take_waiting()} == {*crowd[claims.single_slots :][:half], *late[half:]}


def test_a_long_queue_is_claimed_in_several_calls_so_that_heartbeats_get_between(model, new_request):
    claims = ready_replica(model, 100)
    for _ in range(claims_module.CLAIMS_AT_ONCE + 3):
        new_request(queued_at=LONG_AGO)
    assert [len(claims.take_waiting()) for _ in range(3)] == [claims_module.CLAIMS_AT_ONCE, 3, 0]


def test_only_a_request_whose_message_is_overdue_is_taken_without_one(claims, new_request):
    new_request(queued_at=timezone.now() + timedelta(minutes=1))
    lost = new_request(queued_at=LONG_AGO)
    assert [attempt.row for attempt in claims.take_waiting()] == [lost]


def test_a_stream_is_left_to_a_replica_with_its_fingerprint_while_there_may_be_one(model, new_request):
    another, same = ready_replica(model, fingerprint="a GPU's"), ready_replica(model, fingerprint="a CPU's")
    stream = new_request(stream=True, fingerprint="a CPU's", queued_at=LONG_AGO)
    assert another.take_offered(stream.id) is None and another.take_waiting() == []
    assert same.take_offered(stream.id) and Request.objects.requeue(), "the replica that took it dies"
    Request.objects.update(queued_at=LONG_AGO)
    Replica.objects.first().end()
    starting = Replica.begin(model, "a node")
    assert another.take_waiting() == []
    starting.end()
    assert [attempt.row for attempt in another.take_waiting()] == [stream]


def test_a_request_is_passed_on_only_to_a_replica_that_would_be_less_full(claims, model, new_request):
    assert not claims.should_pass_on(0)
    large = ready_replica(model, 8)
    for _ in range(6):
        taker = large if claims.should_pass_on(0) else claims
        assert not taker.should_pass_on(0) and taker.take_offered(new_request().id)
    assert (len(claims.held), len(large.held)) == (2, 4)
    assert claims.should_pass_on(1) and not claims.should_pass_on(2)


def test_a_busy_engine_is_cleared_for_quarantine_only_if_no_other_is_coming(claims, model, new_request, monkeypatch):
    assert claims.take_offered(new_request().id)
    quarantined = new_request(quarantined=True)
    assert claims.take_offered(quarantined.id) is None and not claims.begin_quarantine()
    monkeypatch.setattr(claims_module, "FRESH_ENGINE_SECONDS", 0)
    starting = Replica.begin(model, "another node")
    assert not claims.begin_quarantine()
    starting.end()
    assert claims.begin_quarantine() and claims.take_offered(new_request().id) is None
    assert claims.take_quarantined().row == quarantined and claims.take_quarantined() is None


def test_an_attempt_that_lost_its_claim_neither_ends_its_row_nor_blames_it(claims, model, new_batch):
    new_batch(jsonl([ROW] * 2))
    finished, blamed = claims.take_waiting()
    Request.objects.requeue()
    assert len(ready_replica(model).take_waiting()) == len(claims.reconcile()) == 2
    finished.end(Status.COMPLETED)
    blamed.held_at_engine_death = 1
    assert not claims.commit(finished) and not claims.commit(blamed)
    assert set(Request.objects.values_list("status", "attempt", "crashes")) == {("running", 2, 0)}
