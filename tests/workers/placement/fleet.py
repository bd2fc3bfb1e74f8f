"""Real nodes in this process, on the real tables. Their workers only sleep, and the tests write their rows."""

import signal
from dataclasses import replace

import pytest

from engine.types import MemoryNeeds
from inference_site.registry.models import Replica
from tests.e2e.service import wait_for
from tests.inference_site.conftest import INFO
from workers.node.node import NodeProcess
from workers.node.sizing_process import SizingAnswer

GIB = 2**30
ONE_GIB = SizingAnswer({"RAM": MemoryNeeds(least_bytes=GIB, modest_bytes=GIB, whole_bytes=GIB)})


class AtOnce:
    """A thread that has run by the time it has started."""

    def __init__(self, target, args, **_):
        self.start, self.is_alive = lambda: target(*args), lambda: False


class Fleet:
    """A `slot` is a node's name and a replica's number. Every model takes 1 GiB, unless `size` is replaced."""

    def __init__(self, model, settings):
        self.model, self.nodes, self._settings = model, {}, settings
        self.size = lambda job: ONE_GIB

    def join(self, name, gib=1, labels=()):
        self._settings.NODE_MEMORY_BYTES = int(gib * GIB)
        self.nodes[name] = NodeProcess(name, labels)

    def start(self, *names, replicas=1, gib=None):
        """By default they have no room for a further replica, so that a reload drains first."""
        for name in names:
            self.join(name, gib or replicas)
        self.save(replica_count=replicas)

    def reconcile(self):
        for _ in range(3):  # each node sizes, the first plans, and each follows
            for node in self.nodes.values():
                node.reconcile()
        self.model.refresh_from_db()

    def save(self, **changes):
        self.model.assign(changes)
        self.model.save()
        self.reconcile()

    def replica(self, node="a", number=0):
        """The newest that is live."""
        return Replica.objects.live().filter(node=node, number=number).first()

    def child(self, node="a", number=0):
        return self.nodes[node]._slots.workers[self.replica(node, number).placement_id].child

    def load(self, *slot, commit=None):
        self.replica(*slot).become_ready(replace(INFO, revision=commit))
        self.reconcile()

    def end(self, *slot, error="", failed=False):
        self.replica(*slot).end(error, failed=failed)
        self.reconcile()

    def finish_draining(self):
        assert Replica.objects.filter(state="draining").end()
        self.reconcile()

    def fail(self, *slot):
        self.end(*slot, error="It doesn't fit.", failed=True)

    def kill(self):
        (child := self.child()).send_signal(signal.SIGKILL)
        wait_for(lambda: not child.alive)
        self.reconcile()


@pytest.fixture
def fleet(model, monkeypatch, settings, redis):
    fleet = Fleet(model, settings)
    monkeypatch.setattr("workers.node.launchers.python", lambda *_: ["sleep", "600"])
    monkeypatch.setattr("workers.node.launchers.Launchers.keep_running", lambda _: None)
    monkeypatch.setattr("workers.node.sizer.size_in_child", lambda jobs: (fleet.size(job) for job in jobs))
    monkeypatch.setattr("workers.node.sizer.Thread", AtOnce)
    monkeypatch.setattr("workers.process.pid_files.record", lambda *_: None)
    monkeypatch.setattr("workers.process.children.Backoff.due", property(lambda backoff: backoff._delay < 30))
    monkeypatch.setattr("workers.node.placement.store.COUNTING_PARTS", 0)
    monkeypatch.setattr("workers.node.node.REPORT_SECONDS", 0)
    monkeypatch.setattr("engine.host.machine.total_memory", lambda: 100 * GIB)
    monkeypatch.setattr("engine.host.machine.available_memory", lambda: 100 * GIB)
    yield fleet
    for worker in (worker for node in fleet.nodes.values() for worker in node._slots.workers.values()):
        worker.child.close()
        worker.log.close()
