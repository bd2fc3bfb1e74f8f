from dataclasses import replace

import pytest
import torch

from engine import LLM, InvalidConfig, InvalidRequest, SamplingParams
from engine.kernels.reference import ReferenceKernels
from engine.loader.cpu import Cpu
from engine.transformers_backend.weights import Weight
from engine.types.messages import EngineRequest, Prompt
from tests.checkpoints import make_checkpoint
from tests.engine.driving import cramped, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.transformers_backend.architectures import ARCHITECTURES

PARAMS = SamplingParams(seed=1, max_tokens=20, logprobs=5, ignore_eos=True)
PROMPTS = random_prompts([1, 60, 31, 90, 62])


def checkpoint(folder, family, dtype="bfloat16"):
    return make_checkpoint(folder, family, dtype=dtype, **ARCHITECTURES[family])


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_logprobs_are_transformers_in_a_mixed_batch_chunked_and_preempted(tmp_path, family):
    llm = cramped(checkpoint(tmp_path, family), tokens=192, max_num_batched_tokens=23, async_scheduling=True)
    results = generate(llm, PROMPTS, PARAMS)
    assert llm.engine.info.route == "general" and llm.engine.scheduler.preemptions
    assert worst_logprob_error(load_reference(tmp_path), results) < 2e-4


@pytest.mark.parametrize("family", ["gpt2", "olmoe", "gemma2", "qwen3_next"])
def test_every_large_matrix_runs_through_our_kernels_as_it_is_stored(tmp_path, family):
    whole = LLM(checkpoint(tmp_path, family)).engine._model.runner._model._whole
    for name, weight in whole.named_parameters():
        if weight.numel() > 2000:
            assert isinstance(weight, Weight), name
            assert all(one.matrix.weight.values.dtype == torch.bfloat16 for one in weight.experts or [weight]), name


@pytest.mark.parametrize(("family", "cached"), [("gemma2", 64), ("qwen3_next", 0)])
def test_a_prefix_is_reused_unless_the_model_is_recurrent_and_prompts_are_scored(tmp_path, family, cached):
    llm, reference = LLM(checkpoint(tmp_path, family)), load_reference(tmp_path)
    (scored,), (again,) = (generate(llm, PROMPTS[3], p) for p in (replace(PARAMS, prompt_logprobs=0), PARAMS))
    assert again.num_cached_tokens == cached and worst_logprob_error(reference, [again]) < 2e-4
    expected = reference(torch.tensor([PROMPTS[3]])).logits[0].log_softmax(-1)
    for token, row, reported in zip(PROMPTS[3][1:], expected, scored.prompt_logprobs[1:], strict=False):
        assert abs(row[token] - reported[token].logprob) < 2e-4


def test_a_preempted_sequence_gives_up_its_recurrent_state(tmp_path):
    engine = LLM(checkpoint(tmp_path, "qwen3_next"), max_num_seqs=1).engine
    for name, low_priority in (("row", True), ("normal", False)):
        engine.add(EngineRequest(name, Prompt((5, 6)), PARAMS, low_priority=low_priority))
        engine.step()
    assert engine.scheduler.preemptions == 1
    assert [sequence.request_id for sequence in engine._model.runner._model.states.by_sequence] == ["normal"]


def test_int8_and_speculation_work_on_this_backend_but_a_recurrent_model_cannot_speculate(tmp_path):
    folder, ngram = checkpoint(tmp_path / "a", "gpt2"), {"method": "ngram", "prompt_lookup_min": 1}
    speculative = LLM(folder, speculative_config=ngram)
    results = generate(speculative, PROMPTS[1], replace(PARAMS, logit_bias={7: 12}))
    assert speculative.engine.speculator.accepted and worst_logprob_error(load_reference(folder), results) < 2e-4
    narrow = generate(LLM(folder, quantization="int8"), PROMPTS, PARAMS)
    assert 1e-3 < worst_logprob_error(load_reference(folder), narrow) < 0.2
    with pytest.raises(InvalidConfig, match="recurrent"):
        LLM(checkpoint(tmp_path / "b", "qwen3_next"), speculative_config=ngram)


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_sixteen_bit_activations_pass_the_probe(tmp_path, monkeypatch, family):
    class Narrow(Cpu):
        def __init__(self, config, stored_dtype):
            super().__init__(config)
            self.kernels = ReferenceKernels(torch.device("cpu"), torch.bfloat16)

    monkeypatch.setattr("engine.loader.startup.open_device", Narrow)
    results = generate(LLM(checkpoint(tmp_path, family)), PROMPTS[:3], replace(PARAMS, max_tokens=3))
    assert worst_logprob_error(load_reference(tmp_path), results) < 0.5


def test_gpt2s_published_weights_complete_text_and_chat_says_what_is_missing():
    llm = LLM("openai-community/gpt2", device="cpu", max_num_batched_tokens=40)
    prompts = ["Hello, my name is", "It was a bright cold day in April, and " * 9]
    results = generate(llm, prompts, replace(PARAMS, max_tokens=8))
    assert worst_logprob_error(load_reference(llm.engine.info.folder), results) < 1e-3
    with pytest.raises(InvalidRequest, match="--chat-template"):
        llm.chat([{"role": "user", "content": "Hello"}])
