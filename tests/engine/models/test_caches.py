"""Windows, recurrent states and longrope give the same answers however a sequence is chunked, preempted or cached."""

from dataclasses import replace

import pytest
import torch

from engine import LLM, EngineConfig, InvalidConfig, SamplingParams, UnsupportedModel
from engine.loader.preflight import preflight
from engine.speculation import draft_model, speculator
from tests.checkpoints import make_checkpoint
from tests.engine.driving import LOOPS, answers, cramped, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.families import FAMILIES
from tests.engine.speculation.test_draft_model import Clock, counts

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=5, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=0.9, seed=7, n=2)
(PREFIX,) = random_prompts([130], seed=1)
PROMPTS = [*random_prompts([28, 60, 186]), *(PREFIX + own for own in random_prompts([1, 26]))]
PARAMS = [GREEDY, GREEDY, GREEDY, GREEDY, SEEDED]
ALONE = {"enable_prefix_caching": False, "max_num_seqs": 1}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
TRAINED = 96
LONGROPE = {
    "pad_token_id": 0,
    "original_max_position_embeddings": TRAINED,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [*range(2, 10)]},
}
CONFIGS = FAMILIES | {"longrope": ("phi3", LONGROPE)}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def get(name):
        if name not in folders:
            folders[name] = make_checkpoint(tmp_path_factory.mktemp("model"), CONFIGS[name][0], **CONFIGS[name][1])
        return folders[name]

    return get


@pytest.mark.parametrize("name", FAMILIES)
def test_answers_are_right_and_the_same_alone_preempted_in_a_crowd_and_warm(folder_of, name):
    alone = answers(generate(LLM(folder := folder_of(name), **ALONE), PROMPTS, PARAMS))
    tight = cramped(folder, tokens=288, max_num_batched_tokens=37, **LOOPS["as on a GPU"])
    assert answers(preempted := generate(tight, PROMPTS, PARAMS)) == alone
    assert tight.engine.scheduler.preemptions and not tight.engine.scheduler.cache.usage
    assert worst_logprob_error(load_reference(folder), preempted) < 2e-4
    assert answers(generate(llm := LLM(folder), PROMPTS, PARAMS)) == alone
    assert answers(warm := generate(llm, PROMPTS, PARAMS)) == alone
    assert all(len(one.prompt_token_ids) - one.num_cached_tokens <= 52 for one in warm)


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
@pytest.mark.parametrize("loop", ["plain", "as on a GPU"])
def test_a_next_turn_reuses_the_last_answer_or_else_the_last_prompt(folder_of, name, loop):
    llm = LLM(folder_of(name), **LOOPS[loop])
    (first,) = generate(llm, PREFIX, replace(GREEDY, max_tokens=70))
    turns = [PREFIX + first.outputs[0].token_ids + [7] * 9, PREFIX[:-4] + [7] * 50]
    results = generate(llm, turns, GREEDY)
    assert [one.num_cached_tokens for one in results] == [192, 96]
    assert answers(results) == answers(generate(LLM(folder_of(name), **ALONE), turns, GREEDY))


@pytest.mark.parametrize(
    ("name", "draft"), [("gemma3", None), ("gemma4", "gemma4"), ("phi3", "phi3"), ("longrope", "longrope")]
)
def test_draft_tokens_change_nothing_in_the_least_cache(folder_of, name, draft, monkeypatch):
    settings, params = {"model": str(folder_of(draft))} if draft else NGRAM, replace(GREEDY, max_tokens=80)
    llm = cramped(folder_of(name), tokens=352, max_num_batched_tokens=12, speculative_config=settings)
    if draft:
        (clock := Clock()).watch(llm)
        for module in (draft_model, speculator):
            monkeypatch.setattr(module, "time", clock)
    expected = answers(generate(LLM(folder_of(name)), PROMPTS, params))
    assert answers(generate(llm, PROMPTS, params)) == expected
    accepted, drafted = counts(llm)
    assert accepted > (0.95 * drafted if draft else 0) and drafted > 50


def test_a_recurrent_model_is_refused_as_a_target_or_a_draft_model_before_its_weights_are_needed(folder_of, tiny):
    hybrid = str(folder_of("qwen3.5"))
    with pytest.raises(InvalidConfig, match=r"speculative_config must be unset.*recurrent"):
        preflight(EngineConfig(model=hybrid, speculative_config=NGRAM))
    with pytest.raises(UnsupportedModel, match=r"speculative_config's draft model.*recurrent"):
        preflight(EngineConfig(model=str(tiny), speculative_config={"model": hybrid}))


def test_longrope_takes_the_long_factors_for_all_tokens_once_a_sequence_passes_the_trained_length(folder_of):
    folder, params = folder_of("longrope"), replace(GREEDY, max_tokens=6)
    prompts = [PREFIX[:length] for length in (70, TRAINED - 5, TRAINED - 3, TRAINED, TRAINED + 1, 130)]
    reference, results = load_reference(folder), generate(llm := LLM(folder), prompts, params)
    assert llm.engine.info.max_model_len == 512
    for prompt, (output,) in zip(prompts, answers(results), strict=True):
        for count, reported in enumerate(output.logprobs):
            with torch.no_grad():
                expected = reference(torch.tensor([prompt + output.token_ids[:count]])).logits[0, -1].log_softmax(-1)
            assert all(abs(expected[token] - entry.logprob) < 2e-4 for token, entry in reported.items())
    tight = cramped(folder, tokens=160, max_num_batched_tokens=37, **LOOPS["as on a GPU"])
    for other in (llm, tight, LLM(folder, **ALONE)):
        assert answers(generate(other, prompts, params)) == answers(results)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_tritons_kernels_follow_moving_windows_and_start_from_checkpoints(folder_of, name, monkeypatch):
    from tests.engine.kernels.interpreting import interpreted  # Triton is installed only on Linux

    monkeypatch.setattr("engine.loader.startup.open_device", interpreted(torch.float32))
    llm = LLM(folder_of(name), max_num_batched_tokens=40, kv_cache_memory_bytes=2**20, **LOOPS["as on a GPU"])
    cold, warm = (generate(llm, PREFIX[:94], replace(GREEDY, max_tokens=4))[0] for _ in range(2))
    assert warm.num_cached_tokens == 64 and worst_logprob_error(load_reference(folder_of(name)), [cold, warm]) < 2e-4
