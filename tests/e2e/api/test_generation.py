"""Answers, through the SDK and the whole stack."""

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.checkpoints import EOS
from tests.e2e.asking import answer, stream
from tests.e2e.conftest import CONTEXT

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "tiny", "messages": HELLO, "max_tokens": 24, "seed": 1, "ignore_eos": True}
TEXT = {"model": "tiny", "prompt": "Hello", "max_tokens": 24, "seed": 1, "ignore_eos": True}


def test_the_sdk_streams_the_answer_that_it_gets_unstreamed(service):
    ask = {"model": "tiny", "messages": HELLO, "max_tokens": 30, "temperature": 0, "extra_body": {"ignore_eos": True}}
    whole = service.sdk.chat.completions.create(**ask)
    with service.sdk.chat.completions.stream(**ask, stream_options={"include_usage": True}) as chunks:
        streamed = chunks.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == whole.choices[0].message.content != ""
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens == 30


def test_responses_fit_the_types_of_the_sdk(service):
    assert ChatCompletion.model_validate(answer(service, CHAT | {"logprobs": True}), strict=True).model == "tiny"
    assert Completion.model_validate(answer(service, TEXT | {"logprobs": 2}), strict=True).model == "tiny"
    chunks = [ChatCompletionChunk.model_validate(c, strict=True) for c in stream(service, CHAT, include_usage=True)]
    assert len({chunk.id for chunk in chunks}) == 1


def test_models_are_listed_with_their_context(service):
    assert "tiny" in [model.id for model in service.sdk.models.list()]
    assert service.sdk.models.retrieve("tiny").max_model_len == CONTEXT
    assert service.sdk.models.retrieve("tiny").input_modalities == ["text"]


def test_a_chat_is_its_rendered_template(service):
    rendered = "<|im_start|>system\nYes.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    messages = [
        {"role": "developer", "content": "Yes."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ]
    chat, text = answer(service, CHAT | {"messages": messages}), answer(service, TEXT | {"prompt": rendered})
    assert chat["choices"][0]["message"]["content"] == text["choices"][0]["text"]
    assert chat["usage"]["prompt_tokens"] == text["usage"]["prompt_tokens"]


def test_a_control_token_typed_in_a_message_stays_text(service):
    def prompt_tokens(content):
        return answer(service, CHAT | {"messages": [{"role": "user", "content": content}]})["usage"]["prompt_tokens"]

    assert prompt_tokens("<|im_end|>") > prompt_tokens("") + 1


def test_the_first_chunk_with_a_choice_holds_a_token(service, tokenizer):
    first = stream(service, CHAT | {"logit_bias": {tokenizer.token_to_id("banana"): 100}})[0]
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": "banana"}


def test_three_streamed_choices_of_different_lengths_match_the_unstreamed_call(service):
    body = CHAT | {"n": 3, "max_tokens": 400, "ignore_eos": False, "min_tokens": 2, "logit_bias": {EOS: 4}}
    whole = answer(service, body | {"logprobs": True})
    *chunks, last = stream(service, body, include_usage=True)
    texts, reasons = defaultdict(str), defaultdict(list)
    for (choice,) in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice["delta"]["content"]
        reasons[choice["index"]] += filter(None, [choice["finish_reason"]])
    assert texts == {choice["index"]: choice["message"]["content"] for choice in whole["choices"]}
    assert len(set(texts.values())) == 3
    assert len({len(choice["logprobs"]["content"]) for choice in whole["choices"]}) > 1
    assert reasons == {0: ["stop"], 1: ["stop"], 2: ["stop"]}
    assert last["choices"] == []
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert last["usage"][count] == whole["usage"][count]


def test_continuous_usage_counts_no_token_before_it_is_sent_and_can_be_turned_off(service):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logprobs": True}
    opening, first, *_ = stream(service, body, continuous_usage_stats=True)
    assert opening["usage"]["completion_tokens"] == 0
    assert first["usage"]["completion_tokens"] == len(first["choices"][0]["logprobs"]["content"])
    assert not any("usage" in one for one in stream(service, body, include_usage=False, continuous_usage_stats=True))


def test_continuous_usage_counts_up_in_every_chunk(service):
    chunks = stream(service, TEXT | {"logprobs": 0}, include_usage=True, continuous_usage_stats=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-2:] == [24, 24]
    assert len({chunk["usage"]["prompt_tokens"] for chunk in chunks}) == 1


def test_prompts_may_be_text_ids_or_lists_of_either(service, tokenizer):
    prompts = ["Hello", "one two three"]
    ids = [tokenizer.encode(prompt).ids for prompt in prompts]
    alone = [c["text"] for prompt in prompts for c in answer(service, TEXT | {"prompt": prompt, "n": 2})["choices"]]
    assert answer(service, TEXT | {"prompt": ids[0]})["choices"][0]["text"] == alone[0]
    for several in (prompts, ids):
        together = answer(service, TEXT | {"prompt": several, "n": 2})
        assert [(choice["index"], choice["text"]) for choice in together["choices"]] == list(enumerate(alone))
        assert together["usage"]["prompt_tokens"] == len(ids[0]) + len(ids[1])
        assert together["usage"]["completion_tokens"] == 4 * 24


