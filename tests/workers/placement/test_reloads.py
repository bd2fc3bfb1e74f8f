"""Nodes and models through failures and changes."""

import signal
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from inference_site.monitoring.reaper import Reaper
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Node
from tests.e2e.service import wait_for
from tests.inference_site.conftest import INFO, app_key, model, new_request, redis, redis_url  # noqa: F401
from tests.workers.placement.fleet import Fleet, fleet  # noqa: F401
from workers.node.sizing_process import SizingAnswer
from workers.process import children

pytestmark = pytest.mark.filterwarnings("ignore:No directory at")
DUE = children.Backoff.due  # as it is before `fleet` replaces it


@pytest.fixture
def waits(new_request, redis):
    """Whether a queued request with a caller is left to wait."""

    def waits():
        request = new_request()
        Reaper().reap()
        request.refresh_from_db()
        return request.status == "queued"

    return waits


@pytest.mark.parametrize(("nodes", "replicas", "small"), [("ab", 1, ("b", 0)), ("a", 2, ("a", 1))])
def test_callers_wait_for_a_working_replicas_successor_though_another_cannot_load(fleet, waits, nodes, replicas, small):
    fleet.start(*nodes, replicas=replicas)
    fleet.fail(*small)
    assert waits()
    fleet.load()
    fleet.replica().end("The engine was killed by signal 9.")
    assert waits()
    fleet.reconcile()
    assert fleet.replica().state == "loading" and waits()
    fleet.fail()
    assert not waits()


def test_a_node_that_has_long_gone_keeps_no_caller_waiting(fleet, waits):
    fleet.start("a", "b")
    fleet.load()
    fleet.fail("b")
    Replica.objects.filter(node="a").update(heartbeat_at=(long_ago := timezone.now() - timedelta(minutes=5)))
    Node.objects.filter(name="a").update(heard_at=long_ago)
    assert not waits()


def test_a_change_that_cannot_load_is_reverted_while_callers_wait(fleet, waits, settings, caplog, admin_client):
    settings.REPLICA_WAIT_SECONDS = 0
    fleet.start("a")
    fleet.load(commit="c1")
    fleet.save(source="owner/<other>", temperature=0.5)
    fleet.end()
    assert fleet.replica().config.model == "owner/<other>" and waits()
    fleet.replica().end("It doesn't fit.", failed=True)
    assert not fleet.model.is_broken()
    fleet.reconcile()
    assert (fleet.model.source, fleet.model.temperature, fleet.replica().config.revision) == ("owner/m", 0.5, "c1")
    assert waits() and "The change of source was reverted: It doesn't fit." in caplog.text
    fleet.load(commit="c1")
    page = admin_client.get(f"/admin/registry/servedmodel/{fleet.model.pk}/change/").text
    assert "was reverted" in page and "Hub id or folder was to be <code>owner/&lt;other&gt;" in page
    fleet.save(max_num_seqs=2)
    assert fleet.model.reverted is None


def test_a_change_is_reverted_when_its_loading_is_killed_twice(fleet):
    fleet.start("a")
    fleet.load()
    fleet.save(max_num_seqs=1000)
    fleet.end()
    fleet.kill()
    assert fleet.model.max_num_seqs == 1000 and fleet.model.is_reloading()
    fleet.kill()
    assert fleet.model.max_num_seqs is None and fleet.model.is_reloading()
    assert "signal 9" in fleet.model.reverted.error


def test_a_bad_change_never_reaches_the_second_replica(fleet):
    fleet.start("a", replicas=2)
    fleet.load()
    fleet.load("a", 1)
    second = fleet.replica("a", 1)
    fleet.save(dtype="float16")
    fleet.end()
    fleet.fail()
    fleet.load()
    assert fleet.model.dtype == "auto" and list(Replica.objects.ready()) == [fleet.replica(), second]


def test_a_node_that_never_could_load_the_model_reverts_no_change(fleet):
    fleet.start("a", "b")
    fleet.load()
    fleet.fail("b")
    fleet.save(max_num_seqs=2)
    fleet.fail("b")
    fleet.end()
    fleet.load()
    assert (fleet.model.max_num_seqs, fleet.model.reverted, fleet.model.is_untested) == (2, None, False)


def test_a_replica_that_never_fitted_leaves_the_memory_to_the_one_that_reloads(fleet):
    fleet.start("a", replicas=2, gib=1)
    fleet.load()
    fleet.save(max_num_seqs=2)
    fleet.end()
    assert fleet.replica("a", 1) is None and fleet.replica().config.max_num_seqs == 2


def test_with_room_the_old_replica_serves_until_its_successor_does_and_through_a_bad_change(fleet):
    fleet.start("a", gib=2)
    fleet.load()
    old = fleet.replica()
    fleet.save(dtype="float16")
    fleet.fail()
    assert fleet.model.dtype == "auto" and list(Replica.objects.live()) == list(Replica.objects.ready()) == [old]
    fleet.model.restart()
    fleet.reconcile()
    fleet.fail()
    assert list(Replica.objects.ready()) == [old] and not fleet.model.is_broken()
    fleet.save(max_num_seqs=2)
    assert [replica.state for replica in Replica.objects.live()] == ["loading", "ready"]
    fleet.load()
    assert [(replica.state, replica.number) for replica in Replica.objects.live()] == [("ready", 0), ("draining", 0)]


