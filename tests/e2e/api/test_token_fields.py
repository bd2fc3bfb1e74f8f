"""vLLM's fields for a prompt's and an answer's tokens, streamed and not."""

import pytest

from tests.e2e.asking import answer, fitting, stream

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 6, "seed": 1}
TEXT = {"model": "tiny", "prompt": ["A river is", "One, two"], "max_tokens": 6, "seed": 1, "n": 2}
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}


def choices_of(chunks, index):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def test_a_chat_gives_its_ids_and_its_prompt(service, tokenizer):
    body = CHAT | IDS | {"n": 2, "logprobs": True, "return_prompt_text": True}
    whole, (first, *later) = answer(service, body), stream(service, body)
    assert whole["prompt_token_ids"] == service.http.post("/tokenize", json=CHAT).json()["tokens"]
    assert whole["prompt_text"] == tokenizer.decode(whole["prompt_token_ids"], skip_special_tokens=False)
    assert (first["prompt_token_ids"], first["prompt_text"]) == (whole["prompt_token_ids"], whole["prompt_text"])
    assert not any("prompt_token_ids" in chunk for chunk in later)
    for choice in whole["choices"]:
        ids = choice["token_ids"]
        assert (len(ids), tokenizer.decode(ids)) == (6, choice["message"]["content"])
        assert [one["token"] for one in choice["logprobs"]["content"]] == [f"token_id:{one}" for one in ids]
        assert [one for part in choices_of([first, *later], choice["index"]) for one in part["token_ids"]] == ids
    assert service.http.get(f"/v1/requests/{whole['id']}").json()["response"] == whole


def test_each_choice_of_a_completion_has_its_prompts_ids(service, tokenizer):
    body = TEXT | IDS | {"logprobs": True, "echo": True}
    whole, chunks = answer(service, body), stream(service, body)
    for choice in whole["choices"]:
        first, *later = choices_of(chunks, choice["index"])
        prompt, ids = tokenizer.encode(TEXT["prompt"][choice["index"] // 2]).ids, choice["token_ids"]
        assert choice["prompt_token_ids"] == first["prompt_token_ids"] == prompt
        assert (choice["text"], len(choice["prompt_logprobs"])) == (tokenizer.decode(ids), len(prompt))
        assert choice["logprobs"]["tokens"] == [f"token_id:{one}" for one in ids]
        assert [next(iter(top)) for top in choice["logprobs"]["top_logprobs"]] == choice["logprobs"]["tokens"]
        assert [one for part in (first, *later) for one in part["token_ids"]] == ids


def test_what_was_not_asked_for_is_null(service):
    chat, text = service.sdk.chat.completions.create(**CHAT), service.sdk.completions.create(**TEXT)
    assert (chat.prompt_logprobs, chat.prompt_token_ids, chat.prompt_text, chat.kv_transfer_params) == (None,) * 4
    assert (chat.choices[0].token_ids, chat.choices[0].message.reasoning) == (None, None)
    assert (text.choices[0].prompt_logprobs, text.choices[0].prompt_token_ids, text.choices[0].token_ids) == (None,) * 3
    usage = stream(service, CHAT, include_usage=True)[-1]
    assert chat.system_fingerprint == text.system_fingerprint == usage["system_fingerprint"]


@pytest.mark.parametrize(("side", "kept"), [(None, slice(-3, None)), ("right", slice(3))])
def test_a_prompt_is_truncated_when_its_caller_asks(service, tokenizer, side, kept):
    asked, text = {"truncate_prompt_tokens": 3, "truncation_side": side}, "One river. " * 100_000 + "The end"
    ids = tokenizer.encode(text[:50] + text[-50:]).ids[kept]
    echoed = answer(service, TEXT | asked | {"prompt": text, "echo": True, "max_tokens": 0, "return_token_ids": True})
    assert (echoed["choices"][0]["prompt_token_ids"], echoed["choices"][0]["text"]) == (ids, tokenizer.decode(ids))
    assert (
        answer(service, CHAT | asked | IDS)["prompt_token_ids"] == answer(service, CHAT | IDS)["prompt_token_ids"][kept]
    )
    refused = service.http.post("/v1/completions", json=TEXT | {"truncate_prompt_tokens": 2**30})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "truncate_prompt_tokens")


def test_settings_that_the_template_lacks_change_nothing_and_are_listed(service):
    whole = answer(service, CHAT | {"reasoning_effort": "medium", "verbosity": "low", "user": "me"})
    assert whole["choices"] == answer(service, CHAT)["choices"]
    ignored = service.http.get(f"/v1/requests/{whole['id']}").json()["ignored_fields"]
    assert ignored == ["user", "reasoning_effort", "verbosity"]


def test_the_tokenizer_is_described_to_a_caller_with_a_key(service):
    info = fitting("TokenizerInfo", service.http.get("/tokenizer_info").json())
    assert (info["eos_token"], bool(info["tokenizer_class"])) == ("<|im_end|>", True)
    assert "add_generation_prompt" in info["chat_template"]
    assert service.http.get("/tokenizer_info", params={"model": "other"}).status_code == 404
    assert service.client("sk-wrong").get("/tokenizer_info").status_code == 401
