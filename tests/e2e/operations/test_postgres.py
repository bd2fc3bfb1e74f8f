"""The same service on PostgreSQL and a shared Redis, with its limits set low enough to reach."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.e2e.api.test_stored_requests import *  # noqa: F403 (they run here too)
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import CREDENTIALS, Service, events, frozen, postgres_server, redis_server, wait_for
from tests.media import data_url, encoded, picture

SHORT = {"model": "tiny", "prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
QUEUE = 8
LIMITS = {"INFERENCE_MAX_QUEUE": str(QUEUE), "INFERENCE_REPLICA_WAIT_SECONDS": "3", "INFERENCE_STALL_SECONDS": "10"}
LIMITS["INFERENCE_NODE_MEMORY_BYTES"] = str(2**30)  # no room for a second replica, so a reload drains first


@pytest.fixture(scope="module")
def shared_service(checkpoint, tmp_path_factory):
    flags = ["--model", checkpoint, "--served-model-name", "tiny", "--max-num-seqs", "2"]
    with postgres_server() as database, redis_server() as redis:
        env = {"DATABASE_URL": database, "REDIS_URL": redis, **CREDENTIALS, **LIMITS}
        with Service(tmp_path_factory.mktemp("postgres"), *flags, **env) as service:
            yield service


def post(service, body, **options):
    return service.http.post("/v1/completions", json=body, **options)


def test_nul_survives_in_the_prompt_the_answer_and_the_stored_request(service, tokenizer):
    (nul,) = tokenizer.encode("\0").ids
    body = SHORT | {"prompt": "a\0b 😀", "logit_bias": {str(nul): 100}, "logprobs": 1, "z\0": {"b": 1, "a": 2}}
    answer = post(service, body).json()
    stored = service.stored(answer["id"])
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == ("\0" * 8, 8)
    assert (stored["request"], stored["response"], stored["ignored_fields"]) == (body, answer, ["z\0"])
    assert list(stored["request"]["z\0"]) == ["b", "a"]
    assert service.sql("SELECT count(*) FROM jobs_request") != [(0,)]


def test_nul_in_a_name_and_half_a_character_anywhere_are_plain_refusals(service):
    responses = [
        post(service, SHORT | {"model": "ti\0ny"}),
        service.http.get("/v1/models/ti%00ny"),
        service.http.get("/v1/requests/a%00b"),
        service.http.get("/v1/requests?after=a%00b"),
        service.http.post("/v1/completions", content=rb'{"model": "tiny", "prompt": "a", "user": "\udc00"}'),
    ]
    assert [response.status_code for response in responses] == [404, 404, 404, 400, 400]


def test_twins_under_one_idempotency_key_run_once(service):
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda _: post(service, SHORT, headers={"Idempotency-Key": "twins"}).json(), range(6))
    assert len({answer["id"] for answer in answers}) == 1


def test_one_picture_that_is_sent_and_let_go_by_many_at_once_is_never_an_error_and_never_left(service):
    part = {"type": "image_url", "image_url": {"url": data_url(encoded(picture(20, 10)))}}
    body = {"model": "tiny", "messages": [{"role": "user", "content": [part]}], "store": False}
    with ThreadPoolExecutor(3) as pool:
        errors = pool.map(lambda _: service.http.post("/v1/chat/completions", json=body).json()["error"], range(30))
    assert {(error["code"], "only text" in error["message"]) for error in errors} == {("invalid_value", True)}
    wait_for(lambda: service.sql("SELECT count(*) FROM media_mediafile") == [(0,)], "the picture to go")
    assert list((service.data_dir / "storage").glob("media/*/*")) == []


def test_a_full_queue_is_told_when_to_retry_and_takes_requests_again_once_it_has_room(service):
    accepted = []
    while (response := post(service, ENDLESS | {"background": True})).status_code == 202:
        accepted.append(response.json()["id"])
        assert len(accepted) < 100
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error"]["code"] == "queue_full"
    assert len(accepted) >= QUEUE
    for request_id in reversed(accepted):
        service.http.post(f"/v1/requests/{request_id}/cancel")
    assert {service.wait_until_finished(request_id)["status"] for request_id in accepted} == {"cancelled"}
    assert post(service, SHORT).status_code == 200


def test_a_stream_outlives_the_loss_of_every_database_connection(service):
    body = ENDLESS | {"max_tokens": 1000, "stream": True}
    engine = service.find("engine")
    with service.http.stream("POST", "/v1/completions", json=body) as response:
        chunks = events(response)
        next(chunks)
        with frozen(engine):
            others = "backend_type = 'client backend' AND pid != pg_backend_pid()"
            assert service.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        assert list(chunks)[-1] == "[DONE]"


def test_after_a_failover_every_process_leaves_the_server_that_became_read_only(service):
    """Sessions that are open become read-only, as on a demoted primary, and new ones can write, as on its successor."""
    worker, engine = service.find("worker"), service.find("engine")
    with psycopg.connect(service.env["DATABASE_URL"], autocommit=True) as old, frozen(engine):
        running = post(service, SHORT | {"background": True}).json()
        wait_for(lambda: service.stored(running["id"])["started_at"])
        old.execute("ALTER DATABASE postgres SET default_transaction_read_only = off")
        old.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        old.execute("SELECT pg_reload_conf()")
        wait_for(lambda: old.execute("SHOW transaction_read_only").fetchone() == ("on",))
    assert [post(service, SHORT).status_code for _ in range(8)] == [200] * 8
    stored = service.wait_until_finished(running["id"])
    assert (stored["status"], stored["attempts"], service.find("worker")) == ("completed", 1, worker)


def test_the_statement_that_postgresql_logs_when_an_insert_fails_has_no_prompt(service):
    """A trigger fails it, and names as the error the text that the server logs."""
    refuse = "BEGIN RAISE EXCEPTION 'refused %', current_query(); END"
    with psycopg.connect(service.env["DATABASE_URL"], autocommit=True) as database:
        database.execute(f"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ {refuse} $$")
        database.execute("CREATE TRIGGER refuse BEFORE INSERT ON jobs_request EXECUTE FUNCTION refuse()")
        try:
            assert post(service, SHORT | {"prompt": "a secret prompt", "store": False}).status_code == 503
        finally:
            database.execute("DROP FUNCTION refuse CASCADE")
    assert 'refused INSERT INTO "jobs_request"' in service.log and "a secret prompt" not in service.log


def test_with_no_replica_callers_get_a_503_while_background_requests_wait_for_one(service):
    engine = service.find("engine")
    with (
        frozen(service.find("node")),  # so that nothing is restarted
        service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response,
    ):
        chunks = events(response)
        next(chunks)
        engine.kill()
        wait_for(lambda: not service.is_ready())
        background = post(service, SHORT | {"background": True}).json()
        refused = post(service, SHORT | {"stream": True})
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "model_unavailable")
        assert list(chunks)[-1]["error"]["code"] == "model_unavailable"
        assert service.stored(background["id"])["status"] == "queued"
    assert service.wait_until_finished(background["id"])["status"] == "completed"


def test_an_engine_that_makes_no_progress_is_replaced(service):
    with frozen(service.find("engine")):
        request = post(service, SHORT | {"background": True}).json()
        stored = service.wait_until_finished(request["id"])
    assert (stored["status"], stored["attempts"]) == ("completed", 2)
    assert "made no progress" in service.log


def test_a_change_of_settings_lets_running_requests_finish_and_then_takes_effect(service):
    engine = service.find("engine")
    body = ENDLESS | {"max_tokens": 1000, "stream": True}
    with service.http.stream("POST", "/v1/completions", json=body) as response:
        chunks = events(response)
        first = next(chunks)
        with frozen(engine):
            service.sql("""UPDATE registry_servedmodel SET engine_settings = '{"max_model_len": 2000}' RETURNING id""")
            draining = "SELECT id FROM registry_replica WHERE state = 'draining'"
            wait_for(lambda: service.sql(draining), "the replica to drain")
        assert list(chunks)[-1] == "[DONE]"
    assert service.stored(first["id"])["attempts"] == 1
    service.wait_until_ready()
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "ignore_eos": True}
    answer = service.http.post("/v1/chat/completions", json=chat).json()
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (2000, "length")
