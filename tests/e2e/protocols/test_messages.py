"""The Messages API, through Anthropic's SDK and the whole stack. The weights are random, so only grammars shape it."""

import json
import subprocess
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from tests.batch_files import ended, jsonl, submit
from tests.e2e.asking import fitting
from tests.e2e.browser import logged_in
from tests.e2e.service import anthropic_client, environment
from tests.replies import DIGIT, record

ROUTE = "/v1/messages"
PROMPT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}]}
ASK = PROMPT | {"max_tokens": 20}
ADD = {"name": "add", "description": "Adds.", "input_schema": record(a=DIGIT, b=DIGIT)}
ONE_CALL = {"tools": [ADD], "tool_choice": {"type": "tool", "name": "add"}, "max_tokens": 2000}
SEED = {"extra_body": {"seed": 1}}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]


@pytest.fixture
def client(service):
    with anthropic_client(service) as client:
        yield client


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens


def prompt_tokens(message):
    return (
        message.usage.input_tokens + message.usage.cache_read_input_tokens + message.usage.cache_creation_input_tokens
    )


def both_ways(client, body):
    response = client.messages.with_raw_response.create(**body, **SEED)
    whole = Message.model_validate(fitting("AnthropicMessage", response.http_response.json()), strict=True)
    assert response.request_id == whole.id
    with client.messages.stream(**body, **SEED) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole


def test_a_message_is_the_chats_answer_and_its_prompt_is_the_one_counted(service, client):
    message = both_ways(client, ASK | {"system": "Be brief."})
    messages = [{"role": "system", "content": "Be brief."}, *ASK["messages"]]
    chat = service.sdk.chat.completions.create(**ASK | {"messages": messages}, seed=1)
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    counted = client.beta.messages.count_tokens(**PROMPT, system="Be brief.")
    assert counted.input_tokens == prompt_tokens(message) == chat.usage.prompt_tokens
    word = next(one for one in message.content[0].text[3:] if one.isalpha())
    stopped = both_ways(client, ASK | {"system": "Be brief.", "stop_sequences": [word]})
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", word)
    assert stopped.content[0].text == message.content[0].text.partition(word)[0]


def test_a_prompt_that_is_too_long_is_counted_but_not_run(client):
    long = PROMPT | {"messages": [{"role": "user", "content": "§ " * 17000}]}
    [model] = client.models.list()
    assert (model.type, model.id, model.display_name, model.created_at.tzname()) == ("model", "tiny", "tiny", "UTC")
    assert client.messages.count_tokens(**long).input_tokens > model.max_input_tokens
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**long, max_tokens=1)


def test_the_first_event_already_tells_what_was_cached(client):
    body = PROMPT | {"messages": [{"role": "user", "content": "¶ " * 600}], "max_tokens": 1}
    usages = []
    for _ in range(2):
        first, *_, last, _ = client.messages.create(**body, stream=True)
        names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        usages.append([getattr(last.usage, name) for name in names])
        assert [getattr(first.message.usage, name) for name in names] == usages[-1]
    cold, warm = usages
    assert (
        sum(cold) == sum(warm) == client.messages.count_tokens(**PROMPT | {"messages": body["messages"]}).input_tokens
    )
    assert min(cold[1], warm[2]) > 1000 > max(cold[2], warm[1])


def test_the_sdk_parses_structured_output(client):
    assert client.messages.parse(**ASK | {"max_tokens": 500}, output_format=Pet).parsed_output.kind in ("cat", "dog")
    with client.messages.stream(**ASK | {"max_tokens": 500}, output_format=Pet) as stream:
        assert stream.get_final_message().parsed_output.kind in ("cat", "dog")


def test_thinking_keeps_to_its_budget_and_may_be_omitted_or_turned_off(client):
    body = ASK | ONE_CALL | {"thinking": {"type": "enabled", "budget_tokens": 8}}
    shown = both_ways(client, body)
    omitted = both_ways(client, body | {"thinking": body["thinking"] | {"display": "omitted"}})
    assert (
        [block.type for block in shown.content] == [block.type for block in omitted.content] == ["thinking", "tool_use"]
    )
    assert shown.content[0].thinking
    assert not omitted.content[0].thinking
    assert 0 < shown.usage.output_tokens_details.thinking_tokens <= 10
    off = client.messages.create(**body | {"thinking": {"type": "disabled"}})
    assert [block.type for block in off.content] == ["tool_use"]


