"""Adapters on quantized bases and on vision models."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from engine import LLM, InvalidRequest, LoRARequest
from tests.adapters import edit_tensors, make_adapter
from tests.checkpoints import make_checkpoint
from tests.engine.checkpoints.gguf.test_answers import dequantized_reference
from tests.engine.driving import answers, random_prompts, worst_logprob_error
from tests.engine.lora.test_against_peft import SCORED, generate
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
