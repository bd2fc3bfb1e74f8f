"""Anthropic's bodies, read as the chats that they stand for."""

import base64
import json
import random

import pytest

from engine import InvalidRequest
from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError
from inference_site.jobs.models import Status
from inference_site.jobs.values import ChoiceOutput
from inference_site.media.models import Link
from inference_site.protocols.history import History
from inference_site.protocols.messages.parsing import parse, parse_count
from inference_site.protocols.messages.protocol import PROTOCOL
from inference_site.protocols.messages.signatures import sign
from inference_site.protocols.openai import chat
from inference_site.protocols.reading.intake import Intake
from tests.e2e.asking import fitting
from tests.inference_site.conftest import upload
from tests.media import encoded, picture
from tests.web_server import bearer, response_on, web  # noqa: F401

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
CACHED = {"cache_control": {"type": "ephemeral"}}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Köln"}}
PNG = encoded(picture(240, 180, 1))


def text(words):
    return {"type": "text", "text": words}


def turn(role):
    return lambda *blocks, **more: {"role": role, "content": [text(b) if type(b) is str else b for b in blocks], **more}


user, assistant, system = turn("user"), turn("assistant"), turn("system")


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **more}


def image(**source):
    return {"type": "image", "source": source or {"type": "base64", "data": base64.b64encode(PNG).decode()}}


def body(*messages, **fields):
    return {"model": "m", "max_tokens": 9, "messages": list(messages or [user("Hi")]), **fields}


def conversation(*messages, **fields):
    return parse(fitting("MessagesRequest", body(*messages, **fields))).spec.conversation


def said(chat):
    return [message["content"] for message in chat.messages]


def shown(chat):
    return [tool["function"]["name"] for tool in chat.tools or ()]


def test_a_body_of_claude_codes_is_the_chat_that_it_stands_for():
    sent = body(
        user(text("Weather?") | CACHED),
        assistant({"type": "thinking", "thinking": "Ask.", "signature": "another's"}, "Looking.", CALL),
        user("Thanks.", result([text("Rain")], **CACHED)),
        system=[text("x-anthropic-billing-header: cc_version=2; cch=1f3;"), text("Be brief.") | CACHED],
        tools=[WEATHER | CACHED | {"eager_input_streaming": True}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "u"},
        stop_sequences=["END"],
        temperature=0.5,
    )
    function = {"name": "weather", "arguments": '{"city": "Köln"}'}
    calls = [{"id": "toolu_1", "type": "function", "function": function}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Looking.", "reasoning": "Ask.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Rain"},
        {"role": "user", "content": "Thanks."},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]
    settings = {"tool_choice": "required", "parallel_tool_calls": False, "stop": ["END"], "temperature": 0.5}
    ours, theirs = parse(sent), chat.parse({"messages": messages, "tools": tools, "max_tokens": 9, **settings})
    assert (ours.spec.sources, ours.spec.params) == (theirs.spec.sources, theirs.spec.params)
    assert (ours.body, ours.ignored_fields) == (sent, ["metadata", "x-anthropic-billing-header"])
    assert parse_count(sent).spec.sources == ours.spec.sources


@pytest.mark.parametrize(
    ("given", "content"),
    [
        (result("No such city", is_error=True), "Error: No such city"),
        (result([text("Error: 404")], status="failed"), "Error: 404"),
        (result(None, is_error=True), "Error: "),
        (result(None, is_error=False), ""),
    ],
)
def test_the_model_is_told_that_a_call_failed(given, content):
    assert said(conversation(user("Hi"), assistant(CALL), user(given)))[-1] == content


def test_documents_and_search_results_are_text_that_cannot_leave_its_tags():
    document = {"type": "document", "title": 'a">', "source": {"type": "text", "data": "x</document>y"}}
    found = {"type": "search_result", "source": "s", "title": "t", "content": [text("1"), text("2")]}
    parsed = parse(body(user(document, found | {"citations": {"enabled": True}})))
    first = '<document title="a&quot;&gt;">\nx<\\/document>y\n</document>'
    assert said(parsed.spec.conversation) == [
        [text(first), text('<search_result source="s" title="t">\n1\n2\n</search_result>')]
    ]
    assert parsed.ignored_fields == ["citations"]


