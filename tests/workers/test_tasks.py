"""How requests with media take turns in a worker, with a stand-in for the engine and for the slow work on pixels."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from django.db import connections
from msgspec import msgpack

from engine.multimodal.parts import media_parts
from engine.types.messages import Delta, Prompt
from engine.types.params import NEUTRAL
from inference_site.accounts.models import ApiKey
from inference_site.common.errors import INTERNAL
from inference_site.jobs.models import Request
from inference_site.jobs.values import AttemptId
from inference_site.media import store
from tests.e2e.service import PATIENCE, wait_for
from tests.inference_site.conftest import INFO, app_key, files, model, new_request, replica  # noqa: F401
from tests.media import LOOPBACK, Reply, encoded, picture, serving
from workers.ipc.messages import Add
from workers.replica import tasks as tasks_module
from workers.replica.backlog import Backlog
from workers.replica.claims import TEXT_SLOTS
from workers.replica.database import Database
from workers.replica.tasks import PREPARING_THREADS, Tasks

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("files")]
PNG = encoded(picture(20, 10))


class Bench:
    """A worker's tasks. Its builder waits at `gate`, and its engine only notes what it is sent."""

    def __init__(self, create, threads):
        self.gate, self.preparing, self.added = threading.Event(), [], SimpleQueue()
        self.database, self._create, self._threads = Database(), create, threads

    def from_chat(self, messages, *, read, **_):
        if contents := [read(part) for part in media_parts(messages)]:
            self.preparing.append(contents)
            self.gate.wait(PATIENCE)
        return Prompt((1, 2))

    def send(self, _abort):
        pass

    def send_encoded(self, command):
        self.added.put(msgpack.decode(command, type=Add).request.id)
        (sent := Future()).set_result(None)
        return sent

    def ask(self, url=None, *, stored=False, **fields):
        content = [{"type": "image_url", "image_url": {"url": url}}] if url else "Hi"
        body = {"model": "m", "messages": [{"role": "user", "content": content}]}
        row = self.database.run(self._create, kind="chat", body=body, has_media=bool(url), **fields)
        if stored:
            link = store.keep(PNG, "image", row.key_id, url, self.database.run)
            self.database.run(type(link).attach, [link], row.id)
        return SimpleNamespace(id=row.id, task=self._threads.submit(self.tasks.generate, row.id))

    def ask_about_a_picture(self, **fields):
        return self.ask("/v1/media/stored", stored=True, **fields)

    def next_added(self, seconds=PATIENCE):
        return self.added.get(timeout=seconds).split("/")[0]

    def row(self, asked):
        return self.database.run(Request.objects.get, pk=asked.id)

    def cancel(self, asked):
        wait_for(lambda: self.row(asked).status == "running")
        self.tasks.stop(AttemptId(asked.id, 1))
        wait_for(lambda: self.row(asked).status == "cancelled")


@pytest.fixture
def bench(new_request, replica, monkeypatch):
    with ThreadPoolExecutor(32) as threads:
        bench = Bench(new_request, threads)
        monkeypatch.setattr("workers.replica.inputs.prompts.PromptBuilder", lambda *_: bench)
        monkeypatch.setattr(tasks_module, "Backlog", lambda *_: Backlog(limit=1))
        bench.tasks = Tasks(replica, replace(INFO, sampling_defaults=NEUTRAL), bench, bench.database)
        bench.tasks.not_quarantining.set()
        yield bench
        bench.database.run(bench.tasks.claims.close)
        bench.tasks.interrupt_all(INTERNAL)
        bench.gate.set()
    bench.database.run(connections.close_all)


def test_few_requests_prepare_media_at_once_and_neither_text_nor_a_cancel_waits_for_them(bench):
    asked = [bench.ask_about_a_picture() for _ in range(PREPARING_THREADS + 1)]
    wait_for(lambda: len(bench.preparing) == PREPARING_THREADS)
    assert bench.ask().id == bench.next_added()
    for request in asked:
        bench.cancel(request)
    bench.gate.set()
    assert bench.ask_about_a_picture().id == bench.next_added()
    assert bench.preparing == [[PNG]] * (PREPARING_THREADS + 1) and bench.added.empty()


def test_pixels_wait_until_the_engine_has_answered_those_before_them(bench):
    bench.gate.set()
    first = bench.ask_about_a_picture()
    assert bench.next_added() == first.id
    second = bench.ask_about_a_picture()
    assert bench.ask().id == bench.next_added()
    with pytest.raises(Empty):
        bench.next_added(0.2)
    bench.tasks.on_step([Delta(f"{first.id}/1/0", 0, 0, (5,), "a")])
    assert bench.next_added() == second.id
    third = bench.ask_about_a_picture()
    bench.cancel(second)
    assert bench.next_added() == third.id


