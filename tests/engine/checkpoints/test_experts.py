"""Experts are the same however a checkpoint stores them, and a checkpoint that is wrong about them is refused."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine import LLM, EngineConfig, UnsupportedModel
from engine.checkpoints import tensors as files
from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import open_weights
from engine.preflight import preflight
from tests.checkpoints import make_checkpoint
from tests.engine.driving import load_reference
from tests.quantized import edit_tensors

BLOCK = "model.layers.0.mlp.experts"
SMALL = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2}


def tensors(folder):
    weights = open_weights(Checkpoint(folder))
    return {name: weights.read(name).tolist() for name in weights.shapes}


def stack(plain, folder, *, transposed=False):
    """Copies a checkpoint as transformers holds it in memory, or with its stacks' last axes swapped."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    held = {
        name: one.mT if transposed and one.ndim == 3 else one
        for name, one in load_reference(plain).state_dict().items()
    }
    edit_tensors(folder, dict.fromkeys(load_file(plain / "model.safetensors")) | held)
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Its `gate_up_proj` is square."""
    return make_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_moe", moe_intermediate_size=32, **SMALL)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_are_read_either_way_round_though_one_is_square(plain, tmp_path, transposed):
    mixtral = make_checkpoint(tmp_path / "mixtral", "mixtral", intermediate_size=64, **SMALL)  # whose down_proj is
    for original in (plain, mixtral):
        stacked = stack(original, tmp_path / "stacked", transposed=transposed)
        assert f"{BLOCK}.down_proj" in load_file(stacked / "model.safetensors")
        assert tensors(stacked) == tensors(original)


def test_a_long_header_is_not_parsed_again_for_each_tensor(plain, tmp_path, monkeypatch):
    expected = tensors(plain)
    edit_tensors(stack(plain, tmp_path), {f"{'padding' * 100}.{i}": torch.ones(1) for i in range(200)})
    weights = open_weights(Checkpoint(tmp_path))
    monkeypatch.delattr(files, "safe_open")
    assert {name: weights.read(name).tolist() for name in expected} == expected


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"down_proj": None}, "0.down_proj.weight"),
        ({"down_proj": torch.zeros(2, 64, 32)}, "down_proj has the shape (2, 64, 32)"),
        ({"down_proj": torch.zeros(3, 64, 48)}, "down_proj[0] has the shape (64, 48)"),
        ({"down_proj": torch.zeros(3, 64, 32, dtype=torch.float64)}, "down_proj[0] is stored as F64"),
        ({"gate_up_proj": torch.zeros(3, 63, 64)}, "0.gate_proj.weight"),
        ({"gate_up_proj": torch.zeros(2**40, 0, 0)}, "no stack of experts"),
        ({"gate_up_proj": torch.zeros(())}, "no stack of experts"),
        ({"gate_up_proj_bias": torch.zeros(3, 64)}, "0.gate_proj.bias"),
        ({"1.down_proj.weight": torch.zeros(64, 32)}, "both"),
        ({"1.up_proj.weight": torch.zeros(32, 64)}, "1.gate_proj.weight"),
        ({"3.up_proj.weight": torch.zeros(32, 64)}, "3.up_proj.weight"),
    ],
)
def test_a_wrong_tensor_is_named(plain, tmp_path, changes, named):
    edit_tensors(stack(plain, tmp_path), {f"{BLOCK}.{name}": one for name, one in changes.items()})
    with pytest.raises(UnsupportedModel, match=re.escape(named)):
        LLM(tmp_path, device="cpu")


@pytest.mark.parametrize(
    "given",
    [
        {"num_experts_per_tok": 4},
        {"num_experts_per_tok": 0},
        {"num_local_experts": 10**6},
        {"num_local_experts": 1024, "num_hidden_layers": 1024},
        {"mlp_only_layers": 3},
        {"decoder_sparse_step": 0},
    ],
)
def test_a_wrong_config_is_named(plain, given):
    with pytest.raises(UnsupportedModel, match=next(iter(given))):
        preflight(EngineConfig(model=str(plain), hf_overrides=given))
