"""Pooling requests are stored requests: they have limits, usage and batches, and outlive a crash."""

import sqlite3
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.batch_files import ended, jsonl, results, submit
from tests.e2e.service import frozen, wait_for
from tests.pooling import WIDTH

EMBEDDINGS = "/v1/embeddings"
BODY = {"model": "embedder", "input": ["one two", "three"]}  # 7 tokens
RANK = {"model": "reranker", "query": "one", "documents": ["two", "three", "banana"]}


@pytest.fixture(scope="module")
def operator(shared_service):
    return shared_service.client(shared_service.manage("key", "create", "an operator", "--operator").strip())


def new_key(operator, name, **limits):
    return operator.post("/api/keys", json={"name": name, **limits}).raise_for_status().json()


def used(service, key):
    return service.sql(f"SELECT SUM(requests), SUM(prompt_tokens) FROM usage_dailyusage WHERE key_id = {key['id']}")[0]


def running(service, count):
    wait_for(lambda: service.sql("SELECT COUNT(*) FROM jobs_request WHERE status = 'running'")[0][0] >= count)


def test_it_is_stored_repeated_under_its_idempotency_key_and_counted_once(service, operator):
    app, once = service.client((key := new_key(operator, "an indexer"))["key"]), {"Idempotency-Key": "a"}
    answer = app.post(EMBEDDINGS, json=BODY | {"user": "me"}, headers=once).json()
    assert app.post(EMBEDDINGS, json=BODY | {"user": "me"}, headers=once).json() == answer
    (row,) = app.get("/v1/requests").json()["data"]
    assert (row["response"], row["usage"]["total_tokens"], row["ignored_fields"]) == (answer, 7, ["user"])
    assert row["created_at"] <= row["started_at"] <= row["finished_at"]
    assert service.http.get(f"/v1/requests/{answer['id']}").status_code == 404
    wait_for(lambda: used(service, key) == (1, 7), "its usage")
    assert 'vllm:request_prompt_tokens_count{model_name="embedder"' in operator.get("/metrics").text


def test_with_store_false_neither_its_text_nor_its_vectors_are_kept(service):
    answer = service.http.post(EMBEDDINGS, json=BODY | {"store": False}).json()
    assert len(answer["data"]) == 2
    assert service.sql(f"SELECT body, spec, pooled FROM jobs_request WHERE id = '{answer['id']}'") == [(None,) * 3]


def test_a_key_is_held_to_its_rate_and_its_budget(service, operator):
    app = service.client(new_key(operator, "a slow app", requests_per_minute=1)["key"])
    assert [app.post("/rerank", json=RANK).status_code for _ in range(2)] == [200, 429]
    assert "API key" in service.client().post("/v2/rerank", json=RANK).json()["detail"]

    app = service.client((key := new_key(operator, "a poor app", monthly_tokens=24))["key"])
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: app.post(EMBEDDINGS, json=BODY), range(6)))
    assert sorted(one.status_code for one in responses) == [200] * 3 + [429] * 3
    assert "3 tokens left" in app.post(EMBEDDINGS, json=BODY).json()["error"]["message"]
    wait_for(lambda: used(service, key)[1] == 21, "its usage")

    sdk = service.sdk.with_options(api_key=new_key(operator, "a poor batch", monthly_tokens=24)["key"])
    counts = ended(sdk, submit(sdk, jsonl([BODY] * 10, EMBEDDINGS), EMBEDDINGS)).request_counts
    assert (counts.completed, counts.failed) == (3, 7)


def test_requests_that_run_or_wait_for_their_turn_can_be_cancelled(service):
    large = {"model": "embedder", "input": ["one"] * 300, "background": True}
    with frozen(service.find("engine", "embedder")):
        ids = [service.http.post(EMBEDDINGS, json=large).json()["id"] for _ in range(5)]
        running(service, 5)
        for request_id in (ids[-1], ids[0]):
            service.http.post(f"/v1/requests/{request_id}/cancel")
            row = service.wait_until_finished(request_id)
            assert (row["status"], row["response"]) == ("cancelled", None)
    assert [len(service.wait_until_finished(one)["response"]["data"]) for one in ids[1:-1]] == [300] * 3


