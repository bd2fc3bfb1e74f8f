"""Checkpoints that the formats' own tools packed, against what those tools unpack and transformers then computes."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from engine import LLM, EngineConfig, InvalidConfig, SamplingParams
from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import open_weights
from engine.kernels.weights import GroupedWeight
from engine.preflight import preflight
from tests.checkpoints import edit_json
from tests.engine.driving import answers, generate, load_reference, random_prompts, worst_logprob_error
from tests.hub import REPOSITORY, hub_server
from tests.quantized import FIXTURES, NAMES, apply_fixture, digest, edit_tensors

PROMPTS, PARAMS = random_prompts([1, 40, 70]), SamplingParams(seed=1, max_tokens=8, logprobs=5, ignore_eos=True)
DOWN = "model.layers.0.mlp.down_proj"


def dequantized(base, folder):
    """Returns transformers' model with a checkpoint's quantized matrices as floats."""
    reference, weights = load_reference(base), open_weights(Checkpoint(folder))
    for name in weights.packed_bytes:
        reference.get_parameter(name).data = weights.read(name).dequantize()
    return reference


def checked(folder, **settings):
    return preflight(EngineConfig(model=str(folder), **settings))


def matrices(folder):
    """Returns a digest of each of a checkpoint's tensors as it is read."""
    weights = open_weights(Checkpoint(folder))
    return {name: digest(weights.read(name).dequantize()) for name in weights.shapes}


def answer(folder, **settings):
    return answers(generate(LLM(folder, device="cpu", **settings), PROMPTS, PARAMS))


@pytest.mark.parametrize("name", NAMES)
def test_each_matrix_is_exactly_its_makers_and_logprobs_are_transformers(base, tmp_path, name):
    digests = apply_fixture(base, name, tmp_path)
    weights = open_weights(Checkpoint(tmp_path))
    assert {name: digest(weights.read(name).dequantize()) for name in weights.packed_bytes} == digests
    llm = LLM(tmp_path, device="cpu", enable_prefix_caching=False)
    alone = [generate(llm, [prompt], PARAMS)[0] for prompt in PROMPTS]
    assert worst_logprob_error(dequantized(base, tmp_path), alone) < 2e-2
    assert answers(generate(llm, PROMPTS, PARAMS)) == answers(alone)
    (matrix,) = llm.engine._model.runner._decoder.layers[0].mlp._down.matrices
    assert matrix.weight.values.nbytes == pytest.approx(weights.packed_bytes[f"{DOWN}.weight"], rel=0.1)


@pytest.mark.parametrize(("stated", "word"), [("gptq", 0x88888888 - 2**32), ("gptq_v2", 0x77777777)])
def test_symmetric_gptq_under_the_other_formats_name_is_read_as_it_was_made(base, tmp_path, stated, word):
    digests = apply_fixture(base, "gptq-4-act-order", tmp_path)
    zeros = load_file(tmp_path / "model.safetensors")[f"{DOWN}.qzeros"]
    edit_tensors(tmp_path, {f"{DOWN}.qzeros": torch.full_like(zeros, word)})
    given = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True, "checkpoint_format": stated}
    weights = open_weights(Checkpoint(tmp_path, overrides={"quantization_config": given}))
    assert digest(weights.read(f"{DOWN}.weight").dequantize()) == digests[f"{DOWN}.weight"]


@pytest.mark.parametrize("name", NAMES)
def test_the_config_alone_gives_the_weights_size(checkpoint_in, name):
    stored = checked(folder := checkpoint_in(name))
    (folder / "model.safetensors").unlink()
    assert checked(folder).weight_bytes == pytest.approx(stored.weight_bytes, rel=0.02)


@pytest.mark.parametrize("name", ["awq", "gptq-8-asymmetric", "ct-mixed"])
def test_random_weights_have_the_checkpoints_layout(checkpoint_in, name):
    llm = LLM(folder := checkpoint_in(name), device="cpu", load_format="dummy")
    assert -100 < generate(llm, PROMPTS[:1], PARAMS)[0].outputs[0].cumulative_logprob < 0
    (matrix,) = llm.engine._model.runner._decoder.layers[0].mlp._down.matrices
    assert matrix.weight.layout.bits == open_weights(Checkpoint(folder)).read(f"{DOWN}.weight").bits


