"""Quantized checkpoints of the families whose projections are fused, reordered or nested."""

import re

import pytest
import torch
from safetensors.torch import load_file

from engine import LLM, SamplingParams
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.families import FAMILIES
from tests.engine.models.memory import estimated_bytes
from tests.quantized import edit_tensors, quantize

PROMPTS, PARAMS = random_prompts([1, 40]), SamplingParams(seed=1, max_tokens=4, logprobs=5, ignore_eos=True)
CHOSEN = re.compile(r".*(_proj|_proj_qkv|_proj_z|per_layer_\w*(gate|projection))\.weight")


@pytest.mark.parametrize(
    ("variant", "method"),
    [("phi4-mini", "gptq"), ("gemma4 with shared caches and an input for each layer", "fp8"), ("qwen3.5", "gptq")],
)
def test_logprobs_match_transformers_on_the_same_values(tmp_path, variant, method):
    family, config = FAMILIES[variant]
    folder = quantize(plain := make_checkpoint(tmp_path / "plain", family, **config), tmp_path / method, method, CHOSEN)
    results = generate(LLM(folder, device="cpu", kernels="reference"), PROMPTS, PARAMS)
    assert worst_logprob_error(load_reference(plain), results) < 2e-4


def test_a_nested_checkpoints_own_names_give_its_size_and_what_is_unread_may_be_quantized_or_not(tmp_path):
    family, config = FAMILIES["qwen3.5-moe"]
    plain = make_checkpoint(tmp_path / "plain", family, **config)
    folder = quantize(plain, tmp_path / "fp8", "fp8", re.compile(r".*\.mlp\..*_proj\.weight"))
    stored = load_file(folder / "model.safetensors")
    nested = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): one for name, one in stored.items()
    }
    draft = {"mtp" + name.split("model")[-1]: one.clone() for name, one in stored.items() if "layers.0." in name}
    edit_tensors(folder, dict.fromkeys(stored) | nested | draft | {"mtp.fc.weight": torch.ones(64, 128)})
    kept = [
        f"model.language_model.layers.{index}.{name}" for index in range(3) for name in ("linear_attn", "self_attn")
    ]
    given = {"quant_method": "fp8", "modules_to_not_convert": ["model.visual", *kept]}
    edit_json(folder / "config.json", quantization_config=given)
    after, llm = estimated_bytes(folder), LLM(folder, device="cpu", kernels="reference")
    assert worst_logprob_error(load_reference(plain), generate(llm, PROMPTS, PARAMS)) < 2e-4
    (folder / "model.safetensors").unlink()
    assert estimated_bytes(folder) == after
