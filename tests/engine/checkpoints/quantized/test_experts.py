"""Quantized experts, against transformers on the same values, and the memory that they take."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine import LLM, SamplingParams, UnsupportedModel
from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import open_weights
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import answers, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.memory import estimated_bytes, held_bytes
from tests.quantized import edit_tensors

PROMPTS, PARAMS = random_prompts([1, 40]), SamplingParams(seed=1, max_tokens=4, logprobs=5, ignore_eos=True)
MLP, COUNT = "model.layers.0.mlp", 3
SMALL = {"num_hidden_layers": 1, "num_experts": COUNT, "num_experts_per_tok": 2}
WIDE = {**SMALL, "hidden_size": 256, "head_dim": 64, "dtype": "bfloat16", "vocab_size": 320}  # so that none is padded


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("mixtral"), "mixtral", intermediate_size=160, **SMALL)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", intermediate_size=256, **WIDE)


def expert(index, projection):
    return f"model.layers.0.block_sparse_moe.experts.{index}.{projection}"


def with_experts_of(dense, mixtral, folder, up="gate_proj"):
    """Gives Mixtral experts that are a fixture's MLP, each projection with other scales.

    In a real checkpoint, the gate and the up projection have one order of inputs.
    """
    shutil.copytree(mixtral, folder)
    given, changes = load_file(dense / "model.safetensors"), {}
    for index in range(COUNT):
        for number, (ours, theirs) in enumerate({"w1": "gate_proj", "w2": "down_proj", "w3": up}.items()):
            changes[f"{expert(index, ours)}.weight"] = None
            for name, one in given.items():
                module, _, suffix = name.rpartition(".")
                if module == f"{MLP}.{theirs}":
                    factor = 0.5 + (index + 2 * number) / 8
                    changes[f"{expert(index, ours)}.{suffix}"] = one * factor if "scale" in suffix else one.clone()
    edit_tensors(folder, changes)
    config = json.loads((dense / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def assert_matches(folder, reference):
    """Also asserts that an answer is the same alone and in a crowd."""
    llm = LLM(folder, device="cpu", enable_prefix_caching=False)
    alone = [generate(llm, [prompt], PARAMS)[0] for prompt in PROMPTS]
    assert worst_logprob_error(reference, alone) < 2e-2
    assert answers(generate(llm, PROMPTS, PARAMS)) == answers(alone)
    return llm


def dequantized(plain, folder):
    """Returns transformers' model with a checkpoint's experts, as they are read."""
    reference, weights = load_reference(plain), open_weights(Checkpoint(folder))
    held = reference.get_submodule(f"{MLP}.experts")
    for index in range(COUNT):
        gate, up, down = (weights.read(f"{MLP}.experts.{index}.{one}_proj.weight") for one in ("gate", "up", "down"))
        held.gate_up_proj.data[index] = torch.cat([gate.dequantize(), up.dequantize()])
        held.down_proj.data[index] = down.dequantize()
    return reference


@pytest.mark.parametrize("name", ["awq", "gptq-8-asymmetric", "ct-4-asymmetric", "ct-int8", "fp8-block"])
def test_experts_that_the_formats_makers_packed(checkpoint_in, mixtral, tmp_path, name):
    folder = with_experts_of(checkpoint_in(name), mixtral, tmp_path / "moe")
    assert_matches(folder, dequantized(mixtral, folder))
    llm = LLM(folder, device="cpu", load_format="dummy")
    assert -100 < generate(llm, PROMPTS[:1], PARAMS)[0].outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize(
    ("name", "suffix", "change"),
    [("awq", "qzeros", torch.zeros_like), ("gptq-8-asymmetric", "g_idx", lambda groups: groups.sort().values)],
)
def test_an_expert_that_calibration_never_reached_is_packed_like_the_rest(
    checkpoint_in, mixtral, tmp_path, name, suffix, change
):
    folder, key = with_experts_of(checkpoint_in(name), mixtral, tmp_path / "moe"), f"{expert(1, 'w2')}.{suffix}"
    edit_tensors(folder, {key: change(load_file(folder / "model.safetensors")[key])})
    assert_matches(folder, dequantized(mixtral, folder))


def test_experts_that_are_stored_in_two_ways_are_refused(checkpoint_in, mixtral, tmp_path):
    folder = with_experts_of(checkpoint_in("awq"), mixtral, tmp_path / "moe")
    changes = {"qweight": None, "qzeros": None, "scales": None, "weight": torch.ones(64, 160)}
    edit_tensors(folder, {f"{expert(2, 'w2')}.{suffix}": one for suffix, one in changes.items()})
    with pytest.raises(UnsupportedModel, match=r"down_proj must be stored in one way.*Expert 2"):
        LLM(folder, device="cpu")
    folder = with_experts_of(checkpoint_in("gptq-8-asymmetric"), mixtral, tmp_path / "orders", up="up_proj")
    with pytest.raises(UnsupportedModel, match="one order of inputs"):
        LLM(folder, device="cpu")


def as_stacks(plain, folder, stacks, config):
    """Copies a checkpoint with other experts, which are stacked."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    old = [name for name in load_file(plain / "model.safetensors") if ".experts." in name and "bias" not in name]
    edit_tensors(folder, dict.fromkeys(old) | {f"{MLP}.experts.{name}": one for name, one in stacks.items()})
    edit_json(folder / "config.json", quantization_config=config)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_whose_blocks_straddle_the_gate_and_the_up_projection(mixtral, tmp_path, transposed):
    reference, stacks, generator = load_reference(mixtral), {}, torch.Generator().manual_seed(0)
    for name, held in reference.get_submodule(f"{MLP}.experts").named_parameters():
        scales = 0.01 + 0.01 * torch.rand(COUNT, -(-held.shape[1] // 48), -(-held.shape[2] // 48), generator=generator)
        spread = scales.repeat_interleave(48, 1).repeat_interleave(48, 2)[:, : held.shape[1], : held.shape[2]]
        values = (held.data / spread).to(torch.float8_e4m3fn)
        held.data = values.float() * spread
        stacks |= {name: values, f"{name}_scale_inv": scales}
    stacks = {name: one.mT if transposed else one for name, one in stacks.items()}
    stacks |= {"down_proj_activation_scale": torch.ones(COUNT), "gate_up_proj_input_scale": torch.ones(())}
    as_stacks(mixtral, tmp_path, stacks, {"quant_method": "fp8", "weight_block_size": [48, 48]})
    assert_matches(tmp_path, reference)


def test_stacked_compressed_tensors_which_state_no_shape(checkpoint_in, mixtral, tmp_path):
    apart = with_experts_of(checkpoint_in("ct-4-asymmetric"), mixtral, tmp_path / "apart")
    given, config = load_file(apart / "model.safetensors"), Checkpoint(apart).config["quantization_config"]
    stacks = {
        f"{name}_{suffix}": torch.stack(
            [torch.cat([given[f"{expert(index, one)}.weight_{suffix}"] for one in parts]) for index in range(COUNT)]
        )
        for name, parts in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items()
        for suffix in ("packed", "scale", "zero_point")
    }
    as_stacks(mixtral, tmp_path / "stacked", stacks, config)
    assert_matches(tmp_path / "stacked", dequantized(mixtral, apart))


def in_mxfp4(plain, folder, exponents):
    """Copies gpt-oss with random experts in MXFP4. Returns them as transformers dequantizes them."""
    generator, stacks, expected = torch.Generator().manual_seed(0), {}, {}
    for name, outputs in (("gate_up_proj", 512), ("down_proj", 256)):
        blocks = torch.randint(256, (COUNT, outputs, 8, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(*exponents, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        stacks |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    as_stacks(plain, folder, stacks, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    return expected


def test_mxfp4_is_exactly_what_transformers_dequantizes_at_every_exponent(gpt_oss, tmp_path):
    expected, weights = in_mxfp4(gpt_oss, tmp_path, (0, 255)), open_weights(Checkpoint(tmp_path))
    gate_up, down = expected["gate_up_proj"].mT, expected["down_proj"].mT
    for name, stack in {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": down}.items():
        for index, matrix in enumerate(stack):
            assert torch.equal(weights.read(f"{MLP}.experts.{index}.{name}_proj.weight").dequantize(), matrix)
    in_mxfp4(gpt_oss, tmp_path, (255, 256))
    with pytest.raises(UnsupportedModel, match="scales is damaged"):
        LLM(tmp_path, device="cpu")


def test_gpt_oss_runs_in_mxfp4_and_takes_what_was_estimated_before_and_after_the_download(gpt_oss, tmp_path):
    reference = load_reference(gpt_oss)
    for name, values in in_mxfp4(gpt_oss, tmp_path, (119, 123)).items():
        reference.get_parameter(f"{MLP}.experts.{name}").data = values
    llm, after = assert_matches(tmp_path, reference), estimated_bytes(tmp_path)
    assert llm.engine.info.weight_format == "MXFP4"
    assert held_bytes(llm) == pytest.approx(after, rel=0.04)
    (tmp_path / "model.safetensors").unlink()
    assert estimated_bytes(tmp_path) == after
    dummy = LLM(tmp_path, device="cpu", load_format="dummy")
    assert held_bytes(dummy) == held_bytes(llm)
    assert -100 < generate(dummy, PROMPTS[:1], PARAMS)[0].outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_rounding_takes_the_experts_leaves_the_router_and_is_estimated(gpt_oss, quantization):
    llm = LLM(gpt_oss, device="cpu", quantization=quantization)
    assert held_bytes(llm) == pytest.approx(estimated_bytes(gpt_oss, quantization=quantization), rel=0.06)
    logits = llm.engine._model.runner._decoder.layers[0].mlp._router(torch.eye(256))
    stored = load_file(gpt_oss / "model.safetensors")
    assert torch.equal(logits, stored[f"{MLP}.router.weight"].float().T + stored[f"{MLP}.router.bias"].float())