def test_symmetric_weights_need_no_offsets_and_those_in_order_no_order(checkpoint_in):
    weight = open_weights(Checkpoint(checkpoint_in("gptq-2"))).read(f"{DOWN}.weight")
    assert isinstance(weight, GroupedWeight) and (weight.zero, weight.offsets, weight.input_order) == (2, None, None)
    assert weight.scales.dtype == torch.float16


def test_other_tools_spellings_of_fp8_mean_the_same(checkpoint_in):
    expected = matrices(folder := checkpoint_in("ct-fp8-static"))
    for given in (
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "visual*"]},
        None,
    ):
        edit_json(folder / "config.json", quantization_config=given)
        if given is None:
            (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
        assert matrices(folder) == expected and checked(folder, quantization="fp8").weight_format == "FP8"


def test_what_older_compressed_tensors_also_stored_changes_nothing(checkpoint_in):
    expected = matrices(folder := checkpoint_in("ct-int8"))
    zeros, unset = torch.zeros(64, 1, dtype=torch.int8), torch.full((160,), -1, dtype=torch.int32)
    edit_tensors(folder, {f"{DOWN}.weight_zero_point": zeros, f"{DOWN}.weight_g_idx": unset})
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", compression_config=config["quantization_config"], quantization_config=None)
    assert matrices(folder) == expected


def test_a_quantized_head_is_used_though_the_config_says_tied(checkpoint_in):
    expected = answer(folder := checkpoint_in("gptq-v2-dynamic"))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert answer(folder) == expected


def test_the_setting_may_name_the_format_and_no_other(base, checkpoint_in):
    folder, gguf = checkpoint_in("awq"), FIXTURES.parent / "gguf/llama/llama-bf16.gguf"
    assert checked(gguf, quantization="gguf", load_format="gguf") == checked(gguf)
    assert LLM(folder, device="cpu", quantization="awq_marlin").engine.info.weight_format == "AWQ 4-bit"
    assert EngineConfig(model="m", quantization="awq").answer_settings() == EngineConfig(model="m").answer_settings()
    for model, settings, said in (
        (folder, {"quantization": "gptq"}, "quantization is gptq, and this checkpoint is AWQ 4-bit"),
        (folder, {"quantization": "gguf"}, "quantization is gguf"),
        (folder, {"load_format": "gguf"}, "load_format is gguf"),
        (gguf, {"load_format": "safetensors"}, "load_format is safetensors, and this checkpoint is GGUF"),
        (base, {"quantization": "fp8"}, "not quantized.*int8 or int4"),
    ):
        with pytest.raises(InvalidConfig, match=said):
            checked(model, **settings)


def test_int8_rounds_only_what_a_quantized_checkpoint_stores_as_floats_and_the_log_says_so(checkpoint_in, caplog):
    folder = checkpoint_in("ct-fp8-static")
    with caplog.at_level(logging.WARNING, "engine"):
        plain, rounded = (LLM(folder, device="cpu", quantization=one).engine for one in (None, "int8"))
    assert "quantized activations and KV cache" in caplog.text and "rounds only the matrices" in caplog.text
    first, second = (engine._model.runner._decoder for engine in (plain, rounded))
    assert torch.equal(*(one.layers[0].mlp._down.matrices[0].weight.values for one in (first, second)))
    assert second._head.matrices[0].weight.values.nbytes < 0.6 * first._head.matrices[0].weight.values.nbytes


FETCH = """
import sys
from engine import EngineConfig
from engine.checkpoints.hub import fetch_weights, find_checkpoint
from engine.preflight import preflight

before = preflight(EngineConfig(model=sys.argv[1]))
fetch_weights(sys.argv[1], checkpoint := find_checkpoint(sys.argv[1]), lambda *_: None)
print(before == preflight(EngineConfig(model=sys.argv[1])), before.weight_format, *checkpoint.weight_files)
assert "torch" not in sys.modules
"""


def test_autogptqs_own_files_are_found_on_the_hub_and_checked_without_torch(checkpoint_in, tmp_path):
    folder = checkpoint_in("gptq-3")
    (folder / "model.safetensors").rename(folder / "gptq_model-3bit-32g.safetensors")
    edit_json(folder / "quantize_config.json", model_file_base_name="gptq_model-3bit-32g")
    with hub_server(tmp_path / "cache") as hub:
        hub.push(folder)
        command = [sys.executable, "-c", FETCH, REPOSITORY]
        printed = subprocess.check_output(command, env=os.environ | hub.variables, text=True)
    assert printed == "True GPTQ 3-bit gptq_model-3bit-32g.safetensors\n"
