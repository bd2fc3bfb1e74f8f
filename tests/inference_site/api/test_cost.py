"""A request makes only so many queries, none of which Django has to compile, and is checked in full all the same."""

import json
import re
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
from django.db import connections
from django.db.backends.utils import CursorWrapper
from django.db.models.sql.compiler import SQLCompiler
from msgspec import msgpack

from engine.types import Delta, Prompt
from engine.types.params import NEUTRAL
from inference_site.accounts.models import ApiKey
from inference_site.api.http import uploaders
from inference_site.api.http.uploads import SMALL_BYTES
from inference_site.jobs.delivery import relay, waiter
from inference_site.jobs.messaging.broker import listener_channel, queue_name
from inference_site.jobs.models import Request
from tests.e2e.service import wait_for
from tests.inference_site.conftest import INFO
from tests.pooling import make_embedder
from tests.web_server import bearer, response_on, web  # noqa: F401
from workers.ipc.messages import Add, Pool
from workers.replica.database import Database
from workers.replica.pooling import PoolingTasks
from workers.replica.tasks import PUBLISHED_VECTOR_BYTES, Tasks

# ruff: noqa: F811

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
}
ADMIT = ["SELECT apikey", "SELECT servedmodel", "SELECT replica", "SELECT request"]
STORE = ["BEGIN", "INSERT request"]
CLAIM = ["SELECT replica", "BEGIN", "SELECT request", "UPDATE request", "SELECT servedmodel", "SELECT apikey"]
ANSWER = ["UPDATE request", "BEGIN", "UPDATE request", "INSERT charge", "SELECT request"]
LIMITS = {"requests_per_minute": 100, "tokens_per_minute": 1000, "concurrent_requests": 10}


def body_for(route):
    return json.dumps({"model": "m", **BODIES[route]}).encode()


@pytest.fixture
def ask(web, replica, redis, monkeypatch):
    """Sends a request, runs a worker's task for it with an engine that answers at once, and returns the status."""

    def send_encoded(command):
        request_id = msgpack.decode(command, type=Add).request.id
        threading.Thread(
            target=tasks.on_step, args=[[Delta(request_id, 0, 0, (5,), "a", finish_reason="stop")]]
        ).start()

    builder = Mock(**{f"from_{source}.return_value": Prompt((1, 2)) for source in ("chat", "text")})
    monkeypatch.setattr("workers.replica.inputs.prompts.PromptBuilder", lambda *_: builder)
    monkeypatch.setattr(uploaders, "RECENT_SECONDS", 3600)
    engine, database = Mock(send_encoded=send_encoded), Database()
    tasks = Tasks(replica, replace(INFO, sampling_defaults=NEUTRAL), engine, database)
    tasks.not_quarantining.set()
    wait_for(lambda: redis.pubsub_numsub(listener_channel(web.application.relay.listener))[0][1], "the relay")

    def ask(route, key):
        sent = web.post(route, body_for(route), **key)
        message = wait_for(lambda: redis.rpop(queue_name(replica.model_id)), "the task")
        tasks.generate(json.loads(message)["headers"]["id"])
        return response_on(sent).status

    yield ask
    database.run(connections.close_all)


def record_queries(monkeypatch):
    """Returns a list that gets the verb and table of every thread's queries, and "compiled" when Django makes one."""
    made, execute, set_up = [], CursorWrapper.execute, SQLCompiler.__init__

    def executing(cursor, sql, params=None):
        table = re.search(r'(?:FROM|INTO|UPDATE) "[a-z]+_(\w+)"', sql)
        made.append(f"{sql.split()[0]} {table[1]}" if table else sql.split()[0])
        return execute(cursor, sql, params)

    monkeypatch.setattr(CursorWrapper, "execute", executing)
    monkeypatch.setattr(SQLCompiler, "__init__", lambda *args: made.append("compiled") or set_up(*args))
    return made


@pytest.mark.parametrize("route", BODIES)
def test_the_queries_of_a_request(ask, monkeypatch, route):
    assert ask(route, key := bearer()) == 200
    made = record_queries(monkeypatch)
    assert ask(route, key) == 200
    assert made == ADMIT + STORE + CLAIM + ANSWER


@pytest.mark.parametrize(
    ("width", "store", "reads"), [(2, True, False), (PUBLISHED_VECTOR_BYTES, True, True), (2, False, True)]
)
def test_small_vectors_need_no_reading_of_their_row(web, replica, redis, monkeypatch, tmp_path, width, store, reads):
    def send_encoded(command):
        delta = Delta(msgpack.decode(command, type=Pool).request.id, 0, 0, (), "", finish_reason="stop", pooled=vector)
        threading.Thread(target=tasks.on_step, args=[[delta]]).start()

    vector, database = b"\0\0\0\x3f" * width, Database()
    info = replace(INFO, folder=str(make_embedder(tmp_path)), task="embed", dimensions=width)
    tasks = PoolingTasks(replica, info, Mock(send_encoded=send_encoded), database)
    tasks.not_quarantining.set()
    wait_for(lambda: redis.pubsub_numsub(listener_channel(web.application.relay.listener))[0][1], "the relay")
    monkeypatch.setattr(waiter, "_result", reading := Mock(wraps=waiter._result))
    monkeypatch.setattr(relay, "_look_up", lambda ids: dict.fromkeys(ids, waiter.Unfinished()))  # no poll comes first
    sent = web.post("/v1/embeddings", json.dumps({"model": "m", "input": "a", "store": store}).encode(), **bearer())
    tasks.generate(json.loads(wait_for(lambda: redis.rpop(queue_name(replica.model_id))))["headers"]["id"])
    answer, row = json.loads(response_on(sent).read()), Request.objects.get()
    database.run(connections.close_all)
    assert (answer["id"], answer["usage"]["total_tokens"]) == (row.id, 3)
    assert answer["data"][0]["embedding"] == [0.5] * width
    assert (reading.called, row.status) == (reads, "completed")
    assert (row.pooled and row.pooled.data) == (vector if store else None)


def test_a_keys_limits_add_four_queries(ask, monkeypatch):
    assert ask(CHAT, key := bearer(**LIMITS)) == 200
    made = record_queries(monkeypatch)
    assert ask(CHAT, key) == 200
    assert "compiled" not in made and len(made) == len(ADMIT + STORE + CLAIM + ANSWER) + 4


def test_the_next_request_meets_a_stopped_model_and_a_revoked_key(ask, web, model):
    assert ask(CHAT, key := bearer()) == 200
    model.stop()
    assert response_on(web.post(CHAT, body_for(CHAT), **key)).status == 404
    model.start()
    ApiKey.objects.update(revoked=True)
    assert response_on(web.post(CHAT, body_for(CHAT), **key)).status == 401
    assert response_on(web.post(CHAT, b"not JSON", **key)).status == 401
    assert response_on(web.post(CHAT, b"", size=SMALL_BYTES + 1, **key)).status == 401, "before its body has come"
