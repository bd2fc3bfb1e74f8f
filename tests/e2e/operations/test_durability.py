"""What was accepted outlives kills, a restart and a full disk, on `serve` with SQLite."""

import resource
import signal
from contextlib import contextmanager

import httpx
import pytest

from tests.batch_files import choices, ended, jsonl, results, submit
from tests.e2e.chaos import LONG_RUN, Chaos
from tests.e2e.service import CREDENTIALS, Service, events, frozen, is_listening, wait_for

LONG = {"model": "tiny", "prompt": "Hello", "max_tokens": 400, "ignore_eos": True, "seed": 5}
POISON = """
import os, sys
if "workers.ipc.engine_process" in sys.orig_argv:
    from engine.core import Engine
    step = Engine.step
    def fatal_step(self):
        deltas = step(self)
        if any(s.params.seed == 666 and len(s.tokens) > 50 for s in self.scheduler.running):
            os._exit(1)
        return deltas
    Engine.step = fatal_step
"""


def test_chaos(service, pytestconfig):
    kills = pytestconfig.getoption("--chaos-kills")
    victims = [*LONG_RUN, "service"] if kills else ["engine + redis", "web"]
    Chaos(service, pytestconfig.getoption("--chaos-seed")).run(victims, kills or len(victims))


def test_sigterm_lets_a_stream_finish_and_a_batch_carry_on_after_the_restart(service):
    expected = service.http.post("/v1/completions", json=LONG).json()["choices"]
    short = LONG | {"max_tokens": 20}
    engine = service.find("engine", "tiny")
    with service.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response:
        chunks = events(response)
        first = next(chunks)
        with frozen(engine):
            batch = submit(service.sdk, jsonl([short] * 400))
            wait_for(lambda: service.sdk.batches.retrieve(batch.id).status == "in_progress")
            service.process.send_signal(signal.SIGTERM)
            wait_for(lambda: not is_listening(httpx.URL(service.url).port), "new clients to be refused")
        *rest, done = chunks
    assert ("".join(chunk["choices"][0]["text"] for chunk in [first, *rest]), done) == (expected[0]["text"], "[DONE]")
    service.process.wait()
    assert service.process.returncode == 0
    assert service.sql("SELECT id FROM jobs_request WHERE status = 'running'") == []

    service.start_again()
    output = results(service.sdk, ended(service.sdk, batch).output_file_id)
    assert [choices(result) for result in output] == [
        service.http.post("/v1/completions", json=short).json()["choices"]
    ] * 400
    assert service.sql(f"SELECT max(attempt) FROM jobs_request WHERE batch_id = '{batch.id}'") == [(1,)]


@contextmanager
def full_disk(processes):
    """Makes every write to a file fail in these processes."""
    before = processes[0].rlimit(resource.RLIMIT_FSIZE)
    try:
        for process in processes:
            process.rlimit(resource.RLIMIT_FSIZE, (0, before[1]))
        yield
    finally:
        for process in processes:
            process.rlimit(resource.RLIMIT_FSIZE, before)


def test_with_the_disk_full_new_work_gets_a_503_and_accepted_work_waits(service):
    with frozen(engine := service.find("engine", "tiny")):
        batch = submit(service.sdk, jsonl([LONG | {"max_tokens": 5}] * 100))
        wait_for(lambda: service.sql(f"SELECT id FROM jobs_request WHERE batch_id = '{batch.id}' AND attempt = 1"))
        with full_disk([service.find(role) for role in ("web", "node", "worker")]):
            engine.resume()
            refused = service.http.post("/v1/completions", json=LONG)
            upload = service.http.post("/v1/files", files={"file": ("a", b"x" * 2**20)}, data={"purpose": "batch"})
            wait_for(lambda: engine.cpu_percent(interval=0.3) == 0, "the engine to rest")
    errors = [(response.status_code, response.json()["error"]["code"]) for response in (refused, upload)]
    assert errors == [(503, "database_unavailable"), (503, "storage_unavailable")]
    assert ended(service.sdk, batch).request_counts.completed == 100


@pytest.mark.long
def test_a_request_that_kills_real_engines_fails_and_its_neighbours_do_not(checkpoint, tmp_path):
    """It restarts five engines; tests/workers/test_quarantine.py is its quick form."""
    (tmp_path / "sitecustomize.py").write_text(POISON)
    flags = ["--model", checkpoint, "--served-model-name", "tiny"]
    with Service(tmp_path / "data", *flags, PYTHONPATH=str(tmp_path), **CREDENTIALS) as service:
        body = LONG | {"max_tokens": 3000}
        expected = service.wait_until_ready().http.post("/v1/completions", json=body).json()["choices"]
        with service.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            batch = submit(service.sdk, jsonl([body] * 5 + [body | {"seed": 666}]))
            *chunks, done = events(response)
        assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), done) == (expected[0]["text"], "[DONE]")
        batch = ended(service.sdk, batch)
        assert [choices(result) for result in results(service.sdk, batch.output_file_id)] == [expected] * 5
        (error,) = results(service.sdk, batch.error_file_id)
        assert (error["custom_id"], error["response"]["body"]["error"]["code"]) == ("row-5", "engine_crashed")
        assert service.log.count("The engine exited with status 1") <= 5
