"""How a response's body becomes a chat, and that its events don't depend on how its deltas were delivered."""

import json
import random
import tracemalloc
from copy import deepcopy

import msgspec
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from engine.types import CallPiece, InvalidRequest
from engine.validation import read_tools
from inference_site.common.errors import Failure
from inference_site.jobs.delivery.relay import STOPPING
from inference_site.jobs.delivery.steps import step_of
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import Candidate, ChoiceDelta, ChoiceOutput, Position
from inference_site.protocols.history import History
from inference_site.protocols.responses.input_items import input_items
from inference_site.protocols.responses.protocol import PROTOCOL, parse
from inference_site.protocols.responses.stream import ResponseStream

HELLO = {"role": "user", "content": "Hello"}
GET = {"type": "function", "name": "get", "parameters": {"type": "object"}}
SEARCH = {"type": "tool_search", "execution": "client"}
RUN = {"type": "custom", "name": "run"}
FILES = {"type": "namespace", "name": "files", "tools": [GET, GET | {"name": "put"}]}


def call(name="get", **fields):
    return {"type": "function_call", "call_id": "c", "name": name, "arguments": "{}", **fields}


def chat_call(name="get", arguments="{}"):
    return {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}


def said(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


def thought(text):
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def conversation(**body):
    return parse({"input": [HELLO]} | body).spec.conversation


@pytest.mark.parametrize(
    ("items", "turns"),
    [
        ([thought("Hm"), said("Look."), call(), call("put")], [("Hm", "Look.", [chat_call(), chat_call("put")])]),
        ([call(), said("Done.")], [(None, "Done.", [chat_call()])]),
        ([said("a"), call(), said("b"), said("c")], [(None, "abc", [chat_call()])]),
        ([said("One"), said("Two")], [(None, "One", None), (None, "Two", None)]),
        ([said("One"), thought("Hm"), said("Two")], [(None, "One", None), ("Hm", "Two", None)]),
        ([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}], [("Hm", "", None)]),
        ([{"type": "reasoning", "summary": [], "encrypted_content": "x"}, said("Hi")], [(None, "Hi", None)]),
        ([call(namespace="files")], [(None, "", [chat_call("files__get")])]),
        ([call(type="custom_tool_call", input="ls")], [(None, "", [chat_call(arguments='{"input": "ls"}')])]),
    ],
)
def test_an_assistants_items_become_its_turns(items, turns):
    _, *messages = conversation(input=[HELLO, *items]).messages
    assert [(one.get("reasoning"), one["content"], one.get("tool_calls")) for one in messages] == turns


def test_only_an_unfinished_last_message_is_continued():
    cases = [[said("a", status="incomplete")], [said("a", status="completed")], [said("a", status="incomplete"), HELLO]]
    assert [conversation(input=[HELLO, *items]).continue_final_message for items in cases] == [True, False, False]


def test_a_deferred_tool_is_hidden_until_a_search_has_loaded_it():
    def shown(tools, *items):
        return [tool["function"]["name"] for tool in conversation(tools=tools, input=[HELLO, *items]).tools]

    deferred = GET | {"defer_loading": True}
    assert shown([deferred]) == ["get"]
    assert shown([SEARCH, deferred]) == ["tool_search"]
    assert shown([SEARCH, deferred], {"type": "tool_search_output", "tools": [deferred]}) == ["tool_search", "get"]


def test_a_tool_that_items_bring_again_is_one_tool_with_its_latest_definition():
    found = [{"type": "tool_search_output", "tools": [GET | {"description": str(turn)}]} for turn in range(3000)]
    (tool,) = conversation(tools=[GET], input=[HELLO, *found]).tools
    assert tool["function"]["description"] == "2999"