def test_a_change_that_cannot_be_sized_is_reverted_with_no_pause(fleet):
    fleet.start("a")
    fleet.load()
    old, fits = fleet.replica(), fleet.size
    fleet.size = lambda job: SizingAnswer(problem="It is too long.") if job.config.max_model_len else fits(job)
    fleet.save(max_model_len=10**6)
    assert fleet.model.reverted.error == "It is too long." and list(Replica.objects.all()) == [old]
    assert fleet.replica().state == "ready"


def test_a_change_reaches_the_second_node_only_once_the_first_serves_with_it(fleet):
    fleet.start("a", "b")
    fleet.load()
    fleet.load("b")
    fleet.save(max_num_seqs=2)
    fleet.finish_draining()
    assert [fleet.replica(node).state for node in "ab"] == ["loading", "ready"]
    fleet.load()
    assert [fleet.replica(node).state for node in "ab"] == ["ready", "draining"]


def test_bad_flags_are_reverted_and_a_restored_flag_can_still_be_dropped(fleet):
    ServedModel.apply_command_line({"m": "owner/m"}, {"max_num_seqs": 2})
    Replica.begin(ServedModel.named("m"), "a").become_ready(INFO)
    Replica.objects.end()
    ServedModel.apply_command_line({"m": "owner/m"}, {"max_model_len": 10**6})
    fleet.model.refresh_from_db()
    fleet.start("a")
    fleet.fail()
    assert (fleet.replica().config.max_model_len, fleet.replica().config.max_num_seqs) == (None, 2)
    ServedModel.apply_command_line({"m": "owner/m"}, {})
    assert ServedModel.named("m").max_num_seqs is None


def test_a_bad_change_of_a_setting_that_is_newer_than_the_working_ones_is_reverted(fleet):
    fleet.start("a")
    fleet.load()
    del fleet.model.working.settings["max_num_seqs"]
    fleet.model.save(update_fields=["working"])
    fleet.save(max_num_seqs=1000)
    fleet.end()
    fleet.fail()
    assert (fleet.model.max_num_seqs, fleet.model.reverted.tried) == (None, {"max_num_seqs": 1000})


def test_every_node_serves_the_commit_that_was_loaded_first(fleet):
    fleet.start("a", "b", "c")
    fleet.load(commit="c1")
    fleet.load("b", commit="c1")
    fleet.replica("c").become_ready(replace(INFO, revision="c2"))
    assert [fleet.replica(node).state for node in "abc"] == ["ready", "ready", "draining"]
    fleet.end("c")
    assert fleet.replica("c").config.revision == "c1"


@pytest.mark.parametrize(
    ("act", "revision"),
    [
        (lambda fleet: fleet.model.restart(), "c1"),
        (lambda fleet: fleet.save(dtype="float16"), "c1"),
        (lambda fleet: fleet.model.update(), None),
        (lambda fleet: fleet.save(revision="v2"), "v2"),
        (lambda fleet: fleet.save(source="owner/other"), None),
    ],
    ids=["restart", "setting", "update", "revision", "source"],
)
def test_only_an_update_or_another_source_or_revision_leaves_the_commit(fleet, act, revision):
    fleet.start("a")
    fleet.load(commit="c1")
    act(fleet)
    fleet.reconcile()
    assert fleet.replica().state == "draining"
    fleet.end()
    assert fleet.replica().config.revision == revision
    fleet.load(commit=(commit := "c1" if revision == "c1" else "c2"))
    assert (fleet.model.commit, fleet.replica().state) == (commit, "ready")


def test_a_node_that_was_killed_ends_the_replicas_that_it_left(fleet):
    left = Replica.begin(fleet.model, "a")
    fleet.start("a")
    assert Replica.objects.live().get() != left


def fall_silent(fleet):
    Replica.objects.update(heartbeat_at=timezone.now() - timedelta(minutes=1))


def be_reaped(fleet):
    fall_silent(fleet)
    Reaper().reap()


def freeze(fleet):
    fleet.child().send_signal(signal.SIGSTOP)
    wait_for(lambda: fleet.child().frozen)
    fall_silent(fleet)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (be_reaped, "m stopped: Its worker stopped sending heartbeats."),
        (freeze, "m stopped: Its worker was frozen"),
        (Fleet.kill, "m stopped: Its worker was killed by signal 9."),
        (lambda fleet: ServedModel.objects.all().delete(), "Its model was deleted"),
        (lambda fleet: fleet.model.stop(), "Unloading m: it was stopped"),
        (lambda fleet: fleet.model.restart(), "Unloading m: a restart was asked for."),
        (lambda fleet: fleet.save(dtype="float16"), "Unloading m: its settings have changed."),
    ],
)
def test_the_log_says_why_a_worker_was_ended(fleet, caplog, act, words):
    caplog.set_level("INFO", "workers")
    fleet.start("a")
    fleet.load()
    act(fleet)
    fleet.nodes["a"].reconcile()
    assert words in caplog.text


def test_a_model_that_keeps_crashing_on_start_backs_off_and_shows_why(fleet, monkeypatch):
    monkeypatch.setattr("workers.node.launchers.python", lambda *_: ["sh", "-c", "exit 3"])
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(children, "time", clock)
    monkeypatch.setattr(children.Backoff, "due", DUE)
    fleet.join("a")
    seen, starts = set(), []

    def settled():
        fleet.nodes["a"].reconcile()
        seen.update(Replica.objects.values_list("pk", flat=True))
        return not Replica.objects.live().exists()

    for second in range(16):
        known = len(seen)
        wait_for(settled)
        starts += [second] * (len(seen) - known)
        clock.now += 1
    assert starts == [0, 0, 1, 3, 7, 15]
    assert Replica.objects.first().error == "Its worker exited with status 3."
