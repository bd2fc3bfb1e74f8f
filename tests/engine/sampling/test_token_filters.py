"""`allowed_token_ids`, `bad_words` and `logprob_token_ids`."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine import InvalidRequest, SamplingParams, StructuredOutputsParams
from engine.grammar.token_filter import TokenFilter, TokenFilters, allows
from engine.grammar.vocabulary import Vocabulary
from engine.sampling.scores import score_named
from engine.types.messages import EngineRequest, Prompt
from tests.checkpoints import EOS, make_tokenizer
from tests.engine.driving import LOOPS, answers, cramped, drain, generate, load_reference, random_prompts
from tests.engine.driving import reference_logits as logits_of

TOKENIZER = make_tokenizer()
X, Z, SPACE = (TOKENIZER.encode(text).ids[0] for text in "xz ")
FEW = SamplingParams(seed=1, temperature=5, n=3, max_tokens=60, allowed_token_ids=[X, Z, SPACE])
CENSORED = replace(FEW, bad_words=["xzx", " zzz"], logprob_token_ids=[5, X])
KINDS = [
    FEW,
    CENSORED,
    replace(CENSORED, min_tokens=20, allowed_token_ids=[X, Z, SPACE, EOS], presence_penalty=1),
    replace(CENSORED, structured_outputs=StructuredOutputsParams(regex="[w-z]{40}")),
    SamplingParams(seed=2, max_tokens=60, logprobs=2),
]
PROMPTS = random_prompts([30, 5, 62, 31, 17])
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}}


def following(token_filter, answer, size):
    token_filter.narrow(mask := np.full(-(-size // 32), -1, np.int32), answer, 0)
    return {token for token in range(len(mask) * 32) if allows(mask, token)}


@pytest.mark.parametrize("seed", range(30))
def test_a_filter_forbids_exactly_the_tokens_that_complete_a_word(seed):
    chooser, tokens = random.Random(seed), [0, 31, 32, 63, 69]
    words = [chooser.choices(tokens, k=chooser.randint(1 + (i > 0), 4)) for i in range(chooser.randint(0, 30))]
    allowed = chooser.sample(tokens, chooser.choice([0, 4]))
    token_filter = TokenFilter(70, allowed, words)
    for length in range(30):
        answer = chooser.choices(tokens, k=length % 6)
        clean = {one for one in allowed or range(70) if not any([*answer, one][-len(w) :] == w for w in words)}
        assert following(token_filter, answer, 70) == clean


def test_answers_have_only_allowed_tokens_and_no_bad_word(llm):
    free, *censored = ([output.text for output in one] for one in answers(generate(llm, PROMPTS, KINDS))[:4])
    assert set("".join(free)) == set("xz ") and all("xzx" in text or "zzz" in text for text in free)
    assert all(len(text) >= 20 and not re.search("xzx|zzz|[^xz ]", text) for texts in censored for text in texts)
    assert all(re.fullmatch("[xz]{40}", text) for text in censored[2])


def test_a_word_is_forbidden_with_and_without_a_space_but_not_for_what_the_prompt_ends_with(llm):
    spaced, bare = TOKENIZER.encode(" three").ids, TOKENIZER.encode("three").ids
    assert len(spaced) == 1 < len(bare)
    params = SamplingParams(seed=0, temperature=9, n=8, max_tokens=99, allowed_token_ids=[*spaced, *bare])
    for words, found in [(None, True), (["three"], False)]:
        (outputs,) = answers(generate(llm, [[5]], replace(params, bad_words=words)))
        assert any(" three" in output.text for output in outputs) == found
        assert any(re.search(r"\Sthree", output.text) for output in outputs) == found
    only_z = SamplingParams(max_tokens=1, allowed_token_ids=[Z], bad_words=["xz"])
    assert generate(llm, [[X]], only_z)[0].outputs[0].text == "z"


def test_a_tokenizer_that_puts_a_space_first_still_has_the_bare_word_forbidden():
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "\n": 2, "▁a": 3}, [("▁", "a")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert following(TokenFilters(Vocabulary(tokenizer), 4).get(SamplingParams(bad_words=["a"])), [], 4) == {0, 2}
    with pytest.raises(InvalidRequest, match="no tokens"):
        TokenFilters(Vocabulary(Tokenizer(models.BPE())), 4).get(SamplingParams(bad_words=["a"]))


@pytest.mark.parametrize("settings", [LOOPS["as on a GPU"], NGRAM], ids=["overlapped", "speculating"])
def test_the_answer_is_the_same_under_preemption(tiny, llm, settings):
    crowded = cramped(tiny, tokens=192, **settings)
    assert answers(generate(crowded, PROMPTS, KINDS)) == answers(generate(llm, PROMPTS, KINDS))
    assert answers(generate(crowded, PROMPTS[:1], CENSORED)) == answers(generate(llm, PROMPTS[:1], CENSORED))
    assert crowded.engine.scheduler.preemptions and (settings is not NGRAM or crowded.engine.speculator.accepted)


def test_the_answer_is_the_same_when_it_is_resumed_anywhere(llm):
    params = replace(CENSORED, n=1, max_tokens=20)
    whole = generate(llm, [[5]], params)[0].outputs[0].token_ids
    for count in range(1, 20):
        llm.engine.add(EngineRequest("again", Prompt((5,)), params, resume=(tuple(whole[:count]),)))
        assert [delta.token_ids[0] for delta in drain(llm.engine)] == whole[count:]


@pytest.mark.parametrize("loop", ["plain", "as on a GPU"])
def test_settings_that_leave_no_token_fail_that_request_alone(tiny, loop):
    engine, digits = cramped(tiny, tokens=192, **LOOPS[loop]).engine, StructuredOutputsParams(regex="[0-9]+")
    failing = {
        "position 0 of the answer, given allowed_token_ids and min_tokens": {
            "allowed_token_ids": [EOS],
            "min_tokens": 1,
        },
        "position 2 of the answer, given allowed_token_ids and bad_words": {
            "allowed_token_ids": [X],
            "bad_words": ["xxx"],
        },
        "given allowed_token_ids and the grammar": {"allowed_token_ids": [X], "structured_outputs": digits},
        "given bad_words and the grammar": {"bad_words": list("0123456789"), "structured_outputs": digits},
    }
    for name, settings in {**failing, "fine": {"ignore_eos": True}}.items():
        engine.add(EngineRequest(name, Prompt((5,)), SamplingParams(**settings)))
    ends = {delta.request_id: delta for delta in drain(engine)}
    assert ends["fine"].finish_reason == "length"
    for name, settings in failing.items():
        assert name in ends[name].error and ends[name].error_param == next(iter(settings))


def test_named_tokens_have_the_models_own_logprobs_and_ranks(tiny, llm):
    named = [7, X, 7, *range(100, 130)]
    params = SamplingParams(max_tokens=3, allowed_token_ids=[X, Z], logprob_token_ids=named, logprobs=len(named))
    _, result, usual = generate(llm, PROMPTS[:3], [FEW, params, KINDS[-1]])
    (output,) = result.outputs
    rows = logits_of(load_reference(tiny), result, output).log_softmax(-1)
    for token, entries, row in zip(output.token_ids, output.logprobs, rows, strict=True):
        assert list(entries) == list(dict.fromkeys([token, *named]))
        assert [one.logprob for one in entries.values()] == pytest.approx(row[list(entries)].tolist(), abs=1e-3)
        assert [one.rank for one in entries.values()] == pytest.approx(
            [int((row > row[i]).sum()) + 1 for i in entries], abs=1
        )
    assert all(len(entries) in (2, 3) for entries in usual.outputs[0].logprobs)


def test_tied_tokens_share_a_rank():
    _, logprobs, ranks = score_named(torch.tensor([-2, -1, -2, -torch.inf, -3]), torch.tensor([3, 0, 1, 2, 4]))
    assert (logprobs.tolist(), ranks.tolist()) == ([-9999, -2, -1, -2, -3], [5, 2, 1, 2, 4])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("allowed_token_ids", [[], [-1], [1, 10**6], [1, True], [1.0], "1", [1] * (2**19 + 1)]),
        ("logprob_token_ids", [[-1], [10**6], [1] * 257]),
        ("bad_words", ["word", [""], [1], ["\ud800"], ["a" * 257], ["a"] * 2049, ["a" * 256] * 129]),
        ("thinking_token_budget", [-2, 0.5, True]),
        ("spaces_between_special_tokens", [0]),
    ],
)
def test_bad_values_are_refused_by_name(llm, name, values):
    for value in values:
        with pytest.raises(InvalidRequest) as caught:
            generate(llm, [[5]], SamplingParams(**{name: value}))
        assert caught.value.param == name