def test_the_tools_that_items_brought_carry_over_to_later_responses(app_key):
    deferred, history = GET | {"defer_loading": True}, History(app_key.pk)
    items = [HELLO, {"type": "tool_search_output", "tools": [deferred]}, {"type": "additional_tools", "tools": [RUN]}]
    ask = {"tools": [SEARCH, deferred], "input": items}
    first = spec = parse(ask).spec
    for _ in range(2):
        (row := finished(ChoiceOutput([1], "a", finish_reason="stop"), key=app_key, spec=spec)).save()
        spec = parse(ask | {"input": "More", "previous_response_id": row.id}, history).spec
        assert [tool["function"]["name"] for tool in spec.conversation.tools] == ["tool_search", "get", "run"]
        assert spec.reply_fields["targets"] == first.reply_fields["targets"]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "namespace", "name": "files"}, ["files__get", "files__put"]),
        ({"type": "function", "name": "put"}, ["files__put"]),
        ({"type": "function", "name": "get"}, ["get"]),
        ({"type": "function", "name": "get", "namespace": "files"}, ["files__get"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [FILES, FILES]}, ["files__get", "files__put"]),
    ],
)
def test_a_choice_allows_the_tools_that_it_names_even_deferred_ones(choice, names):
    chat = conversation(tools=[SEARCH, GET | {"defer_loading": True}, FILES], tool_choice=choice)
    toolset = read_tools(chat.tools, chat.tool_choice)
    assert ([tool.name for tool in toolset.allowed], toolset.must_call) == (names, True)


def test_a_choice_that_names_a_large_namespace_many_times_takes_little_memory():
    large = FILES | {"tools": [GET | {"name": f"get{number}"} for number in range(200)]}
    choice = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "files"}] * 200}
    conversation(tools=[FILES])  # fills the caches of types
    tracemalloc.start()
    try:
        conversation(tools=[large], tool_choice=choice)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["run", "tool_search"])