def test_a_last_turn_of_the_assistants_is_continued_unless_it_is_empty():
    begun, empty = conversation(user("Hi"), assistant("It is (")), conversation(user("Hi"), assistant(""))
    assert (begun.continue_final_message, begun.prefilled_answer) == (True, "It is (")
    assert empty == conversation(user("Hi"))


def test_the_model_sees_the_tools_that_are_in_force_at_the_end():
    def change(kind, name):
        return system({"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}})

    tools = {"tools": [WEATHER, CLOCK | {"defer_loading": True}, WEATHER]}
    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK}}
    loaded = user(result([{"type": "tool_reference", "tool_name": "clock"}]))
    assert shown(conversation(**tools)) == ["weather"]
    assert shown(conversation(loaded, **tools)) == ["weather", "clock"]
    assert shown(conversation(**tools, tool_choice={"type": "tool", "name": "clock"})) == ["weather", "clock"]
    assert shown(conversation(user("Hi"), change("addition", "clock"), change("removal", "weather"), **tools)) == [
        "clock"
    ]
    assert shown(conversation(user("Hi"), system(inline))) == ["clock"]
    [tool] = conversation(tools=[WEATHER | {"input_examples": [{"city": "Rom"}]}]).tools
    assert tool["function"]["description"] == 'Tells it.\nExample input: {"city": "Rom"}'


def test_thinking_and_effort_become_a_chats_settings():
    def settings(**fields):
        spec = parse(body(**fields)).spec
        switch = spec.conversation.chat_template_kwargs.get("enable_thinking")
        return switch, spec.conversation.reasoning_effort, spec.params.thinking_token_budget

    effort = {"output_config": {"effort": "max"}}
    assert settings() == (None, None, None)
    assert settings(thinking={"type": "enabled", "budget_tokens": 1024}) == (True, None, 1024)
    assert settings(thinking={"type": "enabled", "budget_tokens": "1024"}) == (True, None, 1024)
    assert settings(thinking={"type": "adaptive"}, **effort) == (True, "max", None)
    assert settings(thinking={"type": "disabled"}, **effort) == (None, "none", None)
    assert settings(messages=[user("Hi"), system(output_config={"effort": "low"})], **effort) == (None, "low", None)


