"""Adapters on quantized bases and on vision models."""

import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText

from engine import LLM, InvalidRequest, LoRARequest
from engine.bench.cases import noise
from engine.types.messages import EngineRequest, Prompt
from tests.adapters import edit_tensors, make_adapter
from tests.checkpoints import make_checkpoint
from tests.engine.checkpoints.gguf.test_answers import dequantized_reference
from tests.engine.driving import answers, drain, random_prompts, worst_logprob_error
from tests.engine.lora.test_against_peft import SCORED, generate
from tests.engine.vision.asking import request
from tests.gguf_files import FILES
from tests.media import picture
from tests.quantized import quantize
from tests.vision import Oracle, make_vision_checkpoint, user

PROMPTS = random_prompts([5, 40])


@pytest.mark.parametrize("method", ["gptq", "fp8", "gguf"])
def test_an_adapter_on_quantized_weights_matches_peft_on_their_values(tmp_path, method):
    if method == "gguf":  # whose queries and keys are stored in another order
        base, plain = FILES["mistral"], dequantized_reference("mistral")
    else:
        base = quantize(plain := make_checkpoint(tmp_path / "plain"), tmp_path / "base", method)
    reference, lora = make_adapter(plain, tmp_path / "adapter"), LoRARequest("a", 1, tmp_path / "adapter")
    for kernels, tolerance in (("reference", 2e-4), ("auto", 3e-2)):  # ours round the inputs of quantized products
        results = generate(LLM(base, device="cpu", kernels=kernels), PROMPTS, lora)
        assert worst_logprob_error(reference, results) < tolerance


def test_an_adapter_on_a_rounded_base_answers_the_same_in_a_crowd(tiny, loras):
    llm = LLM(tiny, device="cpu", quantization="int4", enable_prefix_caching=False)
    alone = [generate(llm, PROMPTS[1:], lora)[0] for lora in (None, *loras)]
    assert answers(generate(llm, PROMPTS[1:] * 5, [None, *loras])) == answers(alone)
    assert answers(alone[:1]) != answers(alone[1:2])


@pytest.mark.parametrize("family", ["glm4v", "smolvlm"])  # the first has its heads' channels in another order
def test_a_vision_models_decoder_takes_an_adapter_and_its_tower_none(tmp_path, family):
    base, folder = make_vision_checkpoint(tmp_path / "base", family), tmp_path / "adapter"
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    reference = make_adapter(model, folder)
    llm, lora = LLM(base, device="cpu", max_num_batched_tokens=50), LoRARequest("a", 1, folder)
    with pytest.raises(InvalidRequest, match="changes a vision or audio tower"):
        generate(llm, PROMPTS, lora)

    def is_untrained(name):  # as training on text leaves it
        return "lora_B" in name and ".language_model." not in name and ".text_model." not in name

    edit_tensors(folder, lambda tensors: {name: one * (not is_untrained(name)) for name, one in tensors.items()})
    for name, parameter in reference.named_parameters():
        parameter.data *= not is_untrained(name)
    oracle, content = Oracle(base), ["What is this?", picture(70, 50)]
    oracle.model = reference
    (result,) = llm.chat([user(*content)], SCORED, lora_request=lora, use_tqdm=False)
    assert oracle.worst_error(oracle.inputs(content), result) < 2e-4


@pytest.mark.parametrize("original_names", [True, False], ids=["as published", "under transformers' names"])
def test_molmo2_takes_an_adapter_of_its_own_code_or_of_transformers(tmp_path, original_names):
    base = make_vision_checkpoint(tmp_path / "base", "molmo2", original_names=original_names)
    oracle, content, apart, fused = Oracle(base), ["What?", picture(70, 50)], tmp_path / "apart", tmp_path / "fused"
    oracle.model = make_adapter(oracle.model, apart, target_modules=r".*language_model.*_proj")
    llm = LLM(base, device="cpu")

    def error_with(folder):
        (result,) = llm.chat([user(*content)], SCORED, lora_request=LoRARequest("a", 1, folder), use_tqdm=False)
        return oracle.worst_error(oracle.inputs(content), result)

    assert error_with(apart) < 2e-4
    tensors = {}
    for index, layer in enumerate(oracle.model.base_model.model.model.language_model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        for name, parts in {
            "self_attn.att_proj": [attention.q_proj, attention.k_proj, attention.v_proj],
            "self_attn.attn_out": [attention.o_proj],
            "mlp.ff_proj": [mlp.up_proj, mlp.gate_proj],
            "mlp.ff_out": [mlp.down_proj],
        }.items():
            for part in parts:  # a fused module has one A
                part.lora_A.default.weight = parts[0].lora_A.default.weight
            module = f"base_model.model.model.transformer.blocks.{index}.{name}"
            tensors[f"{module}.lora_A.weight"] = parts[0].lora_A.default.weight.data
            tensors[f"{module}.lora_B.weight"] = torch.cat([part.lora_B.default.weight.data for part in parts])
    edit_tensors(shutil.copytree(apart, fused), lambda _: tensors)
    assert error_with(fused) < 2e-4


def test_an_adapter_may_change_mixtrals_router_under_its_published_name(tmp_path):
    base, folder = make_checkpoint(tmp_path / "base", "mixtral", num_local_experts=4), tmp_path / "adapter"
    reference = make_adapter(base, folder, target_modules=["q_proj"], lora_alpha=4)
    router = reference.base_model.model.model.layers[1].mlp.gate.weight
    a, b, module = (
        noise(4, router.shape[1]),
        noise(4, 4, seed=1),
        "base_model.model.model.layers.1.block_sparse_moe.gate",
    )
    edit_tensors(folder, lambda old: old | {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})
    router.data += b @ a
    results = generate(LLM(base, device="cpu"), PROMPTS, LoRARequest("a", 1, folder))
    assert worst_logprob_error(reference, results) < 2e-4


def test_few_requests_that_wait_for_an_adapter_hold_encoded_pictures(tmp_path):
    base = make_vision_checkpoint(tmp_path / "base", "smolvlm")
    for seed in range(2):
        make_adapter(Oracle(base).model, tmp_path / str(seed), seed=seed, target_modules=r".*text_model.*q_proj")
    llm = LLM(base, device="cpu", max_loras=1, max_num_seqs=2)
    first, second = llm._adapters.find([LoRARequest("a", 1, tmp_path / str(seed)) for seed in range(2)])
    engine, long, held = llm.engine, replace(SCORED, max_tokens=60), []
    engine.add(EngineRequest("text", Prompt((3, 4)), long, lora=first))
    for number in range(8):
        engine.add(request(llm, str(number), picture(20 + number, 20), lora=second))
        for _ in range(4):
            engine.step()
            held.append(len(engine._runner.embeddings))
    assert max(held) == 1
    assert sum(delta.finish_reason == "length" for delta in drain(engine)) == 9
