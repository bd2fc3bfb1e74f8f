import re
import sqlite3
from contextlib import closing

from engine.bench.__main__ import main as benchmark
from tests.checkpoints import make_checkpoint
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import CREDENTIALS, KEY, Service, events, wait_for
from tests.workers.nvidia import needs_torch_with_cuda, pretend_gpus, pretend_tool


@needs_torch_with_cuda
def test_a_node_gives_a_replica_a_gpu_and_says_why_another_fits_nowhere(checkpoint, tmp_path):
    """The GPU is only reported, so the engine that is sent to it finds none, and must not quietly use the CPU."""
    env = pretend_gpus(tmp_path, "0, GPU-0123, 9.0, 8192, 8000") | CREDENTIALS | {"CUDA_VISIBLE_DEVICES": "0"}
    flags = ["--model", checkpoint, "--replicas", "2", "--gpu-memory-utilization", "0.75"]
    with Service(tmp_path / "data", *flags, **env) as service:
        wait_for(lambda: service.log.count("can't be loaded") >= 2, "both refusals")
        assert "It fits on no GPU of this node: GPU 0 has 1.8 GiB left, and it needs 6.0 GiB" in service.log
        assert "The GPU can't be used" in service.log


def test_a_context_that_the_model_lacks_fails_a_replica_with_the_cause_before_it_is_placed(checkpoint, tmp_path):
    env = pretend_gpus(tmp_path, "0, GPU-0123, 9.0, 8192, 8000") | CREDENTIALS | {"CUDA_VISIBLE_DEVICES": "0"}
    with Service(tmp_path / "data", "--model", checkpoint, "--max-model-len", "9000000", **env) as service:
        wait_for(lambda: "can't be loaded" in service.log, "the refusal")
        assert "max_model_len" in service.log


def test_two_replicas_divide_the_ram_when_nvidia_smi_fails_and_the_benchmark_runs_against_them(tmp_path, capsys):
    checkpoint = make_checkpoint(tmp_path / "tiny", max_position_embeddings=2**22)
    flags = ["--model", checkpoint, "--served-model-name", "tiny", "--replicas", "2"]
    env = pretend_tool(tmp_path, "echo 'No driver is loaded.'; exit 9") | {"INFERENCE_NODE_MEMORY_BYTES": str(2**31)}
    with Service(tmp_path / "data", *flags, **CREDENTIALS, **env) as service:
        wait_for(lambda: service.log.count(f"tokens instead of {2**22}") == 2, "both replicas")
        assert service.log.count("runs on the CPU, because nvidia-smi failed with status 9 (No driver is loaded)") == 2
        first, second = re.findall(r"tiny is ready on cpu, with a context of (\d+) tokens", service.log)
        assert service.http.get("/v1/models").json()["data"][0]["max_model_len"] == int(first) == int(second)
        assert 2**16 < int(first) < 2**29 // 512  # the bytes of a token
        assert [process["role"] for process in service.processes()].count("engine") == 2
        benchmark(["http", f"{service.url}/v1", "tiny", "--key", KEY, "--only", "mixed"])
        assert '"output_tokens": 2575' in capsys.readouterr().out


def test_an_answer_that_outlasts_its_disabled_model_is_stored_with_its_usage(checkpoint, tmp_path):
    flags = ["--model", checkpoint, "--served-model-name", "tiny"]
    with Service(tmp_path, *flags, **CREDENTIALS, INFERENCE_DRAIN_SECONDS="1") as service:
        with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            chunks = events(response)
            first = next(chunks)
            with closing(sqlite3.connect(tmp_path / "db.sqlite3", timeout=60, isolation_level=None)) as database:
                database.execute("UPDATE registry_servedmodel SET enabled = 0")
            *rest, last = chunks
        stored, sent = service.stored(first["id"]), "".join(chunk["choices"][0]["text"] for chunk in [first, *rest])
        assert (stored["status"], last["error"]["code"]) == ("failed", "model_unavailable")
        assert stored["response"]["choices"][0]["text"].startswith(sent)
        assert stored["usage"]["completion_tokens"] > len(rest)
