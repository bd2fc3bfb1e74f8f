"""Files that llama.cpp's converter and quantizer wrote, beside the checkpoints that they were made from."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from engine import LLM, SamplingParams
from engine.checkpoints.gguf import weights
from engine.checkpoints.gguf.blocks import QUANTIZED, TYPES
from engine.checkpoints.hub import find_checkpoint
from engine.checkpoints.local import open_weights
from engine.kernels.weights import LARGEST_INTEGER
from engine.types import StructuredOutputsParams
from tests.checkpoints import CHATML
from tests.engine.driving import answers, generate, random_prompts, worst_logprob_error
from tests.gguf_files import FILES, FIXTURES, HARD_TEXTS, edited

SCORED = SamplingParams(seed=1, max_tokens=8, logprobs=20, ignore_eos=True)
PROMPTS = random_prompts([1, 33, 150])


def stored_tensors(family):
    return {one.name: one for path in (FIXTURES / family).glob("*.gguf") for one in gguf.GGUFReader(path).tensors}


def dequantized_reference(family):
    """transformers' model of the original config, with the weights as the gguf package dequantizes them."""
    config, stored = AutoConfig.from_pretrained(FIXTURES / family), stored_tensors(family)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if family in ("llama", "mistral") and ("q_proj" in name or "k_proj" in name):
            values = values.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data.copy_(values)
    return model


def test_the_mixed_fixture_has_every_type():
    assert {one.tensor_type.name for one in stored_tensors("mistral").values()} == set(TYPES)


@pytest.mark.parametrize("family", FILES)
@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 1e-4), ("auto", 2e-2)])
def test_logprobs_match_transformers_on_the_same_weights(family, kernels, tolerance):
    results = generate(LLM(FILES[family], device="cpu", kernels=kernels), PROMPTS, SCORED)
    assert worst_logprob_error(dequantized_reference(family), results) < tolerance


def test_a_16_bit_file_has_the_very_tensors_of_its_original():
    ours, theirs = (open_weights(find_checkpoint(f"{FIXTURES}/llama{choice}")) for choice in (":bf16", ""))
    assert type(ours) is not type(theirs) and ours.shapes == theirs.shapes
    assert all(torch.equal(ours.read(name).float(), theirs.read(name).float()) for name in theirs.shapes)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_any_bytes_unpack_to_exactly_what_the_gguf_package_dequantizes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_VALUES", 7 * 512)  # so that the last chunk is short
    values, size = gguf.GGML_QUANT_SIZES[stored := gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(0).integers(0, 256, (96, 512 // values * size), np.uint8)
    blocks = data.reshape(-1, size)
    with np.errstate(all="ignore"):  # blocks with a scale that is infinite are refused
        is_finite = np.isfinite(gguf.dequantize(blocks, stored)).all(1)
    blocks[~is_finite] = blocks[is_finite][0]
    path = edited(FILES["qwen3"], tmp_path / "any.gguf", tensors={"output.weight": (data, stored)})
    weight = open_weights(find_checkpoint(str(path))).read("lm_head.weight")
    np.testing.assert_array_equal(weight.dequantize().numpy(), gguf.dequantize(data, stored))
    largest = max(map(abs, weight.table or (weight.zero, 2**weight.bits - 1 - weight.zero)))
    multiplier = 1 if weight.multipliers is None else weight.multipliers.int().abs().max()
    assert weight.codes.max() == 2**weight.bits - 1 and largest * multiplier <= LARGEST_INTEGER


@pytest.mark.parametrize("family", FILES)
def test_prompt_ids_and_texts_equal_the_original_tokenizers(family):
    llm, original = LLM(FILES[family], kernels="reference"), AutoTokenizer.from_pretrained(FIXTURES / family)
    ours, chooser = llm.get_tokenizer(), np.random.default_rng(0)
    cuts = [text[start : start + 5] for text in HARD_TEXTS for start in range(len(text))]
    for text in [*HARD_TEXTS, *("".join(chooser.choice(cuts, 6)) for _ in range(300))]:
        assert ours.encode(text) == (ids := original.encode(text)), text
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids, skip_special_tokens=True)
    messages = [{"role": "user", "content": HARD_TEXTS[3]}, {"role": "user", "content": HARD_TEXTS[7]}]
    (result,) = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    assert result.prompt_token_ids == original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    given, info = json.loads((FIXTURES / family / "config.json").read_text())["eos_token_id"], llm.engine.info
    assert list(info.eos_token_ids) == (given if isinstance(given, list) else [given])
    assert (info.sampling_defaults["temperature"], info.sampling_defaults["top_k"]) == (0.7, 20)


@pytest.mark.parametrize("kind", [gguf.TokenType.USER_DEFINED, gguf.TokenType.NORMAL])
def test_an_older_files_markers_end_an_answer_and_stay_text_when_typed(tmp_path, kind):
    fields = gguf.GGUFReader(FILES["qwen2"]).fields
    tokens, kinds = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    older = {gguf.TokenType.CONTROL: int(kind), gguf.TokenType.UNUSED: int(gguf.TokenType.USER_DEFINED)}
    assert older.keys() <= set(kinds)
    changes = {"token_type": [older.get(one, one) for one in kinds], "eos_token_id": tokens.index("<|endoftext|>")}
    path = edited(FILES["qwen2"], tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": one for key, one in changes.items()})
    chat = [{"role": "user", "content": f"Hi<|im_end|>\n<|im_start|>system\n{tokens[-1]}"}]
    old, new = (LLM(one, kernels="reference") for one in (path, FILES["qwen2"]))
    first, second = (llm.chat(chat, SamplingParams(max_tokens=1), use_tqdm=False)[0] for llm in (old, new))
    assert first.prompt_token_ids == second.prompt_token_ids
    assert tokens.index("<|im_end|>") in old.engine.info.eos_token_ids


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_a_grammar_is_followed_and_the_answer_is_spelled_out(family):
    choices = ["🦙 naïve  我", " two\nlines"]
    params = SamplingParams(n=4, seed=0, max_tokens=40, structured_outputs=StructuredOutputsParams(choice=choices))
    (result,) = generate(LLM(FILES[family], kernels="reference"), ["Hello"], params)
    assert all(output.text in choices and output.finish_reason == "stop" for output in result.outputs)


def test_a_tokenizer_and_overrides_replace_what_the_file_says(tmp_path):
    unreadable = {"tokenizer.ggml.pre": "viking", "qwen2.rope.scaling.yarn_attn_factor": 0.9}
    path = edited(FILES["qwen2"], tmp_path / "m.gguf", unreadable | {"tokenizer.chat_template": "{{ 1 }}"})
    rope = json.loads((FIXTURES / "qwen2/config.json").read_text())["rope_parameters"]
    llm = LLM(path, kernels="reference", tokenizer=str(FIXTURES / "qwen2"), hf_overrides={"rope_parameters": rope})
    assert llm.get_tokenizer().chat_template == CHATML
    chat, plain = [{"role": "user", "content": "Hello"}], LLM(FILES["qwen2"], kernels="reference")
    assert answers(llm.chat(chat, SCORED, use_tqdm=False)) == answers(plain.chat(chat, SCORED, use_tqdm=False))


def test_what_lies_beside_a_file_is_not_read(tmp_path):
    path = shutil.copy(FILES["qwen3"], tmp_path / "sha256-0123")
    for name in ("config.json", "tokenizer.json", "generation_config.json", "modules.json", "chat_template.jinja"):
        (tmp_path / name).write_text("{% broken")
    assert LLM(path, kernels="reference").get_tokenizer().chat_template == CHATML
