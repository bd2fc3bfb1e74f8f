import pytest

from engine import LLM, LoRARequest, SamplingParams
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.engine.driving import LOOPS, answers, cramped, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.families import FAMILIES

SCORED = SamplingParams(seed=1, max_tokens=12, logprobs=20, ignore_eos=True)
LONG = SamplingParams(seed=1, max_tokens=50, logprobs=5, ignore_eos=True)
USUAL = ("phi3", "gemma4", "gemma4 with shared caches and an input for each layer", "qwen3.5")


def generate(llm, prompts, loras, params=SCORED):
    return llm.generate(prompts, params, lora_request=loras, use_tqdm=False)


@pytest.mark.parametrize(
    "variant", [pytest.param(one, marks=() if one in USUAL else pytest.mark.long) for one in FAMILIES]
)
def test_every_projection_of_each_family_matches_peft(tmp_path, variant):
    family, config = FAMILIES[variant]
    base = make_checkpoint(tmp_path / "base", family, **config)
    model = load_reference(base)
    linear = [name for name, one in model.named_modules() if type(one).__name__ == "Linear" and name != "lm_head"]
    reference = make_adapter(model, tmp_path / "adapter", target_modules=linear)
    llm, prompts = LLM(base, device="cpu", max_num_batched_tokens=50), random_prompts([1, 33, 70])
    alone = generate(llm, prompts[1:2], None)
    lora = LoRARequest("a", 1, tmp_path / "adapter")
    *results, beside = generate(llm, [*prompts, prompts[1]], [lora] * 3 + [None])
    assert worst_logprob_error(reference, results) < 2e-4
    assert answers([beside]) == answers(alone) != answers(results[1:2])


@pytest.mark.parametrize(
    "settings",
    [{"max_loras": 2, **LOOPS["as on a GPU"]}, {"enable_lora": True, "max_lora_rank": 40}],
    ids=["as on a GPU, with two slots", "with memory set aside"],
)
def test_adapters_of_mixed_ranks_match_peft_when_chunked_and_preempted(tiny, adapted, settings):
    llm = cramped(tiny, tokens=192, device="cpu", max_num_batched_tokens=24, **settings)
    loras = [*adapted, None] * 2
    results = generate(llm, random_prompts([20, 31, 32, 33, 45] * 2), loras, LONG)
    assert llm.engine.scheduler.preemptions and [result.lora_request for result in results] == loras
    for lora, reference in (adapted | {None: load_reference(tiny)}).items():
        assert worst_logprob_error(reference, [one for one in results if one.lora_request == lora]) < 2e-4


def test_an_answer_is_the_same_alone_in_a_crowd_and_with_a_warm_cache(tiny, loras):
    (prompt,), everyone = random_prompts([100]), [None, *loras]
    llm = LLM(tiny, device="cpu")
    alone = [generate(llm, [prompt], lora)[0] for lora in everyone]
    assert [one.num_cached_tokens for one in alone] == [0] * len(everyone)
    warm = generate(llm, [prompt] * len(everyone), everyone)
    assert all(one.num_cached_tokens == 96 for one in warm) and answers(warm) == answers(alone)
    for settings in ({"max_num_batched_tokens": 37}, {"max_loras": 1, "max_cpu_loras": 2, **LOOPS["padded"]}):
        crowd = [*random_prompts([7, 50, 64, 9, 80], seed=1), *[prompt] * len(everyone)]
        results = generate(LLM(tiny, device="cpu", **settings), crowd, everyone[::-1] + everyone)
        assert answers(results[5:]) == answers(alone)


@pytest.mark.parametrize("variant", ["gemma3", "qwen3.5"])
def test_an_answer_is_the_same_when_its_adapter_keeps_losing_its_slot(tmp_path, variant, monkeypatch):
    monkeypatch.setattr("engine.scheduling.lora.PATIENCE", 1)
    monkeypatch.setattr("engine.scheduling.lora.TURN", 7)
    base, loras = make_checkpoint(tmp_path / "base", FAMILIES[variant][0], **FAMILIES[variant][1]), []
    for seed in (1, 2):
        make_adapter(base, tmp_path / str(seed), seed=seed)
        loras.append(LoRARequest(str(seed), seed, tmp_path / str(seed)))
    prompts, llm = random_prompts([70]) * 2, LLM(base, device="cpu", max_loras=1, **LOOPS["as on a GPU"])
    expected = generate(LLM(base, device="cpu"), prompts, loras, LONG)
    assert answers(generate(llm, prompts, loras, LONG)) == answers(expected)
    assert llm.engine.scheduler.preemptions


@pytest.mark.parametrize("drafts", ["ngram", "model"])
def test_draft_tokens_change_no_answer(tiny, llm, loras, drafts):
    config = {"num_speculative_tokens": 3, **({"method": "ngram"} if drafts == "ngram" else {"model": str(tiny)})}
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=2, ignore_eos=True, allowed_token_ids=[5, 6, 7])
    speculating, prompts, chosen = LLM(tiny, speculative_config=config), [[5, 6, 7, 7, 6] * 4] * 3, [*loras[:2], None]
    assert answers(generate(speculating, prompts, chosen, params)) == answers(generate(llm, prompts, chosen, params))
    assert drafts == "model" or speculating.engine.speculator.accepted  # a draft model is used only if it is faster


def test_the_logprobs_of_a_prompt_are_the_adapters(llm, adapted):
    import torch

    (lora, reference), (prompt,) = next(iter(adapted.items())), random_prompts([40])
    (result,) = generate(llm, [prompt], lora, SamplingParams(max_tokens=0, prompt_logprobs=0))
    expected = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
    for row, token, reported in zip(expected, prompt[1:], result.prompt_logprobs[1:], strict=False):
        assert reported[token].logprob == pytest.approx(row[token].item(), abs=2e-4)


def test_a_step_without_an_adapter_runs_no_lora_operation(tiny, loras, monkeypatch):
    llm = LLM(tiny, device="cpu", kernels="reference", enable_lora=True)
    generate(llm, [[3, 4]], loras[0])
    monkeypatch.setattr(llm.engine._runner.kernels, "add_lora", None)
    assert len(generate(llm, [[3, 4]], None)[0].outputs[0].token_ids) == 12
    with pytest.raises(TypeError):
        generate(llm, [[3, 4]], loras[0])