def test_a_batch_answers_rows_of_every_size_and_fails_only_the_bad_ones(service, operator):
    sdk = service.sdk.with_options(api_key=(key := new_key(operator, "a batch"))["key"])
    bodies = [{"model": "embedder", "input": [f"one {row}"] * (300 if row % 97 == 5 else 1)} for row in range(400)]
    bodies[7]["input"], bodies[8]["model"], bodies[9]["input"] = "one " * 100, "tiny", [1, 2]
    batch = ended(sdk, submit(sdk, jsonl(bodies, "/embeddings"), EMBEDDINGS))
    errors = [one["response"]["body"]["error"]["code"] for one in results(sdk, batch.error_file_id)]
    assert errors == ["context_length_exceeded", "wrong_task", "invalid_value"]
    alone = service.http.post(EMBEDDINGS, json=BODY | {"input": [f"one {row}" for row in range(400)]}).json()["data"]
    assert [
        [one["embedding"] for one in line["response"]["body"]["data"]] for line in results(sdk, batch.output_file_id)
    ] == [[alone[row]["embedding"]] * len(body["input"]) for row, body in enumerate(bodies) if row not in (7, 8, 9)]
    wait_for(lambda: used(service, key) == (400, batch.usage.input_tokens), "its usage")

    batch = ended(sdk, submit(sdk, jsonl([RANK] * 2, "/v2/rerank"), "/rerank"))
    expected = service.http.post("/v1/rerank", json=RANK).json()["results"]
    assert [line["response"]["body"]["results"] for line in results(sdk, batch.output_file_id)] == [expected] * 2


@pytest.mark.parametrize("role", ["engine", "worker"])
def test_nothing_is_lost_or_charged_twice_when_a_process_is_killed(service, operator, role):
    key = new_key(operator, f"outlives its {role}")
    app, sdk = service.client(key["key"]), service.sdk.with_options(api_key=key["key"])
    expected = service.http.post(EMBEDDINGS, json=BODY).json()["data"]
    with ThreadPoolExecutor(1) as pool:
        with frozen(service.find("engine", "embedder")):
            waiting = pool.submit(app.post, EMBEDDINGS, json=BODY)
            batch = submit(sdk, jsonl([BODY] * 100, EMBEDDINGS), EMBEDDINGS)
            running(service, 10)
            wait_for(lambda: service.sql("SELECT 1 FROM jobs_request WHERE status = 'running' AND batch_id IS NULL"))
            service.find(role, "embedder").kill()
        assert (answer := waiting.result().json())["data"] == expected
    assert app.get(f"/v1/requests/{answer['id']}").json()["attempts"] == 2
    lines = results(sdk, ended(sdk, batch).output_file_id)
    assert [line["response"]["body"]["data"] for line in lines] == [expected] * 100
    wait_for(lambda: used(service, key) == (101, 707), "its usage")


def test_a_backup_has_the_vectors(service, tmp_path):
    answer = service.http.post(EMBEDDINGS, json=BODY).json()
    service.manage("backup", tmp_path / "backup")
    query = f"SELECT pooled FROM jobs_request WHERE id = '{answer['id']}'"
    with closing(sqlite3.connect(tmp_path / "backup" / "db.sqlite3")) as backup:
        ((kept,),) = backup.execute(query)
    assert b"".join(struct.pack(f"<{WIDTH}f", *one["embedding"]) for one in answer["data"]) in kept


def test_an_alias_gives_its_models_vectors_and_scores_at_its_price(service, operator):
    models = {model["name"]: model["id"] for model in operator.get("/api/models").json()["data"]}
    for route, body in ((EMBEDDINGS, BODY), ("/v1/rerank", RANK)):
        alias = operator.post("/api/aliases", json={"name": "stable", "model": body["model"]}).json()
        operator.patch(model := f"/api/models/{models[body['model']]}", json={"input_price": 10**6})
        key = new_key(operator, "billed", allowed_models=["stable"])
        aliased = service.client(key["key"]).post(route, json=body | {"model": "stable"}).json()
        operator.patch(model, json={"input_price": None})
        operator.delete(f"/api/aliases/{alias['id']}")
        direct, own = service.http.post(route, json=body).json(), dict.fromkeys(("id", "created"))
        assert aliased | own == direct | own
        assert operator.get(f"/api/usage?key={key['id']}").json()["total"]["cost"] == direct["usage"]["total_tokens"]