def test_arguments_that_spell_half_a_character_are_given_as_they_were_written(name):
    arguments = r'{"input": "\ud83d"}'
    spec = parse({"tools": [RUN, SEARCH], "input": [HELLO, call(name, arguments=arguments)]}).spec
    row = finished(ChoiceOutput([1], calls=[CallPiece(0, name, arguments)], finish_reason="stop"), spec=spec)
    for items in (PROTOCOL.render(row).output, input_items(row)):
        assert arguments in json.loads(msgspec.json.encode(items[-1])).values()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [HELLO, 7]}, "input[1]"),
        ({"input": [HELLO, {"role": "user"}]}, "input[1].content"),
        ({"input": [{"role": "user", "content": ["a", {"type": "input_audio"}]}]}, "input[0].content[1]"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0].text"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [call(None)]}, "input[0].name"),
        ({"tools": [GET, {"type": "web_search"}]}, "tools[1].type"),
        ({"tools": [{"type": "tool_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [GET | {"name": "a b"}]}]}, "tools[0].tools[0].name"),
        ({"tools": [GET], "tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"tools": [GET], "tool_choice": {"type": "function", "name": "put"}}, "tool_choice"),
        ({"tools": [GET], "tool_choice": {"type": "allowed_tools", "tools": [GET] * 1025}}, "tool_choice.tools"),
        ({"tools": [{"type": "namespace", "name": "n" * 129, "tools": [GET]}]}, "tools[0].name"),
        ({"tools": [RUN | {"format": {"type": "grammar", "syntax": "regex"}}]}, "tools[0].format.definition"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "a lot"}}, "reasoning.effort"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True, "store": False}, "background"),
    ],
)
def test_a_mistake_is_refused_under_the_name_that_the_client_used(fields, param):
    with pytest.raises(InvalidRequest) as raised:
        parse({"input": "Hello"} | fields)
    assert raised.value.param == param


def test_references_cannot_bring_in_more_than_a_body_may_hold(app_key, settings):
    settings.MAX_TEXT_BYTES = 1000
    row = finished(ChoiceOutput([1], "a" * 400, finish_reason="stop"), key=app_key)
    row.save()
    reference, history = {"id": PROTOCOL.render(row).output[0].id}, History(app_key.pk)
    assert len(parse({"input": [reference] * 2}, history).spec.conversation.messages) == 2
    with pytest.raises(InvalidRequest, match="over 1000 bytes"):
        parse({"input": [reference] * 3}, history)


def test_a_reference_reads_the_answer_and_not_the_whole_conversation_behind_it(app_key):
    (row := finished(ChoiceOutput([1], "a", finish_reason="stop"), key=app_key)).save()
    with CaptureQueriesContext(connection) as queries:
        parse({"input": [{"id": PROTOCOL.render(row).output[0].id}]}, History(app_key.pk))
    assert ['"spec"' in query["sql"] for query in queries] == [False]


def finished(answer, spec=None, **fields):
    spec, now = spec or parse({"input": "Hello"}).spec, timezone.now()
    ended = {"status": Status.COMPLETED, "finished_at": now, "output": [answer], "finish_reason": answer.finish_reason}
    return Request(id=PROTOCOL.new_id(), kind=PROTOCOL.kind, spec=spec, stream=True, **ended | fields)


def random_deltas(chooser):
    """One for each token, as an engine makes them. Some add nothing, and some end one part and begin the next."""

    def piece():
        return chooser.choice(["", "a", "é😀", "two words"])

    deltas = [ChoiceOutput(reasoning=piece(), reasoning_tokens=1) for _ in range(chooser.randrange(4))]
    calls = 0
    for _ in range(chooser.randrange(1, 5)):
        if chooser.random() < 0.5:
            deltas += [ChoiceOutput(text=piece()) for _ in range(chooser.randrange(1, 4))]
            continue
        deltas.append(ChoiceOutput(text=piece(), calls=[CallPiece(calls, "get", piece())]))
        deltas += [ChoiceOutput(calls=[CallPiece(calls, None, piece())]) for _ in range(chooser.randrange(3))]
        calls += 1
    for token, delta in enumerate(deltas):
        delta.token_ids, delta.logprobs = [token], [Position(Candidate(b"t", -token), ())]
        delta.steps = [step_of(delta)]
    deltas[-1].finish_reason = chooser.choice(["stop", "length"])
    return deltas


def joined(deltas):
    whole = ChoiceOutput()
    for delta in deepcopy(deltas):
        whole.extend(delta)
    return whole


def encoded(row, deltas, after=-1, failure=None):
    stream = ResponseStream(row, after)
    data = stream.start(1) + b"".join(stream.add(ChoiceDelta(0, 0, delta), 1) for delta in deltas)
    data += stream.fail(failure) if failure else stream.end(row)
    return [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: ")]


@pytest.mark.parametrize("seed", range(200))
def test_events_are_the_same_however_the_deltas_were_merged_and_wherever_the_stream_resumes(seed):
    deltas = random_deltas(chooser := random.Random(seed))
    row = finished(whole := joined(deltas))
    live = encoded(row, deltas)
    first, last = sorted(chooser.choices(range(len(deltas)), k=2))
    merged = [joined(deltas[:first]), *deltas[first:last], whole.after(joined(deltas[:last]))]
    after = chooser.randrange(-1, len(live))
    assert encoded(row, merged, after) == live[after + 1 :]
    for kind, expected in (("output_text", whole.text), ("reasoning_text", whole.reasoning)):
        assert "".join(event["delta"] for event in live if event["type"] == f"response.{kind}.delta") == expected
    calls = [item["arguments"] for item in live[-1]["response"]["output"] if item["type"] == "function_call"]
    assert calls == [one.arguments for one in whole.calls]


def test_a_client_that_resumes_after_the_error_of_a_stopping_server_misses_no_event():
    deltas = random_deltas(random.Random(1))
    row = finished(joined(deltas))
    *before, error = encoded(row, deltas[:2], failure=Failure(503, STOPPING, "The server is stopping."))
    assert error["type"] == "error"
    assert before + encoded(row, deltas, error["sequence_number"]) == encoded(row, deltas)


def test_a_response_that_failed_resumes_from_any_event_and_always_tells_of_its_failure():
    deltas, failure = random_deltas(random.Random(1))[:-1], Failure(500, "generation_failed", "It failed.")
    row = finished(joined(deltas), status=Status.FAILED)
    live = encoded(row, deltas, failure=failure)
    for after in range(len(live)):
        assert encoded(row, deltas, after, failure) == live[after + 1 :]
    past_what_was_stored = encoded(row, [], 20, failure)
    assert [(one["type"], one["sequence_number"]) for one in past_what_was_stored] == [
        ("error", 21),
        ("response.failed", 22),
    ]
