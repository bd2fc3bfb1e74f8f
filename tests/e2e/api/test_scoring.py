"""A prompt's own tokens: scored, echoed, counted and spelled."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.asking import answer, fitting, stream
from tests.e2e.conftest import CONTEXT, ENDLESS
from tests.e2e.service import frozen, wait_for

PROMPT = "Hello, my name is 🙂 banana"
TEXT = {"model": "tiny", "prompt": PROMPT, "max_tokens": 3, "seed": 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def test_echoed_logprobs_are_those_that_generating_gave_though_the_prompt_is_now_cached(service, tokenizer):
    start, banana = list(range(10, 110)), tokenizer.token_to_id("banana")
    body = TEXT | {"prompt": start, "logprobs": 2, "logit_bias": {str(banana): 100}}
    generated = answer(service, body)["choices"][0]["logprobs"]
    scored = answer(service, body | {"prompt": [start + [banana] * 3, [5]], "echo": True, "max_tokens": 0})
    first, second = scored["choices"]
    assert first["text"] == tokenizer.decode(start + [banana] * 3)
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert first["logprobs"][name][100:] == generated[name]
    assert (first["logprobs"]["token_logprobs"][0], first["logprobs"]["top_logprobs"][0]) == (None, None)
    assert (second["logprobs"]["token_logprobs"], second["finish_reason"]) == ([None], "length")
    assert (scored["usage"]["prompt_tokens"], scored["usage"]["completion_tokens"]) == (104, 0)


@pytest.mark.parametrize("limit", [0, 3])
def test_every_choice_echoes_its_prompt_once_streamed_or_not(service, tokenizer, limit):
    bias = {str(tokenizer.token_to_id("banana")): 100}
    body = TEXT | {"echo": True, "logprobs": 1, "prompt_logprobs": 3, "n": 2, "max_tokens": limit, "logit_bias": bias}
    chunks = [chunk["choices"][0] for chunk in stream(service, body)]
    for whole in answer(service, body)["choices"]:
        first, *rest = own = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
        logprobs = whole["logprobs"]
        assert "".join(chunk["text"] for chunk in own) == whole["text"] == PROMPT + "banana" * limit
        assert {name: [item for chunk in own for item in chunk["logprobs"][name]] for name in logprobs} == logprobs
        assert first["prompt_logprobs"] == whole["prompt_logprobs"] and all("prompt_logprobs" not in c for c in rest)
        assert len(logprobs["tokens"]) == len(tokenizer.encode(PROMPT).ids) + limit
        assert max(map(len, logprobs["top_logprobs"][1:])) == 2 < min(map(len, whole["prompt_logprobs"][1:]))
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert token.startswith("bytes:") or whole["text"].startswith(token, offset)


def test_a_chats_prompt_logprobs_are_keyed_by_the_ids_that_tokenize_gives(service):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 0, "prompt_logprobs": 0}
    scored, ids = answer(service, body)["prompt_logprobs"], service.http.post("/tokenize", json=body).json()["tokens"]
    assert [entry and list(entry) for entry in scored] == [None, *([str(token)] for token in ids[1:])]
    assert stream(service, body)[0]["prompt_logprobs"] == scored
    echoed = answer(service, TEXT | {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0})["choices"][0]
    assert [one["logprob"] for entry in scored[1:] for one in entry.values()] == echoed["logprobs"]["token_logprobs"][
        1:
    ]


@pytest.mark.parametrize("text", ["", PROMPT + "<|im_end|>\0", "x" * (CONTEXT + 1)], ids=len)
def test_text_goes_to_the_tokenizers_ids_and_back(service, tokenizer, text):
    expected = tokenizer.encode(text)
    got = service.http.post("/tokenize", json={"model": "tiny", "prompt": text, "return_token_strs": True}).json()
    assert got == {
        "count": len(expected),
        "max_model_len": CONTEXT,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    back = service.http.post("/detokenize", json={"model": "tiny", "tokens": got["tokens"]})
    assert fitting("DetokenizeResponse", back.json()) == {"prompt": text}


@pytest.mark.parametrize(
    ("route", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "absent"}, 404, "model"),
        ("/tokenize", {"prompt": "x" * 20 * CONTEXT}, 400, "prompt"),
        (
            "/tokenize",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]},
            400,
            "messages[0].content[0]",
        ),
        ("/detokenize", {"tokens": "1"}, 400, "tokens"),
        ("/detokenize", {"tokens": [10**6]}, 400, "tokens"),
    ],
)
def test_a_bad_quick_call_is_refused_by_name(service, route, body, status, param):
    response = service.http.post(route, json={"model": "tiny"} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert service.client().post(route, json=body).status_code == 401


def test_quick_calls_are_answered_while_a_generation_stands_still(service):
    def tokenize(count):
        return service.http.post("/tokenize", json={"model": "tiny", "prompt": "~" * count}).json()["count"]

    with frozen(service.find("engine", "tiny")), ThreadPoolExecutor(20) as pool:
        held = service.http.post("/v1/completions", json=ENDLESS | {"background": True}).json()
        wait_for(lambda: service.stored(held["id"])["started_at"], "the generation's start")
        assert list(pool.map(tokenize, range(20))) == list(range(20))
        assert service.http.delete(f"/v1/requests/{held['id']}").status_code == 200
