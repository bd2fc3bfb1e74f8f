"""Files of the families with experts, windows or fused projections, beside the checkpoints that they were made from."""

import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from engine import LLM, SamplingParams
from engine.checkpoints.hub import find_checkpoint
from engine.types import LoadError
from tests.engine.driving import generate, random_prompts
from tests.gguf_files import FIXTURES, HARD_TEXTS, edited

SCORED = SamplingParams(seed=1, max_tokens=3, logprobs=5, ignore_eos=True)
FILES = {name: FIXTURES / name / f"{name}-bf16.gguf" for name in ("mixtral", "qwen3moe", "gpt-oss", "gemma3", "phi3")}


def logprobs(llm):
    (result,) = generate(llm, random_prompts([70]), SCORED)
    return {(at, token): one.logprob for at, row in enumerate(result.outputs[0].logprobs) for token, one in row.items()}


@pytest.mark.parametrize("family", FILES)
def test_a_file_answers_as_its_original_does(family):
    ours, original = (LLM(model, device="cpu") for model in (FILES[family], FIXTURES / family))
    assert ours.engine.info.weight_format.startswith("GGUF") and not original.engine.info.gguf_file
    assert logprobs(ours) == pytest.approx(logprobs(original), abs=1e-4)
    for name in ("family", "max_model_len", "eos_token_ids"):
        assert getattr(ours.engine.info, name) == getattr(original.engine.info, name)


@pytest.mark.parametrize("family", ["gpt-oss", "gemma3"])
def test_ids_and_texts_equal_the_original_tokenizers(family):
    ours, chooser = find_checkpoint(str(FILES[family])).load_tokenizer(), random.Random(0)
    original = AutoTokenizer.from_pretrained(FIXTURES / family)
    cuts = [text[start : start + 5] for text in HARD_TEXTS for start in range(len(text))]
    marked = "<start_of_turn>user\n Hi<end_of_turn>\n<|start|>user<|message|> Hi<|end|>"
    for text in [*HARD_TEXTS, marked, *("".join(chooser.choices(cuts, k=6)) for _ in range(100))]:
        assert ours.encode(text).ids == (ids := original.encode(text)), text
        assert ours.decode(ids) == original.decode(ids, skip_special_tokens=True)


def test_phi3s_control_tokens_swallow_the_spaces_after_them():
    tokenizer = find_checkpoint(str(FILES["phi3"])).load_tokenizer()
    assert tokenizer.encode("a</s>\n b").ids == tokenizer.encode("a</s>b").ids
    assert tokenizer.encode("a<s>\n b").ids != tokenizer.encode("a<s>b").ids


def test_what_a_file_leaves_out_is_as_in_the_published_models(tmp_path):
    older = edited(FILES["gpt-oss"], tmp_path / "a.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert find_checkpoint(str(older)).config == find_checkpoint(str(FILES["gpt-oss"])).config
    sizes = {"block_count": 62, "embedding_length": 5376, "attention.head_count": 32}
    largest = edited(FILES["gemma3"], tmp_path / "b.gguf", {f"gemma3.{key}": one for key, one in sizes.items()})
    assert find_checkpoint(str(largest)).config["query_pre_attn_scalar"] == 168


@pytest.mark.parametrize(
    ("family", "metadata", "tensors", "words"),
    [
        ("mixtral", {"llama.expert_count": 2}, {}, "ffn_gate_inp.weight has the shape"),
        ("mixtral", {"llama.expert_used_count": None}, {}, "expert_used_count is missing"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.weight": np.ones((4, 32, 32), np.float32)}, "explain: blk.0.ffn_up_exps"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.weight": np.ones(3, np.float32)}, "lacks tensors"),
        ("qwen3moe", {"qwen3moe.expert_gating_func": 2}, {}, "expert_gating_func may change answers"),
        ("phi3", {}, {"rope_factors_long.weight": None}, "rope_factors_long.weight must be 3"),
    ],
)
def test_what_we_cannot_honour_is_named(tmp_path, family, metadata, tensors, words):
    with pytest.raises(LoadError, match=words):
        LLM(edited(FILES[family], tmp_path / "m.gguf", metadata, tensors), device="cpu")