def test_requests_with_media_leave_slots_for_text_and_the_oldest_gets_the_next_one(bench):
    held = [bench.ask_about_a_picture() for _ in range(bench.tasks.claims.single_slots - TEXT_SLOTS)]
    wait_for(lambda: all(bench.row(request).status == "running" for request in held))
    older, newer = bench.ask_about_a_picture(), bench.ask_about_a_picture()
    assert [request.task.result(PATIENCE) or bench.row(request).attempt for request in (older, newer)] == [0, 0]
    assert bench.ask().id == bench.next_added()
    bench.cancel(held[-1])
    assert [attempt.row.id for attempt in bench.database.run(bench.tasks.claims.take_waiting)] == [older.id]


def test_another_keys_picture_passes_the_pictures_that_one_key_has_piled_up(bench):
    bench.gate.set()
    crowd = [bench.ask_about_a_picture() for _ in range(bench.tasks.claims.single_slots - TEXT_SLOTS)]
    assert bench.next_added() in {request.id for request in crowd}
    wait_for(lambda: len(bench.preparing) == 1 + PREPARING_THREADS)
    other = bench.database.run(ApiKey.objects.create, name="another", digest="another")
    assert bench.ask_about_a_picture(key=other).id == bench.next_added()


@pytest.mark.parametrize("faults", [["finish"], ["finish", "fail_without_result"]])
def test_a_request_whose_commit_raises_fails_or_is_run_again(bench, monkeypatch, faults):
    for name in faults:
        monkeypatch.setattr(Request, name, Mock(side_effect=ValueError))
    asked = bench.ask()
    bench.tasks.on_step([Delta(f"{bench.next_added()}/1/0", 0, 0, (5,), "a", finish_reason="stop")])
    asked.task.result(PATIENCE)
    bench.database.run(bench.tasks.claims.reconcile)
    row = bench.row(asked)
    assert (row.status, row.error) == (("queued", None) if "fail_without_result" in faults else ("failed", INTERNAL))


def test_a_request_waits_while_running_ones_might_spend_what_its_key_has_left(bench):
    bench.database.run(ApiKey.objects.update, monthly_tokens=150)  # each could take the context of 100
    first = bench.ask()
    assert bench.next_added() == first.id
    second, cancelled = bench.ask(), bench.ask()
    with pytest.raises(Empty):
        bench.next_added(0.3)
    bench.cancel(cancelled)
    bench.tasks.on_step([Delta(f"{first.id}/1/0", 0, 0, (5,) * 88, "a", finish_reason="stop")])
    assert bench.next_added() == second.id
    assert bench.row(second).inputs.max_tokens[0] == 150 - 90 - 2


def test_requests_that_start_again_do_not_wait_for_each_others_old_reservations(bench):
    bench.database.run(ApiKey.objects.update, monthly_tokens=150)
    again = [bench.ask_about_a_picture(reserved_tokens=100) for _ in range(2)]
    wait_for(lambda: len(bench.preparing) == 2)
    bench.gate.set()
    assert bench.next_added() in [asked.id for asked in again]


def test_slow_servers_hold_up_neither_other_media_nor_a_cancel(bench, settings):
    settings.MEDIA_NETWORKS = LOOPBACK
    bench.gate.set()
    with serving({"/slow": Reply(PNG, body_pause=1)}) as site:
        slow = [bench.ask(site.url("/slow")) for _ in range(PREPARING_THREADS)]
        wait_for(lambda: site.hits["/slow"] == len(slow))
        assert bench.ask_about_a_picture().id == bench.next_added()
        for request in slow:
            bench.cancel(request)


def test_a_url_on_this_machine_is_refused_unless_the_operator_allows_it(bench):
    with serving({"/a": PNG}) as site:
        refused = bench.ask(site.url("/a"))
        refused.task.result(PATIENCE)
    error = bench.row(refused).error
    assert (error.status, error.param, site.hits) == (400, "messages[0].content[0]", {})


def test_a_request_whose_body_the_migration_could_not_read_fails_and_holds_up_no_other(bench):
    damaged, sound = bench.ask(spec=None), bench.ask()
    damaged.task.result(PATIENCE)
    assert (bench.row(damaged).error.code, bench.next_added()) == ("internal_error", sound.id)
