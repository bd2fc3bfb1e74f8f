"""The fields that filter, force and score tokens, through the whole service."""

import re

import pytest

from tests.e2e.asking import answer, stream

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30, "seed": 1}
TEXT = {"model": "tiny", "prompt": "Hello", "max_tokens": 30, "seed": 1}


@pytest.fixture
def letters(tokenizer):
    return {"allowed_token_ids": tokenizer.encode("xz").ids, "temperature": 2}


def test_a_chat_is_filtered_and_lists_the_named_tokens_streamed_or_not(service, tokenizer, letters):
    named = {"logprobs": True, "top_logprobs": 5, "logprob_token_ids": tokenizer.encode("!z").ids}
    body = CHAT | letters | named | {"bad_words": ["xx", "zz"], "spaces_between_special_tokens": False, "priority": -3}
    (choice,) = answer(service, body)["choices"]
    assert choice["message"]["content"] in ("xz" * 15, "zx" * 15)
    for entry in choice["logprobs"]["content"]:
        assert [one["token"] for one in entry["top_logprobs"]] == list({"x": "x!z", "z": "z!"}[entry["token"]])
    scored = [chunk["choices"][0]["logprobs"] for chunk in stream(service, body)]
    assert [entry for one in scored if one for entry in one["content"]] == choice["logprobs"]["content"]


def test_a_completions_thinking_is_closed_and_a_model_that_does_not_think_is_unchanged(service, letters):
    body = TEXT | letters | {"prompt": "<think>", "thinking_token_budget": 4}
    assert re.fullmatch("[xz]{4}</think>[xz]+", answer(service, body)["choices"][0]["text"])
    assert answer(service, CHAT | {"thinking_token_budget": 0})["choices"] == answer(service, CHAT)["choices"]


def test_what_cannot_be_honoured_is_a_400_that_names_the_field(service, letters):
    for param, fields in [
        ("allowed_token_ids", letters | {"bad_words": ["x", "z"]}),
        ("allowed_token_ids", {"allowed_token_ids": [10**6]}),
        ("allowed_token_ids", {"allowed_token_ids": [1] * 3000, "prompt": ["a"] * 1000}),
        ("bad_words", {"bad_words": ["7"], "guided_regex": "7"}),
        ("bad_words", {"bad_words": [""]}),
        ("logprob_token_ids", {"logprob_token_ids": [1]}),
        ("logprob_token_ids", {"logprob_token_ids": [1], "logprobs": 0, "echo": True, "max_tokens": 0}),
        ("max_tokens", {"logprob_token_ids": list(range(256)), "logprobs": 0, "max_tokens": 5000}),
        ("thinking_token_budget", {"thinking_token_budget": -2}),
        ("priority", {"priority": 2**31}),
    ]:
        response = service.http.post("/v1/completions", json=TEXT | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
