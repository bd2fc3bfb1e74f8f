"""What would be wrong on packed rows is refused, with the reason."""

import pytest
import torch
from transformers.models.olmo2 import modeling_olmo2

from engine import LLM, EngineConfig, UnsupportedModel
from engine.loader.preflight import preflight
from engine.transformers_backend import states
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.models.test_checkpoints import UP, edit_tensors
from tests.engine.transformers_backend.architectures import QWEN3_NEXT


@pytest.fixture
def olmo(tmp_path):
    return make_checkpoint(tmp_path, "olmo2")


def test_a_layer_that_mixes_neighbouring_rows_fails_the_probe(olmo, monkeypatch):
    original = modeling_olmo2.Olmo2MLP.forward

    def mixing(self, x):
        return original(self, x + 0.02 * torch.nn.functional.pad(x, (0, 0, 1, -1)))

    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", mixing)
    with pytest.raises(UnsupportedModel, match="differ from transformers"):
        LLM(olmo)


def test_a_state_that_we_do_not_know_of_fails_the_probe(tmp_path, monkeypatch):
    monkeypatch.setattr(states, "LAYER_NAMES", ())
    with pytest.raises(UnsupportedModel, match="differ from transformers"):
        LLM(make_checkpoint(tmp_path, "qwen3_next", **QWEN3_NEXT))


def test_an_unknown_attention_option_is_named(olmo, monkeypatch):
    original = modeling_olmo2.Olmo2Attention.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2Attention, "forward", lambda *a, **k: original(*a, **k, dilation=2))
    with pytest.raises(UnsupportedModel, match="dilation"):
        LLM(olmo)


def test_a_mask_that_departs_only_far_beyond_the_probe_is_refused(olmo, monkeypatch):
    original = modeling_olmo2.create_causal_mask

    def in_chunks(**given):
        return original(**given, and_mask_function=lambda batch, head, query, key: query // 256 == key // 256)

    monkeypatch.setattr(modeling_olmo2, "create_causal_mask", in_chunks)
    with pytest.raises(UnsupportedModel, match="neither causal nor a sliding window"):
        LLM(olmo)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("mamba", {}, "attention interface"),
        ("roberta", {"is_decoder": True}, "from zero"),
        ("llama4_text", {"intermediate_size_mlp": 32}, "positions"),
    ],
)
def test_architectures_that_go_their_own_way_are_refused(tmp_path, family, config, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        LLM(make_checkpoint(tmp_path, family, **config))


@pytest.mark.parametrize(
    "changes", [{UP: None}, {UP: torch.zeros(3, 3)}, {"model.extra.weight": torch.zeros(2)}], ids=str
)
def test_a_tensor_that_does_not_fit_is_named(olmo, changes):
    edit_tensors(olmo, changes)
    with pytest.raises(UnsupportedModel, match=next(iter(changes))):
        LLM(olmo)


def test_the_check_before_loading_needs_no_weights(olmo, tiny):
    weights = (olmo / "model.safetensors").stat().st_size
    (olmo / "model.safetensors").unlink()
    found = preflight(EngineConfig(model=str(olmo), max_model_len=100))
    assert (found.family, found.route, found.context) == ("olmo2", "general", 100)
    assert found.cache_bytes == 128 * 9 * 32 * 4  # whole blocks, of 8 heads and a spare, padded to 32 channels
    assert 0.98 * weights < found.weight_bytes < weights
    assert preflight(EngineConfig(model=str(tiny))).route == "own"
    edit_json(olmo / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(UnsupportedModel, match="hqq"):
        preflight(EngineConfig(model=str(olmo)))


def test_longrope_ends_the_context_where_its_angles_would_change(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    make_checkpoint(tmp_path, "olmo2", pad_token_id=0, rope_parameters=rope, original_max_position_embeddings=64)
    assert LLM(tmp_path).engine.info.max_model_len == 64
