import random
from array import array
from dataclasses import replace

import pytest

from engine import LLM, InvalidConfig, SamplingParams, StructuredOutputsParams
from engine.speculation import ngram
from engine.types.config import EngineConfig
from engine.types.messages import EngineRequest, Prompt
from tests.engine.driving import PADDED, answers, cramped, drain, generate, random_prompts

NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, logprobs=2)
FEW_TOKENS = replace(GREEDY, temperature=1, seed=3, n=2, logit_bias={7: 14, 8: 12})  # so that drafts are often right
KINDS = [
    GREEDY,
    FEW_TOKENS,
    replace(FEW_TOKENS, frequency_penalty=0.1, repetition_penalty=1.2, prompt_logprobs=1),
    replace(FEW_TOKENS, min_tokens=30, stop_token_ids=[8]),
    replace(FEW_TOKENS, structured_outputs=StructuredOutputsParams(regex="(ab)+")),
]


@pytest.fixture(scope="module")
def speculative(tiny):
    return LLM(tiny, speculative_config=NGRAM)


@pytest.fixture
def foresight(monkeypatch):
    """Makes the drafts from a known answer."""

    def know(tokens):
        monkeypatch.setattr(ngram, "look_up", lambda seen, *lengths: array("i", tokens[len(seen) :][: lengths[-1]]))

    return know


@pytest.mark.parametrize(
    "settings", [{}, PADDED, {"max_num_batched_tokens": 7}], ids=["plain", "padded", "small steps"]
)
def test_speculation_changes_no_output_alone_or_under_preemption(tiny, llm, settings):
    prompts, crowded = (
        random_prompts([30, 5, 62, 31, 17]),
        cramped(tiny, tokens=192, speculative_config=NGRAM, **settings),
    )
    expected = answers(generate(llm, prompts, KINDS))
    assert answers(generate(crowded, prompts, KINDS)) == expected
    assert answers([generate(crowded, [p], kind)[0] for p, kind in zip(prompts, KINDS, strict=True)]) == expected
    engine = crowded.engine
    assert engine.scheduler.preemptions and 50 < engine.speculator.accepted < engine.speculator.drafted
    assert engine.scheduler.cache.usage == 0


@pytest.mark.parametrize("place", range(1, 12))
def test_an_end_in_the_middle_of_accepted_tokens_is_like_any_other(llm, speculative, foresight, place):
    free = SamplingParams(seed=1, temperature=2, max_tokens=20, logit_bias=dict.fromkeys(range(35, 90), 30))
    (whole,) = generate(llm, [[5]], free)[0].outputs
    foresight([5, *whole.token_ids])
    for ending in (
        {"stop_token_ids": [whole.token_ids[place]]},
        {"stop": whole.text[place:][:2]},
        {"max_tokens": place},
    ):
        assert answers(generate(speculative, [[5]], replace(free, **ending))) == answers(
            generate(llm, [[5]], replace(free, **ending))
        )


def steps_and_drafts(llm, count=1):
    engine, steps, before = llm.engine, 0, llm.engine.speculator.drafted
    for number in range(count):
        engine.add(EngineRequest(str(number), Prompt((5,)), GREEDY))
    while engine.has_work:
        steps += bool(engine.step())
    return steps, engine.speculator.drafted - before


def test_it_speeds_up_on_right_drafts_and_backs_off_on_wrong_ones_or_in_a_full_batch(llm, speculative, foresight):
    llm.engine.add(EngineRequest("", Prompt((5,)), GREEDY))
    right = [5, *(delta.token_ids[0] for delta in drain(llm.engine))]
    foresight(right)
    assert steps_and_drafts(speculative)[0] <= 14
    assert steps_and_drafts(speculative, 12) == (70, 0)
    foresight([token ^ 1 for token in right])
    assert steps_and_drafts(speculative)[1] <= 9


@pytest.mark.parametrize("seed", range(5))
def test_the_lookup_finds_the_latest_of_the_longest_matches(seed):
    chooser = random.Random(seed)
    for _ in range(300):  # these ids' bytes also match across their boundaries
        tokens = chooser.choices([0, 1, 256, 65536, 257], k=chooser.randint(1, 12))
        matches = [(n, end) for n in (2, 3) for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]]
        expected = (tokens[max(matches)[1] :] * 4)[:4] if matches else []
        assert list(ngram.look_up(array("i", tokens), 2, 3, 4)) == expected


@pytest.mark.parametrize(
    "given",
    [
        "ngram",
        {},
        {"method": "eagle"},
        {"method": "ngram", "model": "a/draft"},
        NGRAM | {"num_speculative_tokens": 0},
        NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 3},
        NGRAM | {"draft_tensor_parallel_size": 1},
    ],
    ids=str,
)
def test_other_speculation_is_refused(given):
    with pytest.raises(InvalidConfig) as refusal:
        EngineConfig(model="m", speculative_config=given)
    assert refusal.value.param == "speculative_config"