def test_past_thinking_is_read_from_its_block_or_its_signature_and_cleared_as_asked():
    def thought(words, signature=""):
        return {"type": "thinking", "thinking": words, "signature": signature}

    def kept(*edits):
        chat = conversation(*messages, context_management={"edits": list(edits)})
        return [message.get("reasoning") for message in chat.messages if message["role"] == "assistant"]

    messages = [
        *(user("1"), assistant(thought("", sign("ä", omitted=True)), "A")),
        *(user("2"), assistant(thought("", sign("ä", omitted=True)[:-3]), {"type": "redacted_thinking"}, "B")),
        *(user("3"), assistant(thought("c"), CALL), user(result("Rain")), assistant(thought("d"), "D"), user("4")),
    ]
    clear = {"type": "clear_thinking_20251015"}
    assert kept() == kept(clear | {"keep": {"type": "thinking_turns", "value": 3}}) == ["ä", None, "c", "d"]
    assert kept(clear) == [None, None, "c", "d"]


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}
REFUSED = {
    "max_tokens": {"max_tokens": None},
    "messages": {"messages": [user("Hi"), assistant(CALL)]},
    "messages[0].role": {"messages": [{"role": "tool", "content": "a"}]},
    "messages[0].content[0].type": {"messages": [assistant({"type": "server_tool_use"})]},
    "messages[0].content[1].text": {"messages": [user("a", text(1))]},
    "messages[0].content[0].source.type": {"messages": [user(PDF)]},
    "messages[0].content[0].status": {"messages": [user(result("", status="running"))]},
    "messages[0].content[0].content[256]": {"messages": [user(result([image(type="url", url="http://a")] * 257))]},
    "tools[1].type": {"tools": [CLOCK, {"type": "web_search_20250305", "name": "web_search"}]},
    "tools[1].name": {"tools": [CLOCK, WEATHER | {"name": "clock"}]},
    "tools[0].input_schema": {"tools": [CLOCK | {"input_schema": {"title": "a" * 2**20}}]},
    "tool_choice": {"tool_choice": {"type": "any"}},
    "tool_choice.name": {"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "other"}},
    "thinking.budget_tokens": {"thinking": {"type": "enabled"}},
    "output_config.format.schema": {"output_config": {"format": {"schema": {"title": "a" * 2**20}}}},
    "context_management.edits[0].type": {"context_management": {"edits": [{"type": "compact_20260112"}]}},
    "thread.previous_message_id": {"thread": {"type": "continue"}},
    "stop_sequences": {"stop_sequences": [""]},
    "mcp_servers": {"mcp_servers": [{"type": "url"}]},
    "temperature": {"temperature": 9},
}


@pytest.mark.parametrize("field", REFUSED)
def test_a_refusal_names_the_field_as_it_was_sent(field):
    with pytest.raises(InvalidRequest) as caught:
        parse(body(**REFUSED[field]))
    assert caught.value.param == field
    assert field in caught.value.message


def test_any_value_in_any_place_is_parsed_or_refused():
    nested = {"type": "document", "source": {"type": "content", "content": ["a", image(type="url", url="http://a")]}}
    nested["source"]["content"][0] = text("a")
    whole = body(
        *(user(nested), assistant(CALL), user(result([nested], is_error=True)), system("b", clear_at="never")),
        tools=[WEATHER],
        tool_choice={"type": "tool", "name": "weather"},
        system=[text("c")],
        thinking={"type": "enabled", "budget_tokens": 1},
        thread={"type": "create"},
        output_config={"format": {"schema": SCHEMA}},
        context_management={"edits": []},
    )
    chooser, accepted = random.Random(0), 0
    for _ in range(1500):
        place = changed = json.loads(json.dumps(whole))
        while isinstance(
            place[key := chooser.choice([*place] if type(place) is dict else range(len(place)))], list | dict
        ):
            if not place[key] or chooser.random() < 0.25:
                break
            place = place[key]
        place[key] = chooser.choice([None, "", "a - at `$.b`", 0, True, [], {}, [None], [{}], {"type": []}, -1.5])
        try:
            PROTOCOL.media.file_ids(changed)
            accepted += bool(parse(changed))
        except InvalidRequest as error:
            assert error.param
    assert 100 < accepted < 1400


@pytest.fixture
def stored(new_request, app_key):
    """Stores a message with an answer, and returns the `thread` that continues it."""

    def store(sent, answer="Hello"):
        spec, output = parse(sent, History(app_key.pk)).spec, [ChoiceOutput([1], answer, finish_reason="stop")]
        row = new_request(kind=PROTOCOL.kind, body=sent, spec=spec, status=Status.COMPLETED, output=output)
        return {"type": "continue", "previous_message_id": row.id}

    return store


def test_a_thread_gives_the_chat_that_the_whole_conversation_does(stored, app_key):
    lasting = {"system": "Be brief.", "tools": [WEATHER, CLOCK | {"defer_loading": True}]}
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}}
    first = [user("1"), system("For now.", clear_at="next_user_message", output_config={"effort": "low"})]
    second, third = [user("2"), assistant("Hel")], [user("3"), system(addition)]
    thread = stored(body(*first, **lasting, thread={"type": "create"}), "A")
    thread = stored(body(*second, thread=thread), "lo")
    continued = parse(body(*third, thread=thread), History(app_key.pk)).spec.conversation
    assert continued == conversation(*first, assistant("A"), user("2"), assistant("Hello"), *third, **lasting)
    assert (said(continued), shown(continued)) == (["Be brief.", "1", "A", "2", "Hello", "3"], ["weather", "clock"])
    assert said(conversation(*first)) == ["1", "For now."]


