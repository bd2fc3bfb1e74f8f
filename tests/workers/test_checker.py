"""What a node says of a model before it is registered. The browser tests cover one that fits, and an unknown one."""

from engine import EngineConfig
from inference_site.registry.nodes import Check, Memory
from tests.checkpoints import make_checkpoint
from workers import checker


def test_a_model_too_large_for_the_node_is_refused_with_its_figures(db, tmp_path, monkeypatch):
    monkeypatch.setattr(checker, "memories", lambda: [Memory("RAM", 1000, 1000)])
    check = Check.ask(EngineConfig(model=str(make_checkpoint(tmp_path / "tiny"))))
    assert checker.answer_check("a node") and not checker.answer_check("another")
    assert check.poll().problem.startswith("It is too large")
    assert check.findings.total_bytes > check.findings.weight_bytes > 1000
