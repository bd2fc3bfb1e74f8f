"""How a worker ends: when its engine hangs as it loads, when it is evicted, and when its model is split."""

import signal
import subprocess
import time
from operator import call
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from inference_site.registry.models import Replica
from tests.e2e.service import is_running, wait_for
from tests.inference_site.conftest import INFO, app_key, files, model, new_request, replica  # noqa: F401
from workers.replica.claims import Claims
from workers.replica.worker import Worker


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    for module in ("workers.replica.worker", "workers.ipc.engine_host"):
        monkeypatch.setattr(f"{module}.time", clock)
    return clock


@pytest.fixture
def new_worker(monkeypatch, clock):
    """Its engine only spins, and the test sends its heartbeats."""
    monkeypatch.setattr("workers.ipc.engine_host.python", lambda *_: ["sh", "-c", "while :; do :; done"])
    monkeypatch.setattr("workers.process.pid_files.record", lambda *_: None)
    monkeypatch.setattr("workers.replica.worker.Alarm", lambda: Mock(stopping=False))
    monkeypatch.setattr("workers.replica.worker.Database", lambda: SimpleNamespace(run=call, run_unsynced=call))
    made = []
    yield lambda replica: made.append(Worker(replica)) or made[-1]
    for worker in made:
        worker._engine.kill()


def test_a_load_may_take_any_time_while_the_engine_works_and_ends_if_it_hangs(new_worker, model, clock, settings):
    worker = new_worker(Replica.begin(model, "node"))
    engine = psutil.Process(worker._engine.pid)
    for _ in range(3):
        clock.now, used = clock.now + settings.STALL_SECONDS + 1, sum(engine.cpu_times()[:2])
        wait_for(lambda used=used: sum(engine.cpu_times()[:2]) > used)
        assert worker._beat() and not worker._faults
    engine.send_signal(signal.SIGSTOP)
    wait_for(lambda: engine.status() == psutil.STATUS_STOPPED)
    for _ in range(2):
        clock.now += settings.STALL_SECONDS + 1
        worker._beat()
    assert "no progress" in worker._faults[0][0]


@pytest.mark.parametrize(
    ("changes", "drains"),
    [
        ({"on_demand": True}, [1, 2, 4]),
        ({"on_demand": False}, [1, 1]),
        ({"on_demand": True, "enabled": False}, [1, 1]),
    ],
    ids=str,
)
def test_a_request_that_outlasts_its_models_turn_gets_longer_each_time(
    new_worker, model, new_request, clock, settings, changes, drains
):
    """A long prompt keeps nothing from one turn to the next, so with equal turns it would never be answered."""
    request = new_request()
    model.row().update(**changes)
    model.refresh_from_db()
    for expected in drains:
        (replica := Replica.begin(model, "node")).become_ready(INFO)
        worker, claims = new_worker(replica), Claims(replica, 1)
        worker._tasks, worker._consumer = Mock(claims=claims, stalled_seconds=0), Mock()
        attempt, began = claims.take_offered(request.id), clock.now
        replica.drain()
        while worker._beat():
            clock.now += settings.DRAIN_SECONDS + 0.001
        assert round((clock.now - began) / settings.DRAIN_SECONDS) == expected
        assert attempt.row.requeue()
        worker._engine.kill()


def test_a_split_models_memory_counts_as_free_only_once_its_other_ranks_have_ended(new_worker, replica, clock):
    engine = new_worker(replica)._engine
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as rank:
        engine.other_ranks, clock.sleep = [rank.pid], lambda _: rank.kill()  # it ends only if it is waited for
        engine.kill()
        assert not is_running(psutil.Process(rank.pid))
