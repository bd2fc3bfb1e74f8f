"""A working model stays what it is, and stays up, whatever happens on the hub or is saved by an operator."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from engine.bench.__main__ import main as benchmark
from tests.checkpoints import make_checkpoint
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import CREDENTIALS, KEY, Service, events, frozen, wait_for
from tests.hub import REPOSITORY, hub_server
from tests.workers.nvidia import pretend_tool

MODEL = "/api/models/1"
DAMAGED = {"model.safetensors": b"cut short"}


@pytest.fixture
def hub(tmp_path, checkpoint):
    with hub_server(tmp_path / "cache") as hub:
        hub.push(checkpoint)
        yield hub


@pytest.fixture
def fine_tune(tmp_path):
    return make_checkpoint(tmp_path / "fine-tune", seed=1, max_position_embeddings=65536)


def serve(tmp_path, source, *flags, **env):
    return Service(tmp_path / "data", "--model", source, "--served-model-name", "tiny", *flags, **CREDENTIALS, **env)


def as_operator(service):
    return service.client(service.manage("key", "create", "deploy", "--operator").strip())


def answer(service):
    response = service.http.post("/v1/completions", json={"model": "tiny", "prompt": "Hello", "temperature": 0})
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def ready_replica(operator, after=None):
    def find():
        replicas = operator.get(MODEL).json()["replicas"]
        return next((one for one in replicas if one["state"] == "ready" and one["id"] != (after or {}).get("id")), None)

    return wait_for(find, "a ready replica")


@contextmanager
def steady_traffic(service):
    """Keeps two plain and two streaming clients asking. Yields the ids of their answers, and raises if one fails."""
    answered, stop = [], threading.Event()
    body = {"model": "tiny", "prompt": "Hello", "max_tokens": 40, "ignore_eos": True}

    def keep_asking(stream):
        while not stop.wait(0.05):
            response = service.http.post("/v1/completions", json=body | {"stream": stream})
            assert response.status_code == 200, response.text
            *_, last, done = events(response) if stream else (response.json(), "[DONE]")
            assert done == "[DONE]" and last["choices"][0]["finish_reason"] == "length", response.text
            answered.append(last["id"])

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, stream) for stream in (False, False, True, True)]
        try:
            yield answered
        finally:
            stop.set()
        for client in clients:
            client.result()


class TestTwoReplicas:
    """They share a service, since engines are slow to start. The second test changes its settings."""

    @pytest.fixture(scope="class")
    @staticmethod
    def shared_service(tmp_path_factory):
        folder = tmp_path_factory.mktemp("replicas")
        checkpoint = make_checkpoint(folder / "tiny", max_position_embeddings=2**22)
        env = pretend_tool(folder, "echo 'No driver is loaded.'; exit 9") | {"INFERENCE_NODE_MEMORY_BYTES": str(2**31)}
        with serve(folder, checkpoint, "--replicas", "2", **env) as service:
            wait_for(lambda: service.log.count(f"tokens instead of {2**22}") == 2, "both replicas")
            yield service

    def test_they_divide_the_ram_when_nvidia_smi_fails_and_the_benchmark_runs_against_them(self, service, capsys):
        assert service.log.count("runs on the CPU, because nvidia-smi failed with status 9 (No driver is loaded)") == 2
        first, second = re.findall(r"tiny is ready on cpu, with a context of (\d+) tokens", service.log)
        assert service.http.get("/v1/models").json()["data"][0]["max_model_len"] == int(first) == int(second)
        assert 2**16 < int(first) < 2**29 // 512  # the bytes of a token
        assert [process["role"] for process in service.processes()].count("engine") == 2
        benchmark(["http", f"{service.url}/v1", "tiny", "--key", KEY, "--only", "mixed"])
        assert '"output_tokens": 2575' in capsys.readouterr().out

    def test_they_reload_one_at_a_time_under_traffic_and_no_request_fails(self, service):
        operator = as_operator(service)

        def ready():
            return {one["id"] for one in operator.get(MODEL).json()["replicas"] if one["state"] == "ready"}

        wait_for(lambda: len(ready()) == 2, "both replicas")
        old, answered_alone = ready(), {}
        [(earlier,)] = service.sql("SELECT COUNT(*) FROM jobs_request")

        def replaced():
            now = ready()
            assert now and service.is_ready(), "no replica was ready"
            if len(now) == 1:
                answered_alone.setdefault(min(now), []).append(len(answered))
            return len(now - old) == 2

        with steady_traffic(service) as answered:
            wait_for(lambda: answered, "the first answer")
            assert operator.patch(MODEL, json={"max_model_len": 128}).status_code == 200
            wait_for(replaced, "both replicas to be replaced")

        # First an old replica served alone, and then a new one. Answers kept coming from each.
        phases = [(pk in old, counts[-1] > counts[0]) for pk, counts in answered_alone.items()]
        assert phases == [(True, True), (False, True)]
        loaded = service.sql("SELECT info FROM registry_replica WHERE state = 'ready'")
        assert [json.loads(info)["max_model_len"] for (info,) in loaded] == [128, 128]
        endings = service.sql("SELECT status, COUNT(*) FROM jobs_request GROUP BY status")
        assert endings == [("completed", earlier + len(answered))]
        assert operator.get(MODEL).json()["reverted"] is None and "Traceback" not in service.log


def test_a_hub_model_keeps_its_commit_without_the_hub_and_outlives_bad_changes(hub, fine_tune, tmp_path):
    with serve(tmp_path, REPOSITORY, **hub.variables) as service:
        operator, commit = as_operator(service), hub.main
        first, expected = ready_replica(operator), answer(service)
        assert first["commit"] == operator.get(MODEL).json()["commit"] == commit
        for words in (f"Downloading {REPOSITORY}: ", "tiny: compiling kernels", "tiny: loading weights"):
            assert words in service.log

        hub.push(fine_tune, **DAMAGED)
        hub.asked.clear()
        service.find("engine").kill()
        refused = operator.patch(MODEL, json={"max_num_seqs": 2, "max_model_len": 10**6})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "max_model_len")
        assert operator.get(MODEL).json()["max_num_seqs"] is None
        assert answer(service) == expected and hub.asked == []
        second = ready_replica(operator, after=first)
        assert second["fingerprint"] == first["fingerprint"] != ""

        assert operator.post(f"{MODEL}/update").status_code == 200
        wait_for(lambda: operator.get(MODEL).json()["reverted"], "the revert")
        assert answer(service) == expected and ready_replica(operator)["id"] == second["id"]
        model = operator.get(MODEL).json()
        assert model["commit"] == commit and "damaged" in model["reverted"]["error"]
        assert "tiny is back on the last settings that worked" in service.log


@pytest.mark.long
def test_serve_keeps_the_commit_through_a_restart_with_bad_flags_until_an_update(hub, fine_tune, tmp_path):
    with serve(tmp_path, REPOSITORY, "--max-model-len", "64", **hub.variables) as service:
        expected = answer(service.wait_until_ready())
    newest = hub.push(fine_tune)
    hub.asked.clear()
    with serve(tmp_path, REPOSITORY, "--max-model-len", "9000000", **hub.variables) as service:
        operator = as_operator(service)
        before = ready_replica(operator)
        assert answer(service) == expected and hub.asked == []
        model = operator.get(MODEL).json()
        assert (model["max_model_len"], model["reverted"]["tried"]) == (64, {"max_model_len": 9000000})

        assert operator.post(f"{MODEL}/update").json()["reverted"] is None
        after = ready_replica(operator, after=before)
        assert after["commit"] == operator.get(MODEL).json()["commit"] == newest
        assert after["fingerprint"] != before["fingerprint"] and answer(service) != expected


class TestInterruptedStreams:
    """They share a service too. The second test disables its model."""

    @pytest.fixture(scope="class")
    @staticmethod
    def shared_service(checkpoint, tmp_path_factory):
        folder = tmp_path_factory.mktemp("streams")
        with serve(folder, shutil.copytree(checkpoint, folder / "model"), INFERENCE_DRAIN_SECONDS="1") as service:
            yield service

    def test_one_whose_weights_are_replaced_ends_in_an_error_and_not_in_the_new_models_words(self, service, fine_tune):
        with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            next(chunks := events(response))
            with frozen(engine := service.find("engine")):
                shutil.copy(fine_tune / "model.safetensors", service.data_dir.with_name("model"))
                engine.kill()
            *_, last = chunks
        assert last != "[DONE]" and last["error"]["code"] == "model_replaced"
        assert answer(service)

    def test_one_that_outlasts_its_disabled_model_is_stored_with_its_usage(self, service):
        with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            first = next(chunks := events(response))
            service.sql("UPDATE registry_servedmodel SET enabled = 0")
            *rest, last = chunks
        stored, sent = service.stored(first["id"]), "".join(chunk["choices"][0]["text"] for chunk in [first, *rest])
        assert (stored["status"], last["error"]["code"]) == ("failed", "model_unavailable")
        assert stored["response"]["choices"][0]["text"].startswith(sent)
        assert stored["usage"]["completion_tokens"] > len(rest)


@pytest.mark.long
def test_files_that_are_replaced_during_a_load_are_loaded_again(checkpoint, fine_tune, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "folder")
    with serve(tmp_path, folder) as service:
        wait_for(lambda: "tiny: starting the engine" in service.log, "the engine")
        with frozen(service.find("engine")):
            shutil.copy(fine_tune / "model.safetensors", folder)
        service.wait_until_ready()
        assert "Its files changed while they were being loaded" in service.log
        expected = answer(service)
        shutil.copy(checkpoint / "model.safetensors", folder)  # in place, under the running engine
        assert answer(service) == expected
