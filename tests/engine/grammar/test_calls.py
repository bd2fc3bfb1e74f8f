"""Tool calls are constrained and parsed in each format, under each `tool_choice`."""

import json
import random

import jsonschema
import pytest

from engine import InvalidRequest, StructuredOutputsParams
from engine.outputs.reply_parser import ReplyParser
from engine.types.results import join_calls
from tests.checkpoints import EOS
from tests.replies import DIGIT, SCHEMAS, TEMPLATES, WORD, record, thinking, tool

WEATHER = record(city={"type": "string"}, days=DIGIT, tags={"type": "array", "items": {"type": "string"}})
TOOLS = [tool("get", record()), tool("get_weather", WEATHER)]
ARGUMENTS = {"city": 'São "Paulo"\n{7}', "days": 3, "tags": ["}", "\\"]}
each_format = pytest.mark.parametrize("form", TEMPLATES)


def called(*calls):
    listed = [
        {"id": f"call_{i}", "function": {"name": n, "arguments": json.dumps(a)}} for i, (n, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def written(harness, form, *calls):
    """Returns these calls as the model's own template writes them."""
    prompt = harness.builder(TEMPLATES[form]).from_chat([called(*calls)], add_generation_prompt=False)
    return prompt.text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_as_the_template_writes_them_are_allowed_and_read_back(harness, form, choice):
    reply = harness.reply(TEMPLATES[form], tools=TOOLS, tool_choice=choice)
    calls = [("get_weather", ARGUMENTS), ("get", {})][: 1 if form == "llama" else 2]
    assert reply.call_format == form.replace("generic", "hermes")
    _, content, parsed, pieces = harness.parse(reply, written(harness, form, *calls))
    assert (content, decoded(parsed)) == ("", calls)
    assert len([piece for piece in pieces if piece.calls]) > 10, "arguments are streamed"


@each_format
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_required_call_always_fits_its_schema(harness, form, name):
    reply = harness.reply(TEMPLATES[form], tools=[tool("f", SCHEMAS[name]), tool("g")], tool_choice=tool("f"))
    for seed in range(3):
        tokens = harness.random_walk(reply, None, seed)
        _, content, [(function, arguments)], _ = harness.parse(reply, tokens)
        assert (tokens[-1], content, function) == (EOS, "", "f")
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@each_format
@pytest.mark.parametrize("opening", [None, "", "<think>\n"])
@pytest.mark.parametrize("structure", [None, StructuredOutputsParams(json=record(name=WORD))], ids=["free", "schema"])
def test_whatever_the_grammar_allows_is_parsed_whole_however_it_is_cut(harness, form, opening, structure):
    template = TEMPLATES[form] if opening is None else thinking(TEMPLATES[form], opening)
    reply = harness.reply(template, tools=[tool("a", SCHEMAS["ref"], strict=True), tool("b", WEATHER)])
    for seed in range(8):
        tokens, chooser = harness.random_walk(reply, structure, seed), random.Random(seed)
        reasoning, content, calls, _ = harness.parse(reply, tokens, structure)
        for name, arguments in decoded(calls) if tokens[-1] == EOS else ():
            jsonschema.validate(arguments, SCHEMAS["ref"] if name == "a" else {"type": "object"})
        if structure and tokens[-1] == EOS and not calls:
            jsonschema.validate(json.loads(content), json.loads(structure.json))
        text = b"".join(harness.vocabulary.spell(token) for token in tokens if token != EOS).decode(errors="ignore")
        parser, cuts = (
            ReplyParser(reply, structured=bool(structure)),
            sorted(chooser.choices(range(len(text) + 1), k=3)),
        )
        parts = [parser.feed(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        parts.append(parser.feed("", final=tokens[-1] == EOS))
        assert ("".join(part.reasoning for part in parts), "".join(part.content for part in parts)) == (
            reasoning,
            content,
        )
        assert [(c.name, c.arguments) for c in join_calls(c for part in parts for c in part.calls)] == calls


@each_format
def test_with_auto_the_model_may_answer_instead_and_can_only_call_what_exists(harness, form):
    reply = harness.reply(TEMPLATES[form], tools=TOOLS)
    for text in ("It is sunny. <tool [TOOL ", '{"name": "Ada", "age": 36}', ""):
        assert harness.parse(reply, text)[1:3] == (text, [])
    if form != "llama":
        assert not harness.allows(reply, written(harness, form, ("delete", {})))
        _, content, calls, _ = harness.parse(reply, "Let me look.\n" + written(harness, form, ("get", {})))
        assert (content, calls) == ("Let me look.", [("get", "{}")])


@each_format
def test_with_a_schema_and_auto_the_model_gives_either(harness, form):
    reply, structure = harness.reply(TEMPLATES[form], tools=TOOLS), StructuredOutputsParams(json=record(name=WORD))
    assert harness.parse(reply, '{"name": "<tool_call>"}', structure)[1:3] == ('{"name": "<tool_call>"}', [])
    assert harness.parse(reply, written(harness, form, ("get", {})), structure)[1:3] == ("", [("get", "{}")])
    assert not harness.allows(reply, "Hello", structure)


@pytest.mark.parametrize("form", [form for form in TEMPLATES if form != "llama"])
def test_a_regex_that_allows_any_text_does_not_allow_a_call_of_what_does_not_exist(harness, form):
    reply, structure = harness.reply(TEMPLATES[form], tools=TOOLS), StructuredOutputsParams(regex="(?s:.*)")
    assert harness.parse(reply, "<tool [TOOL <tool_call>", structure)[1:3] == ("<tool [TOOL <tool_call>", [])
    assert harness.parse(reply, written(harness, form, ("get", {})), structure)[1:3] == ("", [("get", "{}")])
    assert not harness.allows(reply, written(harness, form, ("delete", {})), structure)


@pytest.mark.parametrize("form", ["glm", "qwen-xml"])
def test_a_grammar_that_spells_a_call_of_its_own_is_read_as_that_call(harness, form):
    text = written(harness, form, ("delete", {"id": 7}))
    structure = StructuredOutputsParams(grammar=f"start: {json.dumps(text)}")
    assert harness.parse(harness.reply(TEMPLATES[form], tools=TOOLS), text, structure)[2] == [("delete", '{"id": 7}')]


@pytest.mark.parametrize("form", [form for form in TEMPLATES if form != "llama"])
def test_each_form_of_tool_choice_limits_the_calls(harness, form):
    one, two = written(harness, form, ("get", {})), written(harness, form, ("get", {}), ("get", {}))
    other = written(harness, form, ("get_weather", ARGUMENTS))

    def verdicts(**options):
        reply = harness.reply(TEMPLATES[form], tools=TOOLS, **options)
        return [harness.allows(reply, text) for text in ("Hello", one, two, other)]

    def only_get(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("get")]}}

    assert verdicts() == [True, True, True, True]
    assert verdicts(parallel_tool_calls=False) == [True, True, False, True]
    assert verdicts(tool_choice="required") == [False, True, True, True]
    assert verdicts(tool_choice=tool("get")) == [False, True, False, False]
    assert verdicts(tool_choice=only_get("auto")) == [True, True, True, False]
    assert verdicts(tool_choice=only_get("required")) == [False, True, True, False]
    assert harness.reply(TEMPLATES[form], tools=TOOLS, tool_choice="none") is None


@each_format
def test_a_limit_inside_a_call_keeps_what_was_streamed_and_a_stop_string_does_not_cut_it(harness, form):
    reply = harness.reply(TEMPLATES[form], tools=TOOLS, tool_choice="required")
    tokens = harness.tokens(written(harness, form, ("get_weather", {**ARGUMENTS, "city": "Oslo"})))
    [(_, whole)] = harness.parse(reply, tokens)[2]
    assert harness.parse(reply, tokens, stop=["Oslo", "\n", "}"])[2] == [("get_weather", whole)]
    for limit in range(1, len(tokens)):
        *_, calls, pieces = harness.parse(reply, tokens, max_tokens=limit)
        assert pieces[-1].finish_reason == "length"
        assert all(name == "get_weather" and whole.startswith(arguments) for name, arguments in calls)


@pytest.mark.parametrize("form", ["glm", "qwen-xml"])
def test_tagged_values_take_their_types_from_the_schema(harness, form):
    schema = record(zip={"type": "string"}, count=DIGIT, on={"type": "boolean"}, note={})
    text = written(harness, form, ("f", {"zip": "123", "count": 4, "on": "True", "note": "NaN", "more": [1]}))
    calls = harness.parse(harness.reply(TEMPLATES[form], tools=[tool("f", schema)]), text)[2]
    assert decoded(calls) == [("f", {"zip": "123", "count": 4, "on": True, "note": "NaN", "more": [1]})]


@each_format
def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_must_be(harness, form):
    odd = record(tags={"type": "array", "uniqueItems": True})
    harness.checker.check(None, harness.reply(TEMPLATES[form], tools=[TOOLS[0], tool("f", odd)]))
    harness.checker.check(None, harness.reply(TEMPLATES[form], tools=[tool("f", odd)], tool_choice="required"))
    with pytest.raises(InvalidRequest, match="uniqueItems") as refusal:
        harness.checker.check(None, harness.reply(TEMPLATES[form], tools=[TOOLS[0], tool("f", odd, strict=True)]))
    assert refusal.value.param == "tools[1].function.parameters"


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [tool(f"f{i}") for i in range(1025)]}, "tools"),
        ({"tools": [1]}, "tools[0]"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [tool("a"), tool("a", description="other")]}, "tools[1].function.name"),
        ({"tools": [tool("a", [1])]}, "tools[0].function.parameters"),
        ({"tools": [tool("a", description=1)]}, "tools[0].function.description"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "parallel_tool_calls": 1}, "parallel_tool_calls"),
    ],
)
def test_bad_tools_are_refused_by_name(harness, options, param):
    with pytest.raises(InvalidRequest) as refusal:
        harness.reply(TEMPLATES["hermes"], **options)
    assert refusal.value.param == param
