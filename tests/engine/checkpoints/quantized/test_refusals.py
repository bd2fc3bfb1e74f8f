"""What we would compute wrongly is refused from the config, and a damaged file by the name of its tensor."""

import json
import random
import re
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file

from engine import LLM, EngineConfig, UnsupportedModel
from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import open_weights
from engine.checkpoints.quantized import rules
from engine.preflight import preflight
from tests.checkpoints import edit_json
from tests.quantized import NAMES, apply_fixture, edit_tensors

DOWN = "model.layers.0.mlp.down_proj"
AWQ, GPTQ = ({"quant_method": method, "bits": 4, "group_size": 128} for method in ("awq", "gptq"))
ODD_VALUES = [None, True, -1, 0, 3, 2**70, 1.5, "", "x", "re:(", [], [None], [0, 0], ["*"], {}, {"x": None}, {"(": 1}]


def compressed(stored_as="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, **weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        *[({"quant_method": name}, name) for name in ("bitsandbytes", "exl2", "hqq", "quark", "auto-round")],
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4}, "doesn't name"),
        ("awq", "quantization_config"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"zero_point": False}, "zero_point"),
        (AWQ | {"bits": 8}, "bits"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"group_size": 24}, "group_size"),
        (GPTQ | {"dynamic": {".*": {"bits": 5}}}, "bits"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "regular expression"),
        (GPTQ | {"dynamic": {"+:(a{9999}){9999}": {}}}, "repeats"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (compressed("nvfp4-pack-quantized", type="float"), "nvfp4"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "dense"),
        (compressed("float-quantized", type="float"), "bits"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_a_config_is_refused_by_name_without_the_weights(checkpoint_in, given, named):
    (folder := checkpoint_in("awq")).joinpath("model.safetensors").unlink()
    with pytest.raises(UnsupportedModel, match=named):
        preflight(EngineConfig(model=str(folder), hf_overrides={"quantization_config": given}))


def test_mlx_is_known_by_its_own_key(checkpoint_in):
    edit_json((folder := checkpoint_in("awq")) / "config.json", quantization={"bits": 4, "group_size": 64})
    with pytest.raises(UnsupportedModel, match="mlx"):
        preflight(EngineConfig(model=str(folder)))


def test_a_pattern_that_backtracks_without_end_is_refused(base, monkeypatch):
    monkeypatch.setattr(rules, "MATCH_SECONDS", 0.01)
    given = GPTQ | {"dynamic": {r"-:(.|..?|.*)*\1\d{3}": {}}}
    with pytest.raises(UnsupportedModel, match="too long"):
        preflight(EngineConfig(model=str(base), load_format="dummy", hf_overrides={"quantization_config": given}))


def first_becomes(value):
    return lambda tensor: torch.cat([torch.tensor([value], dtype=tensor.dtype), tensor.flatten()[1:]]).view_as(tensor)


@pytest.mark.parametrize(
    ("name", "suffix", "change"),
    [
        ("awq", "scales", lambda _: None),
        ("awq", "scales", lambda one: one[:-1]),
        ("awq", "scales", first_becomes(torch.inf)),
        ("awq", "qzeros", lambda _: None),
        ("awq", "qweight", lambda one: one.long()),
        ("awq", "qweight", lambda one: one.flatten()),
        ("awq", "weight", lambda _: torch.zeros(64, 160)),
        ("gptq-4-act-order", "g_idx", lambda _: None),
        ("gptq-4-act-order", "g_idx", first_becomes(3)),
        ("gptq-4-act-order", "g_idx", first_becomes(-1)),
        ("gptq-4-act-order", "g_idx", torch.zeros_like),
        ("gptq-4-act-order", "qzeros", lambda one: one - 0x11111111),  # the middle in neither format
        ("gptq-4-act-order", "bias", first_becomes(1)),
        ("ct-4-asymmetric", "weight_zero_point", lambda _: None),
        ("ct-4-asymmetric", "weight_shape", lambda _: None),
        ("ct-4-asymmetric", "weight_shape", first_becomes(-64)),
        ("ct-4-asymmetric", "weight_packed", lambda one: one[:, :-1]),
        ("ct-int8", "weight_scale", lambda _: None),
        ("ct-int8", "weight", lambda one: one.half()),
        ("fp8-block", "weight_scale_inv", lambda one: one.T),
        ("fp8-block", "weight", first_becomes(torch.nan)),
        ("fp8-block", "weight", lambda one: one.view(torch.float8_e5m2)),
        ("fp8-block", "pre_quant_scale", lambda _: torch.ones(160)),
    ],
)
def test_a_damaged_tensor_is_named(base, checkpoint_in, name, suffix, change):
    folder, key = checkpoint_in(name), f"{DOWN}.{suffix}"
    edit_tensors(folder, {key: change(load_file(folder / "model.safetensors").get(key))})
    with pytest.raises(UnsupportedModel, match=re.escape(key)):
        weights = open_weights(Checkpoint(folder))
        weights.expect(open_weights(Checkpoint(base)).shapes)
        weights.read(f"{DOWN}.weight")


def test_a_matrix_that_lost_its_zero_points_does_not_pass_for_another_groups(checkpoint_in):
    edit_tensors(folder := checkpoint_in("ct-4-asymmetric"), {f"{DOWN}.weight_zero_point": None})
    given = compressed(group_size=32, symmetric=False)
    given["config_groups"]["other"] = {"targets": ["lm_head"], "weights": {"num_bits": 4, "group_size": 32}}
    with pytest.raises(UnsupportedModel, match="weight_zero_point"):
        LLM(folder, device="cpu", hf_overrides={"quantization_config": given})


def test_quantized_tensors_without_their_config_are_refused(checkpoint_in):
    edit_json((folder := checkpoint_in("fp8-block")) / "config.json", quantization_config=None)
    with pytest.raises(UnsupportedModel, match="F8_E4M3"):
        LLM(folder, device="cpu")


def places_in(value):
    for key in list(value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "gptq-3"])
def test_a_config_with_any_value_changed_is_read_or_refused(base, tmp_path, name):
    apply_fixture(base, name, tmp_path)
    original, chooser = json.loads((tmp_path / "config.json").read_text())["quantization_config"], random.Random(name)
    refused = 0
    for _ in range(40):
        holder, key = chooser.choice(list(places_in(given := deepcopy(original))))
        holder[key] = chooser.choice(ODD_VALUES)
        try:
            weights = open_weights(Checkpoint(tmp_path, overrides={"quantization_config": given}))
            for matrix in list(weights.packed_bytes)[-1:]:
                assert weights.read(matrix).dequantize().shape == weights.shapes[matrix]
        except UnsupportedModel:
            refused += 1
    assert 0 < refused < 40