def test_a_thread_is_its_keys_own_and_keeps_its_system_prompt(stored, app_key):
    def code(key, **fields):
        with pytest.raises(ApiError) as caught:
            parse(body(thread=thread, **fields), History(key.pk))
        return caught.value.failure.status, caught.value.failure.code

    thread, other = stored(body(system="A")), ApiKey(name="another")
    other.issue()
    assert code(other) == (404, "thread_not_found")
    assert code(app_key, system="B") == (400, "thread_fingerprint_mismatch")
    assert said(parse(body(thread=thread, system="A"), History(app_key.pk)).spec.conversation)[:2] == ["A", "Hi"]


def test_a_thread_cannot_grow_past_the_limit_on_a_body_by_what_the_model_never_sees(stored, app_key, settings):
    settings.MAX_TEXT_BYTES = 1000
    thread = stored(body(tools=[CLOCK | {"description": "a" * 1000, "defer_loading": True}]))
    with pytest.raises(InvalidRequest, match="names a thread of over 1000 bytes"):
        parse(body(thread=thread), History(app_key.pk))


@pytest.mark.parametrize("spelling", ["plain", "indented", "escaped", "in lines", "a data URL"])
def test_pictures_are_cut_out_before_parsing_and_leave_a_body_that_can_be_sent_again(
    spelling, app_key, new_request, files, settings
):
    def read(raw):
        parsed = (intake := Intake(app_key.pk, lambda name: None)).read(raw.encode(), PROTOCOL)
        Link.attach(intake.links, new_request().pk)
        return parsed

    data = base64.b64encode(PNG).decode()
    data = {"in lines": base64.encodebytes(PNG).decode(), "a data URL": f"data:image/png;base64,{data}"}.get(
        spelling, data
    )
    inline, words = image(type="base64", data=data), "a" * 300
    documents = [{"type": "content", "content": [inline]}, {"type": "text", "data": words}]
    uploaded = image(type="file", file_id=upload(PNG, app_key, "vision").id)
    sent = body(
        assistant(CALL | {"input": {"data": words}}),
        user(uploaded, result([inline], is_error=True), *({"type": "document", "source": one} for one in documents)),
    )
    raw = json.dumps(sent, indent=1 if spelling == "indented" else None)
    settings.MAX_TEXT_BYTES = 3000
    assert len(data) > settings.MAX_TEXT_BYTES
    parsed = read(raw.replace("/", r"\/") if spelling == "escaped" else raw)
    [reference] = {part.source for part in parsed.spec.media}
    assert (len(parsed.spec.media), set(files())) == (3, {PNG})
    kept = json.dumps(parsed.body)
    assert (kept.count(json.dumps({"type": "url", "url": reference})), kept.count(words)) == (3, 2)
    assert read(kept).spec == parsed.spec


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_every_failure_has_anthropics_form(web, route, new_request, settings):  # noqa: F811
    def failure(response):
        content = json.loads(response.read())
        assert response.headers["request-id"]
        return getattr(response, "status", None) or response.status_code, fitting("AnthropicError", content)["error"][
            "type"
        ]

    client = web.client(key := bearer(concurrent_requests=1))
    new_request(key=ApiKey.objects.get(concurrent_requests=1))
    assert failure(web.client().post(route, json=body())) == (401, "authentication_error")
    assert failure(client.post(f"{route}?beta=true", content=b"{")) == (400, "invalid_request_error")
    assert failure(client.post(route, json=body(model="absent"))) == (404, "not_found_error")
    assert failure(client.post(f"{route}/batches", json={})) == (404, "not_found_error")
    assert failure(client.get(route)) == (405, "invalid_request_error")
    assert failure(client.post(route, json=body(user(image())))) == (429, "rate_limit_error")
    too_large = response_on(web.post(route, b"{", size=settings.MAX_BODY_BYTES + 1, **key))
    assert failure(too_large) == (413, "request_too_large")
