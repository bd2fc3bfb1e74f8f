"""Several conversations in one request, as vLLM takes them."""

import pytest

from tests.e2e.asking import answer, fitting

ROUTE = "/v1/chat/completions/batch"
ASKED = {"model": "tiny", "max_tokens": 5, "seed": 1, "logprobs": True, "return_token_ids": True}
HELLO = [{"role": "user", "content": "Hello"}]
PREFILLED = [[*HELLO, {"role": "assistant", "content": start}] for start in ("One", "A river is")]
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    "fields", [{}, {"n": 2}, {"echo": True, "continue_final_message": True}, {"guided_choice": ["yes", "no"]}]
)
def test_each_conversation_gets_the_answer_that_it_gets_alone(service, fields):
    body = fitting("BatchChatRequest", ASKED | fields | {"messages": PREFILLED})
    together = fitting("ChatCompletion", service.http.post(ROUTE, json=body).json())
    alone = [answer(service, body | {"messages": messages}) for messages in PREFILLED]
    choices = [choice for one in alone for choice in one["choices"]]
    assert together["choices"] == [choice | {"index": index} for index, choice in enumerate(choices)]
    assert together["usage"]["total_tokens"] == sum(one["usage"]["total_tokens"] for one in alone)
    stored = service.stored(together["id"])
    assert (stored["request"], stored["response"]) == (body, together)


def test_usage_tells_what_each_prompt_read_from_the_cache_and_added_to_it(service):
    chats = [[{"role": "user", "content": f"{start} river flows. " * 30}] for start in ("A", "One")]
    body = ASKED | {"messages": chats, "cache_salt": "several conversations"}
    cold, warm = (service.http.post(ROUTE, json=body).json()["usage"] for _ in range(2))
    added, read = cold["prompt_tokens_details"], warm["prompt_tokens_details"]
    assert added["cached_tokens"] == 0 and 0.8 * cold["prompt_tokens"] < read["cached_tokens"]
    assert read["cached_tokens"] + read["created_cache_tokens"] == added["created_cache_tokens"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"messages": bad}, "messages") for bad in (None, [], HELLO, [HELLO] * 1025, [HELLO * 5001] * 2)),
        ({"messages": [HELLO, []]}, "messages[1]"),
        ({"messages": [HELLO, [{"role": "user", "content": 7}]]}, "messages[1][0].content"),
        ({"messages": [HELLO, [{"role": "user", "content": [PICTURE]}]]}, "messages[1][0].content[0]"),
        ({"messages": [HELLO] * 9, "n": 128}, "n"),
        ({"messages": [HELLO] * 1000, "chat_template_kwargs": {"notes": "x" * 9000}}, "chat_template_kwargs"),
        ({"tools": [{"function": {"name": "f"}}]}, "tools"),
        ({"stream": True}, "stream"),
        ({"top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_a_mistake_is_refused_by_its_place(service, fields, param):
    refused = service.http.post(ROUTE, json=ASKED | {"messages": [HELLO]} | fields)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)