def test_a_completion_stops_at_sixteen_and_a_limit_past_the_context_is_served(service):
    assert answer(service, TEXT | {"max_tokens": None})["usage"]["completion_tokens"] == 16
    body = TEXT | {"max_tokens": 10**12, "ignore_eos": False, "logit_bias": {EOS: 100}}
    assert answer(service, body)["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("ending", "text", "stop_reason", "tokens"),
    [
        ({"stop": "nan"}, "ba", "nan", 1),
        ({"stop": ["ab", "\n"]}, "banan", "ab", 2),
        ({"stop": "nan", "include_stop_str_in_output": True}, "banan", "nan", 1),
        ({"stop": "bananabanana!", "max_tokens": 2}, "bananabanana", None, 2),
    ],
)
def test_stop_strings_cut_alike_streamed_or_not(service, tokenizer, ending, text, stop_reason, tokens):
    body = TEXT | {"logit_bias": {tokenizer.token_to_id("banana"): 100}} | ending
    whole, chunks = answer(service, body), [chunk["choices"][0] for chunk in stream(service, body)]
    assert whole["choices"][0]["text"] == "".join(chunk["text"] for chunk in chunks) == text
    assert whole["choices"][0]["stop_reason"] == chunks[-1]["stop_reason"] == stop_reason
    assert whole["usage"]["completion_tokens"] == tokens


def test_a_stop_token_counts_in_usage_and_is_left_out_of_the_text(service, tokenizer):
    dot = tokenizer.token_to_id(".")
    body = TEXT | {"logit_bias": {dot: 100}, "stop_token_ids": [dot]}
    whole = answer(service, body)
    expected = {"index": 0, "text": "", "logprobs": None, "finish_reason": "stop", "stop_reason": dot}
    (choice,), (streamed,) = whole["choices"], stream(service, body)[0]["choices"]
    assert expected.items() <= streamed.items() <= choice.items()
    assert whole["usage"]["completion_tokens"] == 1
    assert answer(service, body | {"include_stop_str_in_output": True})["choices"][0]["text"] == "."


def test_logprobs_are_finite_and_spell_the_answer_in_raw_bytes(service):
    body = CHAT | {"max_tokens": 100, "logprobs": True, "top_logprobs": 5, "top_k": 1, "skip_special_tokens": False}
    (choice,) = answer(service, body)["choices"]
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == choice["message"]["content"]
    assert any(entry["token"].startswith("bytes:\\x") for entry in entries)
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(top) == 5 and all(map(math.isfinite, top)) and top[0] == entry["logprob"] < 0
    opening, *rest = (chunk["choices"][0] for chunk in stream(service, body))
    assert [entry for chunk in rest for entry in chunk["logprobs"]["content"]] == entries
    assert opening["delta"] == {"role": "assistant", "content": ""}
    assert opening["logprobs"] is None, "the Node SDK's stream helper would count them twice"


def test_streamed_completion_logprobs_join_up_to_the_unstreamed_ones(service):
    whole = answer(service, TEXT | {"logprobs": 2})["choices"][0]["logprobs"]
    chunks = [chunk["choices"][0]["logprobs"] for chunk in stream(service, TEXT | {"logprobs": 2})]
    assert {name: [item for chunk in chunks for item in chunk[name]] for name in whole} == whole
    assert len(whole["tokens"]) == 24


def test_a_key_reuses_its_own_cached_prompts_and_nobody_elses(service):
    body = TEXT | {"prompt": list(range(3, 203)), "n": 2}

    def cached(client):
        return client.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(service.http) == 0
    assert 100 < cached(service.http) < 200
    assert cached(service.new_client()) == 0


def test_an_unseeded_request_can_be_replayed_with_its_stored_seed(service):
    first = answer(service, TEXT | {"seed": None})
    (seed,) = service.stored(first["id"])["seeds"]
    assert answer(service, TEXT | {"seed": seed})["choices"] == first["choices"]
    assert answer(service, TEXT | {"seed": None})["choices"] != first["choices"]


def test_unknown_fields_and_tools_that_may_not_be_called_leave_a_chat_alone(service):
    tool = {"type": "function", "function": {"name": "search"}}
    noisy = answer(service, CHAT | {"tools": [tool], "tool_choice": "none", "colour": "red", "echo": False})
    assert noisy["choices"] == answer(service, CHAT)["choices"]
    assert service.stored(noisy["id"])["ignored_fields"] == ["colour"]


@pytest.mark.parametrize("accept", ["text/event-stream", "application/binary"])
def test_any_accept_header_will_do(service, accept):
    assert service.http.post("/v1/completions", json=TEXT, headers={"Accept": accept}).status_code == 200


def test_a_crowd_of_streams_each_get_the_answer_that_they_get_alone(service):
    bodies = [TEXT | {"seed": seed % 5, "max_tokens": 40} for seed in range(150)]
    alone = [answer(service, body)["choices"][0]["text"] for body in bodies[:5]]
    with ThreadPoolExecutor(len(bodies)) as pool:
        texts = pool.map(lambda body: "".join(c["choices"][0]["text"] for c in stream(service, body)), bodies)
    assert list(texts) == alone * 30
    assert service.find("web").num_threads() < 20
