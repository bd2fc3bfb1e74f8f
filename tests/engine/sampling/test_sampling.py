import shutil
from collections import Counter

import pytest
import torch

from engine import LLM, InvalidRequest, SamplingParams
from tests.checkpoints import EOS, edit_json
from tests.engine.driving import generate, load_reference, random_prompts, reference_logits, worst_logprob_error

PROMPT = random_prompts([40])[0]


@pytest.fixture(scope="module")
def reference(tiny):
    return load_reference(tiny)


def answer(llm, **settings):
    return generate(llm, PROMPT, SamplingParams(**settings))[0].outputs[0]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.4}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.3}, {"temperature": 2, "top_k": 9, "top_p": 0.6}],
    ids=str,
)
def test_tokens_are_drawn_from_the_models_filtered_distribution(llm, reference, settings):
    results = generate(llm, [PROMPT] * 32, [SamplingParams(n=128, seed=i, max_tokens=1, **settings) for i in range(32)])
    drawn = Counter(output.token_ids[0] for result in results for output in result.outputs)
    logits = reference_logits(reference, results[0], results[0].outputs[0])[0]
    chances, tokens = (logits / settings.get("temperature", 1)).softmax(0).sort(descending=True)
    chances = chances[chances >= settings.get("min_p", 0) * chances[0]][: settings.get("top_k")]
    chances = chances[(chances.cumsum(0) - chances) / chances.sum() < settings.get("top_p", 2)]
    expected = dict(zip(tokens.tolist(), (chances / chances.sum() * 4096).tolist(), strict=False))
    assert drawn.keys() <= expected.keys()
    assert all(abs(drawn[token] - mean) < 4.5 * mean**0.5 + 2 for token, mean in expected.items())


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"), [(1.5, 0, 0), (0.5, 0, 0), (1, -0.3, 0), (1, 0, 2), (0.7, 0.4, -1)]
)
@pytest.mark.parametrize("overlapped", [False, True])
def test_penalties_and_bias_follow_their_formulas(tiny, reference, repetition, frequency, presence, overlapped):
    bias = {17: 2.5, 40: -100}
    penalties = {"repetition_penalty": repetition, "frequency_penalty": frequency, "presence_penalty": presence}
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, logit_bias=bias, logprobs=3, **penalties)
    result = generate(LLM(tiny, device="cpu", async_scheduling=overlapped), PROMPT, params)[0]
    tokens = result.outputs[0].token_ids
    for step, logits in enumerate(reference_logits(reference, result, result.outputs[0])):
        logits[list(bias)] += torch.tensor(list(bias.values()))
        for token in {*PROMPT, *tokens[:step]}:
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        for token, count in Counter(tokens[:step]).items():
            logits[token] -= frequency * count + presence
        assert tokens[step] == logits.argmax()
    assert worst_logprob_error(reference, [result]) < 1e-4


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}], ids=str)
def test_sampling_narrowed_to_one_candidate_is_greedy_and_keeps_the_models_own_logprobs(llm, narrowing):
    narrowed = answer(llm, logprobs=5, **narrowing)
    assert narrowed == answer(llm, logprobs=5, temperature=0)
    assert all([entry.rank for entry in row.values()] == [1, 2, 3, 4, 5] for row in narrowed.logprobs)


def test_a_chosen_token_outside_the_top_is_reported_with_its_rank(llm, reference):
    result = generate(llm, PROMPT, SamplingParams(logit_bias={9: 100}, logprobs=0, max_tokens=1))[0]
    logits = reference_logits(reference, result, result.outputs[0])[0]
    ((token, entry),) = result.outputs[0].logprobs[0].items()
    assert (token, entry.rank) == (9, (logits >= logits[9]).sum())


def test_a_seed_repeats_and_other_seeds_choices_and_unseeded_requests_differ(llm):
    assert answer(llm, seed=-5) == answer(llm, seed=-5)
    settings = [SamplingParams(seed=seed, n=2, ignore_eos=True) for seed in (0, 1, None, None)]
    results = generate(llm, [PROMPT] * 4, settings)
    assert len({tuple(output.token_ids) for result in results for output in result.outputs}) == 8


@pytest.mark.parametrize("ending", [EOS, 50])
def test_min_tokens_holds_off_eos_and_stop_tokens(llm, ending):
    for minimum in (0, 1, 5):
        output = answer(llm, logit_bias={ending: 100}, stop_token_ids=[50], min_tokens=minimum, seed=0)
        assert (output.token_ids.index(ending), output.finish_reason) == (minimum, "stop")


def test_ignore_eos_runs_to_the_limit(llm):
    assert answer(llm, logit_bias={EOS: 100}, ignore_eos=True, min_tokens=2, max_tokens=4).token_ids == [EOS] * 4


def test_the_generation_config_gives_defaults_and_more_eos_ids(llm, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    defaults = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.4}
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, 50], **defaults)
    tuned = LLM(folder, device="cpu")
    assert answer(tuned, seed=1) == answer(llm, seed=1, **defaults) != answer(llm, seed=1)
    assert answer(tuned, seed=1, temperature=1, top_k=-1, repetition_penalty=1) == answer(llm, seed=1)
    ended = answer(tuned, logit_bias={50: 100})
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([50], "", "stop", None)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "n": [0, 129, 1.0, True, None],
        "temperature": [-1, float("nan"), float("inf"), "1", 10**400],
        "top_p": [-0.1, 1.1],
        "top_k": [-2, 2**31],
        "min_p": [2],
        "seed": [2**63, 0.5],
        "presence_penalty": [3],
        "frequency_penalty": [-3],
        "repetition_penalty": [0],
        "logit_bias": [{319: 1}, {-1: 1}, {"1": 1}, {1: 101}, [1]],
        "min_tokens": [-1, 17],
        "max_tokens": [-1],
        "stop": ["", [1], ["x"] * 65, "x" * 1025, 5],
        "stop_token_ids": [[319], [-1], 5],
        "logprobs": [2**20 + 1, -2, True],
        "ignore_eos": ["yes"],
    }.items(),
)
def test_a_setting_out_of_range_is_refused_by_name(llm, name, values):
    for value in values:
        with pytest.raises(InvalidRequest, match=name) as refusal:
            answer(llm, **{name: value})
        assert refusal.value.param == name
