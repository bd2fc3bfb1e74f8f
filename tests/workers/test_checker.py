"""What a node says of a model before it is registered. The browser tests cover one that fits, and an unknown one."""

from django.template.loader import render_to_string

from engine import EngineConfig
from engine.loader.memory.sizing import GIB
from inference_site.registry.models import ServedModel
from inference_site.registry.nodes import Check
from tests.checkpoints import make_checkpoint
from tests.gguf_files import FIXTURES
from tests.vision import make_gemma4
from workers.devices.node_report import NodeMeter
from workers.node import checker


def answer_check(node):
    return checker.answer_check(node, NodeMeter(node))


def test_a_model_too_large_for_the_nodes_container_is_refused_with_its_figures(db, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.host.machine._memory_limits", lambda root: [(1000, 0)])
    check = Check.ask(EngineConfig(model=str(make_checkpoint(tmp_path / "tiny"))))
    assert answer_check("a node") and not answer_check("another")
    assert check.poll().problem.startswith("It is too large")
    assert check.findings.total_bytes > check.findings.weight_bytes > check.findings.room.total_bytes == 1000


def test_a_model_whose_context_does_not_fit_passes_with_the_one_that_it_would_get(db, tmp_path, settings):
    settings.NODE_MEMORY_BYTES = GIB
    check = Check.ask(EngineConfig(model=str(make_checkpoint(tmp_path / "tiny", max_position_embeddings=2**22))))
    answer_check("a node")
    page = render_to_string("console/check.html", {"check": check.poll()})
    assert "It can be served" in page and f"{check.findings.context} tokens instead of {2**22}" in page


def test_the_check_warns_of_a_tower_that_is_not_run(db, tmp_path):
    check = Check.ask(EngineConfig(model=str(make_gemma4(tmp_path))))
    answer_check("a node")
    page = render_to_string("console/check.html", {"check": check.poll()})
    assert "It can be served" in page and "so it takes no pictures or clips" in page


def test_the_check_covers_a_draft_model_and_its_weights(db, tmp_path):
    target, draft = (make_checkpoint(tmp_path / name) for name in ("target", "draft"))
    config = EngineConfig(model=str(target), speculative_config={"model": str(draft)})
    check = Check.ask(config, with_weights=True)
    answer_check("a node")
    assert "llama, safetensors, counted" in render_to_string("console/check.html", {"check": check.poll()})
    (draft / "model.safetensors").write_bytes(b"cut short")
    check = Check.ask(config, with_weights=True)
    answer_check("a node")
    assert f"draft model {draft} can't be used. model.safetensors is damaged" in check.poll().problem


def test_a_gguf_file_gets_an_absolute_path_and_the_check_shows_its_format(db, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(FIXTURES)
        for source in ("owner/repository:Q4_K_M", "qwen3/qwen3-Q4_0.gguf", "llama:bf16"):
            (model := ServedModel(source=source)).clean()
            assert (model.name, model.source) == (source, source if "owner" in source else f"{FIXTURES}/{source}")
    check = Check.ask(model.engine_config(), with_weights=True)
    answer_check("a node")
    assert "<dt>Format</dt><dd>GGUF BF16</dd>" in render_to_string("console/check.html", {"check": check.poll()})
