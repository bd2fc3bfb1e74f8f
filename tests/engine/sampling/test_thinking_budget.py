import json
import re
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.types.messages import EngineRequest, Prompt, ReplyFormat
from tests.checkpoints import CHATML, EOS, make_checkpoint, make_tokenizer
from tests.engine.driving import LOOPS, answers, cramped, drain, generate
from tests.replies import DIGIT, record, thinking, tool

ADDED = ["<think>", "</think>"]
CHANNELS = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>"]
OPEN = make_tokenizer().get_vocab_size()
CLOSE = OPEN + 1
X, Z = (make_tokenizer().token_to_id(letter) for letter in "xz")
ASKED = [{"role": "user", "content": "?"}]
ENDLESS = SamplingParams(seed=0, temperature=5, max_tokens=40, allowed_token_ids=[X, Z])
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("thinker"), vocab_size=OPEN + 6, max_position_embeddings=1024)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(ADDED)
    tokenizer.add_special_tokens(CHANNELS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def thinker(folder):
    return LLM(folder)


def chat(llm, params, opening="<think>", **options):
    template = thinking(CHATML, opening)
    return llm.chat(ASKED, params, chat_template=template, use_tqdm=False, **{"parse_reply": True} | options)[0].outputs


def resumed(llm, prompt, params, tokens):
    llm.engine.add(EngineRequest("resumed", prompt, params, resume=(tuple(tokens),)))
    return [token for delta in drain(llm.engine) for token in delta.token_ids]


@pytest.mark.parametrize("parse_reply", [True, False])
@pytest.mark.parametrize(("opening", "budget", "place"), [("<think>", 0, 0), ("<think>", 7, 7), ("<think>\n", 7, 6)])
def test_the_thinking_that_a_prompt_opens_is_closed_once(thinker, opening, budget, place, parse_reply):
    params = replace(ENDLESS, n=2, thinking_token_budget=budget, min_tokens=30, bad_words=["</think>"])
    for output in chat(thinker, params, opening, parse_reply=parse_reply):
        assert [i for i, token in enumerate(output.token_ids) if token == CLOSE] == [place]
        assert len(output.reasoning) == place * parse_reply and len(output.token_ids) == 40


def test_the_thinking_that_a_model_opens_is_counted_from_there(thinker):
    params = SamplingParams(temperature=0, max_tokens=8, logit_bias={OPEN: 100}, thinking_token_budget=3)
    assert chat(thinker, params, "")[0].token_ids == [OPEN] * 4 + [CLOSE] + [OPEN] * 3
    assert generate(thinker, "Hello", params)[0].outputs[0].token_ids == [OPEN] * 4 + [CLOSE] + [OPEN] * 3


@pytest.mark.parametrize("prompt", ["Hello", "<think>Hm</think>", "What is <think>?<|im_end|>"])
def test_an_answer_with_no_thinking_is_unchanged(thinker, llm, prompt):
    for model in (thinker, llm):
        limited = generate(model, prompt, replace(ENDLESS, thinking_token_budget=0))
        assert answers(limited) == answers(generate(model, prompt, ENDLESS))


def test_delimiters_of_several_tokens_are_recognised_and_a_begun_one_is_finished(llm):
    opening, closing = (make_tokenizer().encode(text).ids for text in ADDED)
    prompt, params = Prompt((5,), reply=ReplyFormat(tuple(ADDED), False, "hermes")), replace(ENDLESS, max_tokens=30)
    params = replace(params, thinking_token_budget=4)
    assert resumed(llm, prompt, params, opening)[4 : 4 + len(closing)] == closing
    assert resumed(llm, prompt, params, [*opening, X, X, *closing[:2]])[: len(closing) - 2] == closing[2:]
    assert set(resumed(llm, prompt, params, [*opening, *closing])) == {X, Z}


def test_a_reply_in_channels_goes_on_to_its_answer(thinker):
    tokenizer, header = (
        Tokenizer.from_file(f"{thinker.engine.info.folder}/tokenizer.json"),
        "<|channel|>analysis<|message|>",
    )
    prompt = Prompt((5,), reply=ReplyFormat((header, "<|end|>"), False, "harmony"))
    params = replace(ENDLESS, max_tokens=60, thinking_token_budget=3)
    text = tokenizer.decode(resumed(thinker, prompt, params, tokenizer.encode(header).ids), skip_special_tokens=False)
    assert re.fullmatch("[xz]{3}" + re.escape("<|end|><|start|>assistant<|channel|>final<|message|>") + "[xz]+", text)


def test_a_schema_or_a_call_follows_the_closed_thinking(thinker):
    params = SamplingParams(seed=0, n=8, max_tokens=200, thinking_token_budget=9, logit_bias={CLOSE: -100})
    for output in chat(thinker, replace(params, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))):
        assert output.text in ("yes", "no") and output.token_ids[-1] == EOS
        assert 9 <= output.token_ids.index(CLOSE) <= 12 and "\ufffd" not in output.reasoning  # after a whole character
    tools = [tool("pick", record(value=DIGIT))]
    for output in chat(thinker, params, tools=tools, tool_choice="required", parallel_tool_calls=False):
        assert 9 <= output.token_ids.index(CLOSE) <= 12 and "value" in json.loads(output.tool_calls[0].arguments)


@pytest.mark.parametrize("settings", [LOOPS["as on a GPU"], NGRAM], ids=["overlapped", "speculating"])
def test_the_answer_is_the_same_under_preemption(folder, thinker, settings):
    crowded = cramped(folder, tokens=128, **settings)
    params = [replace(ENDLESS, thinking_token_budget=budget, temperature=budget % 2) for budget in range(0, 36, 3)]
    prompts = ["<think>"] * len(params)
    assert answers(generate(crowded, prompts, params)) == answers(generate(thinker, prompts, params))
    assert crowded.engine.scheduler.preemptions
    for one in params:
        assert answers(generate(crowded, "<think>", one)) == answers(generate(thinker, "<think>", one))
    assert settings is not NGRAM or crowded.engine.speculator.accepted


def test_the_answer_is_the_same_when_it_is_resumed_anywhere(llm):
    prompt = Prompt(tuple(make_tokenizer().encode("<think>").ids))
    params = replace(ENDLESS, max_tokens=16, thinking_token_budget=4)
    whole = resumed(llm, prompt, params, [])
    assert make_tokenizer().decode(whole[4:]).startswith("</think>")
    for count in range(1, 16):
        assert resumed(llm, prompt, params, whole[:count]) == whole[count:]
