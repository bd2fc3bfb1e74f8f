"""Structured output, tool calls and thinking, through the SDK and the whole stack. The weights are random, so only the
grammar makes an answer fit."""

import json
from contextlib import ExitStack
from itertools import chain
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.batch_files import CHAT as ROUTE
from tests.batch_files import choices, ended, jsonl, results, submit
from tests.checkpoints import EOS
from tests.e2e.asking import answer, fitting, stream
from tests.e2e.service import events, frozen
from tests.e2e.thinker import THINKING, favouring, thinker
from tests.replies import DIGIT, SCHEMAS, record, tool

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "tiny", "messages": HELLO, "max_tokens": 2000, "seed": 1}
TOOLS = [tool("add", record(a=DIGIT, b=DIGIT), strict=True), tool("paint", SCHEMAS["enum"], strict=True)]
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}


def following(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


class Home(pydantic.BaseModel):
    größe: Literal["klein", "groß"] | None
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    with thinker(tmp_path_factory.mktemp("thinker")) as service:
        yield service


def gist(choice):
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    assert message.get("reasoning") == message.get("reasoning_content")
    return message.get("reasoning"), message.get("content"), calls, choice["finish_reason"]


def joined(chunks):
    """As the SDK's stream helper joins them."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    return state.current_completion_snapshot.model_dump()["choices"]


def call_ids(given):
    return [call["id"] for choice in given for call in choice["message"].get("tool_calls") or ()]


def both_ways(service, body):
    whole, chunks = answer(service, body), stream(service, body)
    ChatCompletion.model_validate(whole, strict=True)
    assert list(map(gist, joined(chunks))) == list(map(gist, whole["choices"]))
    return whole


def test_the_sdk_parses_a_pydantic_model_streamed_or_not(service):
    home = service.sdk.chat.completions.parse(**CHAT, response_format=Home).choices[0].message.parsed
    with service.sdk.chat.completions.stream(**CHAT, response_format=Home) as helper:
        assert [event.parsed for event in helper if event.type == "content.done"] == [home]
    assert isinstance(home.pets[0], Pet)


def test_the_sdk_runs_a_tool_loop(service):
    messages, tools = list(HELLO), [openai.pydantic_function_tool(Pet, name="adopt")]
    for choice in ("required", {"type": "function", "function": {"name": "adopt"}}):
        ask = CHAT | ONE_CALL | {"messages": messages, "tools": tools, "tool_choice": choice}
        with service.sdk.chat.completions.stream(**ask) as helper:
            (done,) = (event for event in helper if event.type == "tool_calls.function.arguments.done")
            (turn,) = helper.get_final_completion().choices
        (call,) = turn.message.tool_calls
        assert (turn.finish_reason, turn.message.content, call.function.name) == ("tool_calls", None, "adopt")
        assert isinstance(done.parsed_arguments, Pet)
        messages += [turn.message, {"role": "tool", "tool_call_id": call.id, "content": "Adopted."}]
    ask = CHAT | {"messages": messages, "tools": tools, "logit_bias": {EOS: 100}}
    last = service.sdk.chat.completions.create(**ask)
    assert (last.choices[0].finish_reason, last.choices[0].message.tool_calls) == ("stop", None)
    tokens = service.http.post("/tokenize", json=service.stored(last.id)["request"]).json()
    prompt = service.http.post("/detokenize", json=tokens).json()["prompt"]
    assert tokens["count"] == last.usage.prompt_tokens
    assert (prompt.count("Adopted."), prompt.count("<tool_call>"), prompt.count(call.id)) == (2, 2, 1)


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        ({"response_format": {"type": "json_object"}, **favouring("}")}, {"{}"}),
        ({"structured_outputs": {"choice": ["ja", "größer"]}}, {"ja", "größer"}),
        ({"guided_regex": "[ab]!"}, {"a!", "b!"}),
        ({"guided_grammar": 'root ::= "x" ("1" | "2")'}, {"x1", "x2"}),
        ({"guided_json": record(a={"const": 1}), "guided_whitespace_pattern": "~", **favouring("~")}, {'{~"a"~:~1~}'}),
    ],
)
def test_each_spelling_of_a_structure_is_followed_in_chats_and_completions(service, structure, expected):
    assert both_ways(service, CHAT | structure)["choices"][0]["message"]["content"] in expected
    assert answer(service, {"model": "tiny", "prompt": "Hello"} | structure)["choices"][0]["text"] in expected


def test_a_tool_that_is_not_strict_is_called_whatever_its_schema(service):
    parts = {"tags": {"type": "array", "uniqueItems": True, "maxItems": 2, "items": {"type": "integer"}}}
    odd = tool("f", record(**parts, never={"type": "integer", "minimum": 2, "maximum": 1}))
    (choice,) = answer(service, CHAT | {"tools": [odd, odd], "tool_choice": odd, "max_tokens": 60})["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "f"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (following({"type": "array", "uniqueItems": True}), "response_format"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
        ({"tools": [*TOOLS, tool("f", record(x={"uniqueItems": True}), strict=True)]}, "tools[2].function.parameters"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_keyword_before_a_stream_starts(service, fields, param):
    response = service.http.post(ROUTE, json=CHAT | fields | {"stream": True})
    error = fitting("Error", response.json())["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(param) and "uniqueItems" in error["message"]


def test_a_model_that_chooses_to_call_makes_several_calls_with_ids_of_their_own(service):
    body = CHAT | {"tools": TOOLS, "n": 2, "max_tokens": 300} | favouring("<tool_call>")
    body["logit_bias"][str(EOS)] = -100
    chunks = stream(service, body)
    streamed, stored = joined(chunks), service.stored(chunks[0]["id"])["response"]["choices"]
    assert list(map(gist, streamed)) == list(map(gist, stored))
    assert call_ids(streamed) == call_ids(stored) and len(set(call_ids(stored))) == len(call_ids(stored)) > 3
    for name, arguments in gist(stored[0])[2][:-1]:
        jsonschema.validate(json.loads(arguments), TOOLS[name == "paint"]["function"]["parameters"])


def test_a_limit_inside_a_call_is_length_and_the_same_streamed_or_not(service):
    whole = both_ways(service, CHAT | ONE_CALL)
    _, _, [(name, arguments)], _ = gist(whole["choices"][0])
    cut = [gist(both_ways(service, CHAT | ONE_CALL | {"max_tokens": limit})["choices"][0]) for limit in (3, 33)]
    assert cut[0] == (None, "", [], "length")
    _, content, [(begun, part)], reason = cut[1]
    assert (content, begun, reason) == (None, name, "length")
    assert arguments.startswith(part) and part != arguments


def test_thinking_is_set_apart_and_counted_and_a_schema_applies_after_it(service):
    body = CHAT | THINKING | following(SCHEMAS["bounds"]) | {"logprobs": True}
    whole = both_ways(service, body)
    reasoning, content, _, reason = gist(whole["choices"][0])
    jsonschema.validate(json.loads(content), SCHEMAS["bounds"])
    assert reasoning and reason == "stop"
    thought = [entry["token"] for entry in whole["choices"][0]["logprobs"]["content"]].index("</think>") + 1
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": thought}
    erased = stream(service, body | {"store": False}, include_usage=True)[-1]
    for usage in (erased["usage"], service.stored(erased["id"])["usage"]):
        assert usage["completion_tokens_details"] == {"reasoning_tokens": thought}


def test_rows_of_a_batch_think_call_and_are_refused_as_single_requests_are(service):
    bodies = [CHAT | THINKING | ONE_CALL, CHAT | following(SCHEMAS["flat"]), CHAT | following({"not": {}})]
    batch = ended(service.sdk, submit(service.sdk, jsonl(bodies, ROUTE), ROUTE))
    alone = [answer(service, body) for body in bodies[:2]]
    rows, (refused,) = results(service.sdk, batch.output_file_id), results(service.sdk, batch.error_file_id)
    assert [gist(choices(row)[0]) for row in rows] == [gist(one["choices"][0]) for one in alone]
    assert refused["response"]["body"]["error"]["param"] == "response_format"
    thought = alone[0]["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert batch.usage.output_tokens_details.reasoning_tokens == thought > 0


def test_a_final_message_is_continued_and_can_be_echoed(service):
    body = CHAT | {"messages": [*HELLO, {"role": "assistant", "content": "Yes"}], "continue_final_message": True}
    body |= {"max_tokens": 8, "ignore_eos": True}
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nYes"
    raw = answer(service, {"model": "tiny", "prompt": prompt, "max_tokens": 8, "ignore_eos": True, "seed": 1})
    assert gist(both_ways(service, body)["choices"][0])[1] == raw["choices"][0]["text"]
    assert gist(both_ways(service, body | {"echo": True})["choices"][0])[1] == "Yes" + raw["choices"][0]["text"]


def test_streams_inside_a_schema_and_inside_a_call_outlive_their_engine(service):
    schema = record(digits={"type": "string", "pattern": "^[0-9]{1500}$"})
    long = CHAT | THINKING | {"max_tokens": None}
    bodies = [long | following(schema), long | ONE_CALL | {"tools": [tool("dial", schema)]}]
    engine, received = service.find("engine", "tiny"), []
    with ExitStack() as stack:
        with frozen(engine):  # so that they begin together
            opened = [
                stack.enter_context(service.http.stream("POST", ROUTE, json=b | {"stream": True})) for b in bodies
            ]
        for chunks in map(events, opened):
            received.append((begun := [], chunks))
            while not any(chunk["choices"][0]["delta"].keys() & {"content", "tool_calls"} for chunk in begun[-1:]):
                begun.append(next(chunks))
        engine.kill()
        received = [list(chain(*parts)) for parts in received]
    for body, (*chunks, done) in zip(bodies, received, strict=True):
        stored, (choice,) = service.stored(chunks[0]["id"]), joined(chunks)
        assert (done, stored["attempts"] > 1) == ("[DONE]", True)
        reasoning, content, calls, _ = gist(choice)
        jsonschema.validate(json.loads(content or calls[0][1]), schema)
        calm = answer(service, body)
        assert reasoning and gist(choice) == gist(calm["choices"][0]) == gist(stored["response"]["choices"][0])
        assert call_ids([choice]) == call_ids(stored["response"]["choices"])
        assert stored["usage"]["completion_tokens_details"] == calm["usage"]["completion_tokens_details"]


def test_an_effort_turns_thinking_on_and_hidden_thinking_leaves_no_trace(service):
    body = CHAT | THINKING | following(DIGIT) | {"return_token_ids": True, "logprobs": True}
    (shown,) = answer(service, body)["choices"]
    body |= {"chat_template_kwargs": None, "reasoning_effort": "low", "include_reasoning": False}
    whole, chunks = answer(service, body), stream(service, body)
    thought, (hidden,) = whole["usage"]["completion_tokens_details"]["reasoning_tokens"], whole["choices"]
    assert gist(hidden) == gist(joined(chunks)[0]) == (None, *gist(shown)[1:])
    assert thought > 0
    streamed = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert hidden["token_ids"] == streamed == shown["token_ids"][thought:]
    assert hidden["logprobs"]["content"] == shown["logprobs"]["content"][thought:]
    assert service.http.get(f"/v1/requests/{whole['id']}").json()["ignored_fields"] == []
