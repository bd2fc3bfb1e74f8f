import json

import pytest

from engine.bench.__main__ import main
from engine.bench.cpu import large
from engine.bench.gpu.command import PARTS
from engine.bench.gpu.plan import TOY
from tests.checkpoints import make_checkpoint


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_offline_benchmark_generates_every_token_of_a_workload(tmp_path, capsys):
    main(["offline", str(make_checkpoint(tmp_path, max_position_embeddings=2048)), "--only", "single", "mixed"])
    results = lines(capsys.readouterr().out)
    assert [(result["workload"], result["output_tokens"]) for result in results] == [("single", 384), ("mixed", 2575)]


def test_the_cpu_benchmark_gives_shares_of_the_measured_limits(monkeypatch):
    monkeypatch.setattr("engine.bench.cpu.limits.BYTES", 2**20)
    monkeypatch.setattr("engine.bench.cpu.limits.ROUNDS", 2**16)
    monkeypatch.setattr("engine.bench.cpu.large._apart", large._peak_of_loading)
    loading, decoding, prefill = large.measure([40], TOY)
    assert loading["peak_mb"] >= loading["idle_mb"] > 0
    assert decoding["tokens_per_s"] > 0 and decoding["machine_gb_per_s"] > 0 and prefill["machine_gflops"] > 0


@pytest.mark.long
@pytest.mark.triton
def test_every_part_of_the_gpu_command_can_be_rehearsed_and_reports_no_speed(tmp_path):
    main(["gpu", "--rehearse", "--output", str(output := tmp_path / "results.jsonl")])
    results = lines(output.read_text())
    assert {result["part"] for result in results} == PARTS.keys()
    assert any("check" in result for result in results) and not any("share" in result for result in results)


def test_a_part_that_fails_does_not_stop_the_next_and_fails_the_command(tmp_path):
    with pytest.raises(SystemExit, match="failed"):
        main(["gpu", "--only", "card", "attention", "--output", str(output := tmp_path / "results.jsonl")])
    assert [(result["part"], result["passed"]) for result in lines(output.read_text())] == [
        ("card", False),
        ("attention", False),
    ]
