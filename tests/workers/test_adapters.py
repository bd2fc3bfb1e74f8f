"""A node that lacks an adapter's files leaves its requests to one that may have them."""

from datetime import timedelta
from operator import call
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from django.utils import timezone

from engine.types import LoadError
from inference_site.jobs.models import Request
from inference_site.registry.adapters import Adapter
from inference_site.registry.models import Replica
from tests.batch_files import jsonl
from tests.inference_site.conftest import INFO, app_key, files, model, new_batch, new_request  # noqa: F401
from workers.replica.tasks import Tasks

LONG_AGO = timezone.now() - timedelta(hours=1)


@pytest.fixture
def adapter(model):
    return Adapter.objects.create(name="sql", model=model, source="/adapters/sql")


@pytest.fixture
def node_without_it(model, monkeypatch):
    monkeypatch.setattr("workers.replica.tasks.broker", Mock())
    monkeypatch.setattr("workers.replica.inputs.prompts.PromptBuilder", Mock())
    monkeypatch.setattr(
        "workers.replica.adapters.Adapters._finder", Mock(open=Mock(side_effect=LoadError("No folder.")))
    )

    def start(name):
        (replica := Replica.begin(model, name)).become_ready(INFO)
        tasks = Tasks(replica, INFO, Mock(), SimpleNamespace(run=call, run_unsynced=call))
        tasks.not_quarantining.set()
        return tasks

    return start


def state_of(request):
    request.refresh_from_db()
    return request.status, request.attempt


def test_a_request_fails_only_once_every_node_has_failed_to_load_its_adapter(node_without_it, adapter, new_request):
    first, second = node_without_it("a"), node_without_it("b")
    request, plain = new_request(adapter=adapter.located), new_request()
    for _ in range(2):
        first.generate(request.id, passes=2)
    adapter.refresh_from_db()
    assert state_of(request) == ("queued", 1) and not adapter.has_just_failed
    Request.objects.update(queued_at=LONG_AGO)
    assert [attempt.row.id for attempt in first.claims.take_waiting()] == [plain.id]
    Request.objects.filter(pk=request.pk).update(quarantined=True)
    assert not first.claims.begin_quarantine() and not first.claims.take_quarantined()
    Request.objects.update(quarantined=False)
    second.generate(request.id, passes=2)
    adapter.refresh_from_db()
    assert state_of(request) == ("failed", 2) and request.error.status == 503 and adapter.problem == "On b: No folder."


def test_a_batchs_rows_are_left_too_until_the_other_node_has_gone(node_without_it, adapter, new_batch):
    first, _ = node_without_it("a"), node_without_it("b")
    new_batch(jsonl([{"model": "sql", "prompt": "a"}] * 2))
    for attempt in first.claims.take_waiting():
        first.answer(attempt)
    new_batch(jsonl([{"model": "m", "prompt": "a"}] * 20))
    taken = first.claims.take_waiting()
    assert [attempt.row.adapter for attempt in taken] == [None] * first.claims.batch_slots
    assert Request.objects.queued().filter(model_name="sql", attempt=1).count() == 2
    Request.objects.filter(model_name="m").delete()
    first.claims.held.clear()
    Replica.objects.filter(node="b").end()
    for attempt in first.claims.take_waiting():
        first.answer(attempt)
    assert list(Request.objects.values_list("status", flat=True)) == ["failed"] * 2