def test_a_tool_loop_gives_the_model_the_result(service, client):
    asked = both_ways(client, ASK | ONE_CALL)
    [call] = asked.content
    assert (asked.stop_reason, call.name, call.input.keys()) == ("tool_use", "add", {"a", "b"})
    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "77"}]}
    body = ASK | {"tools": [ADD], "messages": [*ASK["messages"], asked.to_param(), answer]}
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": call.input}}]}
    messages = [*ASK["messages"], called, {"role": "tool", "tool_call_id": call.id, "content": "77"}]
    function = {"name": "add", "description": "Adds.", "parameters": ADD["input_schema"]}
    chat = ASK | {"messages": messages, "tools": [{"type": "function", "function": function}]}
    assert prompt_tokens(both_ways(client, body)) == service.http.post("/tokenize", json=chat).json()["count"]
    short = asked.usage.output_tokens - len(": 0}}\n</tool_call>")
    cut = client.messages.create(**ASK | ONE_CALL | {"max_tokens": short}, **SEED)
    assert (cut.stop_reason, cut.content[0].name, cut.content[0].input) == ("max_tokens", "add", {})


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_continues_a_thread_and_replays_one_that_is_lost(service, client, stream):
    @anthropic.beta_tool
    def paint(colour: Literal["red", "green"]) -> str:
        """Paints."""
        if len(seen) == 2:
            service.http.delete(f"/v1/requests/{seen[-1].id}")
        return f"It is {colour}."

    seen, settings = [], {"system": "Be brief.", "tool_choice": {"type": "tool", "name": "paint"}, "max_tokens": 500}
    runner = client.beta.messages.tool_runner(**ASK | settings, tools=[paint], stream=stream, max_iterations=4)
    for reply in runner:
        seen.append(reply.get_final_message() if stream else reply)
    first, _, replayed, last = seen
    assert service.stored(first.id)["request"]["thread"] == service.stored(replayed.id)["request"]["thread"]
    sent = service.stored(last.id)["request"]
    assert (sent["thread"]["previous_message_id"], len(sent["messages"]), "tools" in sent) == (replayed.id, 1, False)
    whole = service.stored(replayed.id)["request"]
    whole["messages"] += [
        {"role": "assistant", "content": [one.to_dict() for one in replayed.content]},
        *sent["messages"],
    ]
    assert service.http.post(f"{ROUTE}/count_tokens", json=whole).json() == {"input_tokens": prompt_tokens(last)}


def test_a_stream_that_fails_ends_with_anthropics_error(service, client):
    stream = client.messages.create(**ASK | {"max_tokens": 30000}, stream=True, extra_body={"min_tokens": 30000})
    message = next(stream).message
    stored = service.http.post(f"/v1/requests/{message.id}/cancel").json()
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(stream)
    assert (caught.value.type, caught.value.error_code) == ("invalid_request_error", "request_cancelled")
    assert fitting("RequestObject", stored)["response"]["stop_reason"] is None


def test_the_console_finds_shows_and_repeats_a_message(service, client):
    message = client.messages.create(**ASK | {"messages": [{"role": "user", "content": "A needle"}]})
    base = f"{service.url}/admin/jobs/request/"
    with logged_in(service) as context:
        for wanted in ("a needle", message.id):
            assert message.id in context.request.get(base, params={"q": wanted}).text().partition("<tbody")[2]
        command = context.request.get(f"{base}{message.id}/curl/").text()
        page = context.new_page()
        page.goto(f"{base}{message.id}/change/")
        page.get_by_role("button", name="Replay").click()
        page.wait_for_url("**/beside/**")
        replayed = page.url.split("/")[-2]
    env = environment(INFERENCE_API_KEY=client.api_key, no_proxy="127.0.0.1")
    again = json.loads(subprocess.run(["sh", "-c", command], env=env, capture_output=True, check=True).stdout)
    assert again["content"][0]["text"] == message.content[0].text
    assert replayed.startswith("msg_")


def test_a_batch_takes_messages(service, client):
    rows = [ASK | {"seed": 1}, ASK | {"tools": [{"type": "bash_20250124", "name": "bash"}]}]
    batch = ended(service.sdk, submit(service.sdk, jsonl(rows, ROUTE), ROUTE))
    good, bad = (json.loads(service.sdk.files.content(one).text) for one in (batch.output_file_id, batch.error_file_id))
    assert good["response"]["body"]["content"][0]["text"] == client.messages.create(**ASK, **SEED).content[0].text
    assert "'bash_20250124' is not supported" in fitting("AnthropicError", bad["response"]["body"])["error"]["message"]
