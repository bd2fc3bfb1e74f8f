"""A request that kills engines, among others that don't, with real tasks and a stand-in for the engine."""

import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import pytest
from django.db import connections
from msgspec import msgpack

from engine.types.messages import Delta, Prompt
from engine.types.params import NEUTRAL
from inference_site.jobs.models import MAX_CRASHES, QUARANTINE_AT
from inference_site.registry.models import Replica
from tests.batch_files import jsonl
from tests.e2e.service import wait_for
from tests.inference_site.conftest import INFO, app_key, files, model, new_batch  # noqa: F401
from workers.ipc.messages import Add
from workers.replica.database import Database
from workers.replica.feeder import Feeder
from workers.replica.tasks import Tasks

pytestmark = pytest.mark.django_db(transaction=True)
POISON, LENGTH = 666, 60


class Life:
    """One worker's. Its engine counts, and dies at the poison's eighth token."""

    def __init__(self, replica, database):
        self.running, self.aborted, self.dead = {}, set(), False
        self.tasks = Tasks(replica, replace(INFO, sampling_defaults=NEUTRAL), self, database)
        self._feeder = Feeder(self.tasks, database)
        self._feeding = threading.Thread(target=self._feed, daemon=True)
        self._feeding.start()

    def send_encoded(self, command):
        request = msgpack.decode(command, type=Add).request
        self.running[request.id] = request.params.seed, len(request.resume[0])
        return Future()

    def send(self, abort):
        self.aborted.add(abort.request_id)

    def step(self):
        time.sleep(0.01)
        deltas = []
        for request_id, (seed, length) in list(self.running.items()):
            if request_id in self.aborted or length == LENGTH:
                continue
            if (seed, length) == (POISON, 7):
                self.dead = True
                return self.tasks.on_engine_death()
            self.running[request_id] = seed, length + 1
            deltas.append(
                Delta(request_id, 0, length, (length,), ".", finish_reason="length" if length + 1 == LENGTH else None)
            )
        self.tasks.on_step(deltas)

    def end(self):
        self._feeder._feed = Mock(side_effect=EOFError)  # its loop has no other way out
        wait_for(lambda: self.tasks.interrupt_all() or not (self.tasks.claims.held or self._feeding.is_alive()))

    def _feed(self):
        with suppress(EOFError):
            self._feeder.run()


def test_only_the_request_that_kills_engines_fails_and_the_others_lose_nothing(new_batch, model, monkeypatch):
    monkeypatch.setattr("workers.replica.inputs.prompts.Prompts._prompt", lambda *_: Prompt((1, 2)))
    monkeypatch.setattr("workers.replica.inputs.prompts.PromptBuilder", lambda *_: None)
    monkeypatch.setattr("workers.replica.feeder.INTERVAL_SECONDS", 0.05)
    batch = new_batch(
        jsonl([{"model": "m", "prompt": "a", "max_tokens": LENGTH, "seed": seed} for seed in (1, POISON, 2, 3)])
    )
    database, deaths = Database(), 0
    while database.run(batch.requests.unfinished().exists):
        life = Life(database.run(Replica.begin, model, "a node"), database)
        if not deaths:
            wait_for(lambda life=life: len(life.running) == 4)
        while not life.dead and database.run(batch.requests.unfinished().exists):
            life.step()
        life.end()
        deaths += life.dead
    database.run(connections.close_all)

    first, poison, *others = batch.requests.order_by("line")
    assert (poison.status, poison.error.code, poison.crashes) == ("failed", "engine_crashed", MAX_CRASHES)
    assert MAX_CRASHES < deaths <= QUARANTINE_AT + MAX_CRASHES
    for row in (first, *others):
        assert (row.status, row.crashes, row.output[0].token_ids) == ("completed", 0, list(range(LENGTH)))
