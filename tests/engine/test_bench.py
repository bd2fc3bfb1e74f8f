"""The benchmarks' figures, against a clock that moves only when a test says so."""

import json
import math
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest

from engine.bench.__main__ import main
from engine.bench.cpu import large, limits
from engine.bench.gpu.command import PARTS, STAGES, TUNING_PARTS, TUNING_STAGES
from engine.bench.gpu.plan import TOY
from engine.core import Engine
from tests.checkpoints import make_checkpoint


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, perf_counter=lambda: clock.now)
    for module in ("__main__", "local", "remote", "cpu.large"):
        monkeypatch.setattr(f"engine.bench.{module}.time", clock)
    return clock


@pytest.fixture
def timed_steps(clock, monkeypatch):
    """A step that gives a first token takes 50 ms, and one that gives only later tokens 10 ms."""
    step = Engine.step

    def timed(engine):
        deltas = step(engine)
        clock.now += max((0.01 if delta.offset else 0.05 for delta in deltas), default=0)
        return deltas

    monkeypatch.setattr(Engine, "step", timed)


def test_the_offline_benchmark_generates_every_token_of_a_workload_and_times_it(tmp_path, capsys, timed_steps):
    main(["offline", str(make_checkpoint(tmp_path, max_position_embeddings=2048)), "--only", "single", "mixed"])
    results = lines(capsys.readouterr().out)
    assert [(result["workload"], result["output_tokens"]) for result in results] == [("single", 384), ("mixed", 2575)]
    assert (results[0]["tokens_per_s"], results[0]["first_token_ms"]) == (97.0, 50)  # 128 tokens in 1.32 s


def test_a_draft_model_is_timed_on_each_question_in_turns(tiny, capsys, monkeypatch, clock, timed_steps):
    monkeypatch.setattr("engine.bench.options.time", clock)
    monkeypatch.setattr("engine.bench.options.CHAT_TOKENS", 6)
    monkeypatch.setattr("engine.speculation.policy.StepPlan.worth_drafting", lambda plan, chances: len(chances))
    monkeypatch.setattr("engine.speculation.policy.StepTimes.least", lambda times, rows: 1)
    main(["speculation", str(tiny), "--draft", str(tiny)])
    *each, total = lines(capsys.readouterr().out)
    assert len(each) == 8 and total["same_text"] and total["accepted"] == total["drafted"] == 32
    assert (total["seconds_without"], total["with"]) == (0.8, 0.48)  # six steps for an answer, and two


def serve(monkeypatch, clock, missing=0):
    """Pretends a server that takes 200 ms to its first chunk and 25 ms to each later one, of two tokens each."""

    def stream(body):
        clock.now += 0.1
        yield b": a comment, which is no token\n"
        for chunk in range(body["max_tokens"] // 2):
            clock.now += 0.025 if chunk else 0.1
            yield b'data: {"choices": [{"text": "two tokens"}]}\n'
        usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": body["max_tokens"] - missing}
        yield f"data: {json.dumps({'choices': [], 'usage': usage})}\n".encode()
        yield b"data: [DONE]\n"

    monkeypatch.setattr("engine.bench.remote.urlopen", lambda sent, timeout: nullcontext(stream(json.loads(sent.data))))


def test_the_http_benchmark_counts_the_servers_tokens_and_times_its_first_chunk(monkeypatch, clock, capsys):
    serve(monkeypatch, clock)
    main(["http", "http://server.invalid", "model", "--only", "single"])
    figures = {"tokens_per_s": 72.1, "first_token_ms": 200, "prompt_tokens": 384, "output_tokens": 384}
    assert lines(capsys.readouterr().out) == [{"workload": "single", **figures}]  # 128 tokens in 1.775 s


def test_a_server_that_stops_early_gets_no_figure(monkeypatch, clock):
    serve(monkeypatch, clock, missing=1)
    with pytest.raises(SystemExit, match="Asked for 384 tokens and got 381"):
        main(["http", "http://server.invalid", "model", "--only", "single"])


def test_the_cpu_benchmark_gives_shares_of_the_measured_limits(monkeypatch, timed_steps):
    monkeypatch.setattr(large, "measure_limits", lambda: limits.MachineLimits(bytes_per_second=1e8, flops=1e9))
    monkeypatch.setattr(large, "_peak_in_child", large._peak_of_loading)
    loading, decoding, prefill = large.measure([40], TOY)
    assert loading["peak_mb"] >= loading["idle_mb"] > 0
    # The toy has 135,680 weights in its layers, and 19,264 outside them: 309,888 bytes to read in a step of 10 ms.
    assert decoding == {"speed": "decoding", "machine_gb_per_s": 0.1, "tokens_per_s": 100.0, "share": 0.31}
    # In 50 ms, it multiplies and adds 5,427,200 times in its layers, 839,680 in attention and 19,200 in its head.
    assert prefill == {"speed": "a prompt of 40", "machine_gflops": 1, "seconds": 0.05, "share": 0.251}


def test_the_machines_limits_are_the_work_of_all_its_cores_over_the_time_taken(monkeypatch):
    monkeypatch.setattr(limits, "BYTES", 2**20)
    monkeypatch.setattr(limits, "ROUNDS", 1000)
    monkeypatch.setattr(limits, "usable_cores", lambda: 2)
    monkeypatch.setattr(limits, "time", SimpleNamespace(perf_counter=count(step=0.5).__next__))
    assert limits.measure_limits() == (2_097_152, 96_000 * limits.LANES)


@pytest.mark.long
@pytest.mark.triton
def test_every_part_of_the_gpu_command_can_be_rehearsed_and_reports_no_speed(tmp_path):
    main(["gpu", "--rehearse", "--output", str(output := tmp_path / "results.jsonl")])
    results = lines(output.read_text())
    assert {result["part"] for result in results} == PARTS.keys()
    assert any("check" in result for result in results) and not any("share" in result for result in results)


@pytest.mark.long
@pytest.mark.triton
def test_tuning_can_be_rehearsed(tmp_path):
    main(["gpu", "--tune", "--rehearse", "--output", str(output := tmp_path / "results.jsonl")])
    assert {result["part"] for result in lines(output.read_text()) if "rehearsed" in result} == TUNING_PARTS.keys()


def test_each_run_of_the_gpu_command_ends_within_nine_minutes():
    assert all(sum(seconds for seconds, _ in stages) < 540 for stages in (STAGES, TUNING_STAGES))


@pytest.mark.triton
def test_tuning_follows_real_gains_and_passes_over_noise_and_failures():
    def seconds(changes):
        tiling = usual | changes
        return {2: math.inf, 4: 1, 8: 0.99}[tiling["warps"]] * (6 - tiling["stages"]) * (tiling["outputs"] + 32)

    tuning = pytest.importorskip("engine.bench.gpu.tuning")
    usual, choices = {"warps": 4, "stages": 3, "outputs": 128}, tuning.TUNABLE["experts"]
    assert tuning.descend(usual, choices, seconds) == ({"outputs": 32, "stages": 5}, 7.5)


def test_a_part_that_fails_does_not_stop_the_next_and_fails_the_command(tmp_path):
    with pytest.raises(SystemExit, match="failed"):
        main(["gpu", "--only", "card", "attention", "--output", str(output := tmp_path / "results.jsonl")])
    assert [(result["part"], result["passed"]) for result in lines(output.read_text())] == [
        ("card", False),
        ("attention", False),
    ]
