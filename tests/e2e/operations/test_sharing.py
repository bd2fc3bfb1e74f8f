"""No key can stop the others, fill the disk with one request, or spend more than its budget."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.batch_files import ended, jsonl, submit
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import events, wait_for

SHORT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "ignore_eos": True}
WORDS = "river mountain letter garden window market winter engine harbour teacher forest bridge candle".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def other(shared_service):
    with shared_service.new_client() as client:
        yield client


def test_a_short_chat_is_answered_beside_another_keys_endless_choices_and_full_worker(service, other):
    with ExitStack() as stack:
        for body in (ENDLESS | {"n": 128}, *[ENDLESS] * 90):
            request_id = service.http.post("/v1/completions", json=body | {"background": True}).json()["id"]
            stack.callback(service.http.post, f"/v1/requests/{request_id}/cancel")
        wait_for(lambda: service.sql("SELECT count(*) FROM jobs_request WHERE status = 'running'") == [(80,)])
        with other.stream("POST", "/v1/chat/completions", json=SHORT | {"stream": True}) as response:
            assert list(events(response))[-1] == "[DONE]"
        service.sql("UPDATE jobs_request SET cancel_requested = 1 WHERE finished_at IS NULL")  # quicker than 91 calls


def stored_bytes(service, request_id):
    (row,) = service.sql(f"SELECT * FROM jobs_request WHERE id = '{request_id}'")
    return sum(len(value if isinstance(value, bytes) else str(value).encode()) for value in row if value is not None)


def many_prompts(text):
    schema = {"type": "object", "properties": {"a": {"type": "boolean", "description": text(80_000)}}}
    prompts = [text(3) for _ in range(1024)]
    return "/v1/completions", {"prompt": prompts, "structured_outputs": {"json": schema}, "max_tokens": 2}


def long_chat(text):
    turns = [{"role": ("user", "assistant")[turn % 2], "content": text(30)} for turn in range(59)]
    return "/v1/chat/completions", {"messages": turns, "max_tokens": 0}


@pytest.mark.parametrize("shape", [many_prompts, long_chat])
def test_a_request_is_stored_in_at_most_three_times_its_body_and_answer(service, shape):
    chooser = random.Random(1)
    route, body = shape(lambda words: " ".join(chooser.choices(WORDS, k=words)))
    sent = json.dumps(body | {"model": "tiny"}).encode()
    response = service.http.post(route, content=sent)
    assert response.status_code == 200, response.text
    assert stored_bytes(service, response.json()["id"]) <= 3 * (len(sent) + len(response.content)) + 2048
    assert len(set(service.stored(response.json()["id"])["seeds"])) == len(response.json()["choices"])


def test_what_is_left_of_a_budget_bounds_what_a_key_can_start(service):
    name, budget = "a small budget", 200
    body = {"model": "tiny", "prompt": [1, 2, 3], "ignore_eos": True}
    with service.client(service.manage("key", "create", name).strip()) as client, ThreadPoolExecutor(12) as pool:
        service.sql(f"UPDATE accounts_apikey SET monthly_tokens = {budget} WHERE name = '{name}'")
        error = client.post("/v1/completions", json=body | {"n": 8, "max_tokens": 1000}).json()["error"]
        assert error["code"] == "insufficient_quota" and "Lower max_tokens to 24," in error["message"]
        answers = list(pool.map(lambda _: client.post("/v1/completions", json=body | {"max_tokens": 37}), range(12)))
        assert sorted(answer.status_code for answer in answers) == [200] * 5 + [429] * 7
        assert sum(row["usage"]["total_tokens"] for row in client.get("/v1/requests").json()["data"]) == budget

        service.sql(f"UPDATE accounts_apikey SET monthly_tokens = {2 * budget} WHERE name = '{name}'")
        sdk = service.sdk.with_options(api_key=client.headers["Authorization"].removeprefix("Bearer "))
        batch = ended(sdk, submit(sdk, jsonl([body | {"max_tokens": 37}] * 12)))
        assert (batch.request_counts.completed, batch.usage.total_tokens) == (5, budget)
