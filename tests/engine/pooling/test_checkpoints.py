"""Finding a checkpoint's task, refusing what can't be honoured, and the model check and fingerprint."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from engine import EngineConfig, InvalidConfig, LoadError, open_engine
from engine.preflight import preflight, resolve_model
from engine.resources import DeviceMemory, fingerprint
from tests.checkpoints import edit_json
from tests.engine.pooling.comparing import embed, load, score
from tests.pooling import WINDOW, make_embedder, make_reranker, write_json, write_modules

POOLING = ("Pooling", {"pooling_mode": "mean"})


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def folder(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "model")


def check(folder, **settings):
    return preflight(EngineConfig(model=str(folder), **settings))


def test_settings_override_the_task(embedder, tiny, tmp_path):
    assert [check(one).task for one in (embedder, tiny, make_reranker(tmp_path))] == ["embed", "generate", "score"]
    for settings in ({"runner": "pooling"}, {"convert": "embed"}, {"task": "embedding"}):
        assert check(tiny, **settings).task == "embed"
    assert embed(load(tmp_path, convert="embed")).shape == embed(load(embedder)).shape
    assert np.allclose(np.linalg.norm(embed(load(tiny, runner="pooling")), axis=1), 1)


def test_pooler_config_overrides_the_checkpoint(embedder, folder, tmp_path):
    write_modules(folder, ("Pooling", {"pooling_mode": "cls"}))
    overridden = load(embedder, pooler_config={"pooling_type": "CLS", "normalize": False, "dimensions": 8})
    assert (embed(overridden) == embed(load(folder))[:, :8]).all()
    reranker, raw = make_reranker(tmp_path / "reranker"), {"use_activation": False}
    scaled = score(load(reranker, pooler_config=raw | {"logit_mean": 1, "logit_sigma": 2}))
    assert np.allclose(scaled, (score(load(reranker, pooler_config=raw)) - 1) / 2)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"runner": "generate"}, "can't generate"),
        ({"convert": "embed", "task": "score"}, "different tasks"),
        ({"convert": "classify"}, "no classifier"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({"pooler_config": {"dimensions": 33}}, "at most 32"),
        ({"max_model_len": WINDOW + 1}, f"only {WINDOW}"),
        ({"hf_overrides": {"position_embedding_type": "alibi"}}, "alibi"),
        ({"hf_overrides": {"hidden_act": "relu"}}, "relu"),
        ({"hf_overrides": {"model_type": "mpnet"}}, "mpnet"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(embedder, settings, named):
    with pytest.raises((InvalidConfig, LoadError), match=named):
        check(embedder, **settings)


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        ([POOLING, ("Router", {"types": {}})], "Router"),
        ([("Pooling", {"pooling_mode": "median"})], "median"),
        ([POOLING, ("Dense", {"out_features": 8, "activation_function": "their.Own"})], "their.Own"),
        ([POOLING, ("Dense", {"out_features": 8, "use_residual": True})], "use_residual"),
        ([POOLING, ("Dense", {"out_features": 8, "module_input_name": "token_embeddings"})], "token_embeddings"),
        ([POOLING, ("Dense", {"out_features": 8})], "2_Dense/model.safetensors"),
        ([POOLING, ("Dense", None)], "2_Dense/config.json"),
        ([("Dense", {"out_features": 8})], "no Pooling"),
    ],
)
def test_a_module_that_cannot_be_honoured_is_refused_by_name(folder, modules, named):
    write_modules(folder, *modules)
    with pytest.raises(LoadError, match=named):
        load(folder)


def test_a_decoder_with_a_class_of_its_own_must_be_said_to_be_causal(tmp_path):
    edit_json(make_embedder(tmp_path, "qwen2") / "config.json", auto_map={"AutoModel": "modeling_qwen.Qwen2Model"})
    with pytest.raises(LoadError, match=r"auto_map.*is_causal"):
        check(tmp_path)
    assert check(tmp_path, hf_overrides={"is_causal": True}).task == "embed"


def test_a_score_template_must_write_both_texts(tmp_path):
    with pytest.raises(InvalidConfig, match="query or document"):
        check(make_reranker(tmp_path), chat_template="{{ messages[0].content }}")


def test_the_window_is_the_checkpoints_until_max_model_len_raises_it(folder):
    edit_json(folder / "sentence_bert_config.json", max_seq_length=20)
    assert (check(folder).context, check(folder, max_model_len=WINDOW).context) == (20, WINDOW)


def test_the_estimate_needs_no_torch_and_reserves_no_cache(embedder):
    script = (
        "import sys, engine, engine.preflight as p; p.preflight(engine.EngineConfig(model=sys.argv[1])); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, embedder]).returncode == 0
    for is_gpu in (False, True):
        memory = DeviceMemory(total_bytes=2**36, free_bytes=2**36, is_gpu=is_gpu)
        needs = resolve_model(EngineConfig(model=str(embedder))).estimate(memory)
        assert (needs.cache_bytes, needs.full_share(memory)) == (0, needs.total_bytes)
    stored = (embedder / "model.safetensors").stat().st_size
    assert 0.85 * stored < check(embedder).weight_bytes < stored


def test_the_estimate_of_a_long_input_covers_the_copies_that_products_make(tmp_path):
    def row_bytes(mlp_width):
        folder = make_embedder(tmp_path / str(mlp_width), "qwen3", intermediate_size=mlp_width)
        model = resolve_model(EngineConfig(model=str(folder), max_num_batched_tokens=8))
        return model.estimate(DeviceMemory(total_bytes=2**36, free_bytes=2**36)).working_bytes(WINDOW) // WINDOW

    buffers, copies = 3, 2  # the gate, up and their product; the latest copy of that, and the earlier ones
    assert row_bytes(512) - row_bytes(256) == 256 * (buffers + copies) * 4


def test_a_fingerprint_holds_the_pooling_files_only_if_they_are_used(folder, tiny, tmp_path):
    def of(model, **settings):
        config = EngineConfig(model=str(model), **settings)
        return fingerprint(config, open_engine(config).info, tmp_path / "digests")

    seen = [of(folder), of(folder, truncate_inputs=True), of(folder, pooler_config={"pooling_type": "CLS"})]
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "max"})
    assert len({*seen, of(folder), of(tiny), of(tiny, runner="pooling")}) == 6
    write_modules(copy := shutil.copytree(tiny, tmp_path / "copy"), POOLING)
    assert of(copy, runner="generate") == of(tiny)
