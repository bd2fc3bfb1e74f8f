"""`priority` says which of a key's requests gets its next slot, and never how many slots a key or a batch gets."""

import random
from collections import Counter

import pytest

from engine import SamplingParams
from engine.types import Prompt
from inference_site.accounts.models import ApiKey
from inference_site.jobs.models import Request
from inference_site.jobs.values import Input
from tests.batch_files import jsonl
from tests.inference_site.conftest import app_key, files, model, new_batch, new_request, replica  # noqa: F401
from tests.workers.test_claims import LONG_AGO, ROW, claims, finish  # noqa: F401


@pytest.mark.parametrize("seed", range(8))
def test_keys_get_equal_slots_whatever_their_priorities_and_each_spends_its_own_in_order(claims, new_request, seed):
    chooser, keys = random.Random(seed), [ApiKey.objects.create(name=name, digest=name) for name in "abcd"]
    lowest = {key: chooser.choice([-(2**31), 0, 2**31 - 4]) for key in keys}
    for turn in range(6):
        for key in chooser.sample(keys * (4 if turn else 12), 4 * (4 if turn else 12)):
            media = key == keys[0] and chooser.random() < 0.5
            new_request(key=key, queued_at=LONG_AGO, has_media=media, priority=lowest[key] + chooser.randrange(4))
        for row in (attempt.row for attempt in claims.take_waiting()):
            left = Request.objects.queued().filter(key=row.key_id).values_list("priority", "created_at")
            assert (row.priority, row.created_at) < min(left)
        held = Counter(attempt.row.key_id for attempt in claims.held.values())
        assert all(claims.single_slots // 4 <= held[key.pk] <= claims.single_slots // 4 + 1 for key in keys)
        finish(claims, chooser.sample(list(claims.held.values()), chooser.randint(1, 4)))


def test_a_request_that_arrives_at_a_full_worker_passes_its_keys_older_ones(claims, new_request):
    held = [claims.take_offered(new_request().id) for _ in range(claims.single_slots + 2)]
    assert claims.take_offered((urgent := new_request(priority=-1)).id) is None
    finish(claims, held[:1])
    (attempt,) = claims.take_waiting()
    assert attempt.row == urgent
    assert [request.priority for request in attempt.begin([Input(Prompt((1,)), SamplingParams())], "")] == [-1]


def test_a_row_passes_only_the_rows_of_its_batch(claims, new_batch, new_request):
    new_batch(jsonl([ROW | {"priority": 1}] * 10 + [ROW, ROW | {"priority": -5}] * 20))
    singles = {new_request(priority=9, queued_at=LONG_AGO) for _ in range(claims.single_slots)}
    taken = claims.take_waiting()
    assert {attempt.row for attempt in taken if not attempt.low_priority} == singles
    assert [attempt.row.line for attempt in taken if attempt.low_priority] == [12, 14, 16, 18, 20, 22]
