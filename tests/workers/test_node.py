import sys
from types import SimpleNamespace

from inference_site.registry.models import Replica
from tests.e2e.service import wait_for
from tests.inference_site.conftest import model  # noqa: F401
from workers.node.node import NodeProcess
from workers.process import children


def test_a_model_that_keeps_crashing_on_start_backs_off_and_shows_why(model, monkeypatch):
    monkeypatch.setattr("workers.node.node.python", lambda *_: [sys.executable, "-S", "-c", "raise SystemExit(3)"])
    monkeypatch.setattr("workers.process.pid_files.record", lambda *_: None)
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(children, "time", clock)
    node, seen, starts = NodeProcess("a node"), set(), []

    def settled():
        node.reconcile()
        seen.update(Replica.objects.values_list("pk", flat=True))
        return not Replica.objects.live().exists()

    for second in range(16):
        known = len(seen)
        wait_for(settled)
        starts += [second] * (len(seen) - known)
        clock.now += 1
    assert starts == [0, 0, 1, 3, 7, 15]
    assert Replica.objects.first().error == "Its worker exited with status 3."
