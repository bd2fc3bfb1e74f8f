"""Outputs and logprobs are compared bit for bit."""

from dataclasses import replace

import pytest

from engine import LLM, SamplingParams
from engine.types.messages import EngineRequest, Prompt
from tests.checkpoints import make_checkpoint
from tests.engine.driving import LOOPS, answers, cramped, drain, generate, random_prompts

GREEDY = SamplingParams(temperature=0, max_tokens=40, logprobs=5, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=0.9, top_p=0.9, top_k=50, seed=7, n=2, logprobs=2)
PENALISED = replace(SEEDED, n=1, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5, min_tokens=9)
PREFIX = random_prompts([70], seed=1)[0]
PROMPTS = [*random_prompts([3, 60, 270]), *(PREFIX + own for own in random_prompts([1, 26, 40]))]
PARAMS = [GREEDY, SEEDED, PENALISED, SEEDED, PENALISED, GREEDY]


@pytest.fixture(scope="module", params=["tiny", "smollm2_folder"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def alone(folder):
    llm = LLM(folder, device="cpu", enable_prefix_caching=False, max_num_seqs=1)
    return answers(generate(llm, PROMPTS, PARAMS))


def test_in_a_crowd_and_then_with_a_warm_cache(folder, alone):
    llm = LLM(folder, device="cpu")
    assert answers(generate(llm, PROMPTS, PARAMS)) == alone
    warm = generate(llm, PROMPTS, PARAMS)
    assert [result.num_cached_tokens for result in warm] == [0, 32, 256, 64, 64, 96]
    assert answers(warm) == alone


@pytest.mark.parametrize("window", [None, 545])
def test_when_neighbours_read_more_or_less_of_a_long_prefix_together(tmp_path, window):
    folder = make_checkpoint(tmp_path, "mistral", max_position_embeddings=1024, sliding_window=window)
    (prefix,), kept = random_prompts([520], seed=2), [520, 520, 300, 520, 0, 520, 520, 520, 520, 250, 520]
    prompts = [prefix[:count] + own for count, own in zip(kept, random_prompts(range(1, 12)), strict=True)]
    alone = generate(LLM(folder, enable_prefix_caching=False, max_num_seqs=1), prompts, SEEDED)
    assert answers(generate(LLM(folder), prompts, SEEDED)) == answers(alone)


@pytest.mark.parametrize("loop", ["plain", "as on a GPU"])
def test_under_forced_preemption_in_small_chunks(folder, alone, loop):
    llm = cramped(folder, tokens=320, device="cpu", max_num_batched_tokens=37, **LOOPS[loop])
    assert answers(generate(llm, PROMPTS, PARAMS)) == alone
    assert llm.engine.scheduler.preemptions > 0


@pytest.mark.parametrize("delivered", [1, 17, 39])
def test_when_a_later_attempt_resumes_from_the_ids_that_were_delivered(llm, delivered):
    params = replace(PENALISED, n=3, stop=["e never", "\ufffd never"])
    request = EngineRequest("first", Prompt(tuple(PREFIX)), params)
    llm.engine.add(request)
    first = [replace(delta, cached_tokens=0) for delta in drain(llm.engine)]
    sent = [tuple(delta.token_ids[0] for delta in first if delta.index == index) for index in range(3)]
    llm.engine.add(replace(request, resume=(sent[0][:delivered], None, ())))
    second = [replace(delta, cached_tokens=0) for delta in drain(llm.engine)]
    for index, skipped in enumerate([delivered, 40, 0]):
        assert [d for d in second if d.index == index] == [d for d in first if d.index == index][skipped:]
