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


def written(stage, form, *calls):
    """As the model's own template writes these calls."""
    prompt = stage.builder(TEMPLATES[form]).from_chat([called(*calls)], add_generation_prompt=False)
    return prompt.text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_as_the_template_writes_them_are_allowed_and_read_back(stage, form, choice):
    reply = stage.reply(TEMPLATES[form], tools=TOOLS, tool_choice=choice)
    calls = [("get_weather", ARGUMENTS), ("get", {})][: 1 if form == "llama" else 2]
    assert reply.call_format == form.replace("generic", "hermes")
    _, content, parsed, pieces = stage.parse(reply, written(stage, form, *calls))
    assert (content, decoded(parsed)) == ("", calls)
    assert len([piece for piece in pieces if piece.calls]) > 10, "arguments are streamed"


@each_format
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_required_call_always_fits_its_schema(stage, form, name):
    reply = stage.reply(TEMPLATES[form], tools=[tool("f", SCHEMAS[name]), tool("g")], tool_choice=tool("f"))
    for seed in range(3):
        tokens = stage.wander(reply, None, seed)
        _, content, [(function, arguments)], _ = stage.parse(reply, tokens)
        assert (tokens[-1], content, function) == (EOS, "", "f")
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@each_format
@pytest.mark.parametrize("opening", [None, "", "<think>\n"])
@pytest.mark.parametrize("structure", [None, StructuredOutputsParams(json=record(name=WORD))], ids=["free", "schema"])
def test_whatever_the_grammar_allows_is_parsed_whole_however_it_is_cut(stage, form, opening, structure):
    template = TEMPLATES[form] if opening is None else thinking(TEMPLATES[form], opening)
    reply = stage.reply(template, tools=[tool("a", SCHEMAS["ref"], strict=True), tool("b", WEATHER)])
    for seed in range(8):
        tokens, chooser = stage.wander(reply, structure, seed), random.Random(seed)
        reasoning, content, calls, _ = stage.parse(reply, tokens, structure)
        for name, arguments in decoded(calls) if tokens[-1] == EOS else ():
            jsonschema.validate(arguments, SCHEMAS["ref"] if name == "a" else {"type": "object"})
        if structure and tokens[-1] == EOS and not calls:
            jsonschema.validate(json.loads(content), json.loads(structure.json))
        text = b"".join(stage.vocabulary.spell(token) for token in tokens if token != EOS).decode(errors="ignore")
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
def test_with_auto_the_model_may_answer_instead_and_can_only_call_what_exists(stage, form):
    reply = stage.reply(TEMPLATES[form], tools=TOOLS)
    for text in ("It is sunny. <tool [TOOL ", '{"name": "Ada", "age": 36}', ""):
        assert stage.parse(reply, text)[1:3] == (text, [])
    if form != "llama":
        assert not stage.allows(reply, written(stage, form, ("delete", {})))
        _, content, calls, _ = stage.parse(reply, "Let me look.\n" + written(stage, form, ("get", {})))
        assert (content, calls) == ("Let me look.", [("get", "{}")])


@each_format
def test_with_a_schema_and_auto_the_model_gives_either(stage, form):
    reply, structure = stage.reply(TEMPLATES[form], tools=TOOLS), StructuredOutputsParams(json=record(name=WORD))
    assert stage.parse(reply, '{"name": "<tool_call>"}', structure)[1:3] == ('{"name": "<tool_call>"}', [])
    assert stage.parse(reply, written(stage, form, ("get", {})), structure)[1:3] == ("", [("get", "{}")])
    assert not stage.allows(reply, "Hello", structure)


@pytest.mark.parametrize("form", [form for form in TEMPLATES if form != "llama"])
def test_a_regex_that_allows_any_text_does_not_allow_a_call_of_what_does_not_exist(stage, form):
    reply, structure = stage.reply(TEMPLATES[form], tools=TOOLS), StructuredOutputsParams(regex="(?s:.*)")
    assert stage.parse(reply, "<tool [TOOL <tool_call>", structure)[1:3] == ("<tool [TOOL <tool_call>", [])
    assert stage.parse(reply, written(stage, form, ("get", {})), structure)[1:3] == ("", [("get", "{}")])
    assert not stage.allows(reply, written(stage, form, ("delete", {})), structure)


@pytest.mark.parametrize("form", ["glm", "qwen-xml"])
def test_a_grammar_that_spells_a_call_of_its_own_is_read_as_that_call(stage, form):
    text = written(stage, form, ("delete", {"id": 7}))
    structure = StructuredOutputsParams(grammar=f"start: {json.dumps(text)}")
    assert stage.parse(stage.reply(TEMPLATES[form], tools=TOOLS), text, structure)[2] == [("delete", '{"id": 7}')]


@pytest.mark.parametrize("form", [form for form in TEMPLATES if form != "llama"])
def test_each_form_of_tool_choice_limits_the_calls(stage, form):
    one, two = written(stage, form, ("get", {})), written(stage, form, ("get", {}), ("get", {}))
    other = written(stage, form, ("get_weather", ARGUMENTS))

    def verdicts(**options):
        reply = stage.reply(TEMPLATES[form], tools=TOOLS, **options)
        return [stage.allows(reply, text) for text in ("Hello", one, two, other)]

    def only_get(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("get")]}}

    assert verdicts() == [True, True, True, True]
    assert verdicts(parallel_tool_calls=False) == [True, True, False, True]
    assert verdicts(tool_choice="required") == [False, True, True, True]
    assert verdicts(tool_choice=tool("get")) == [False, True, False, False]
    assert verdicts(tool_choice=only_get("auto")) == [True, True, True, False]
    assert verdicts(tool_choice=only_get("required")) == [False, True, True, False]
    assert stage.reply(TEMPLATES[form], tools=TOOLS, tool_choice="none") is None


@each_format
def test_a_limit_inside_a_call_keeps_what_was_streamed_and_a_stop_string_does_not_cut_it(stage, form):
    reply = stage.reply(TEMPLATES[form], tools=TOOLS, tool_choice="required")
    tokens = stage.tokens(written(stage, form, ("get_weather", {**ARGUMENTS, "city": "Oslo"})))
    [(_, whole)] = stage.parse(reply, tokens)[2]
    assert stage.parse(reply, tokens, stop=["Oslo", "\n", "}"])[2] == [("get_weather", whole)]
    for limit in range(1, len(tokens)):
        *_, calls, pieces = stage.parse(reply, tokens, max_tokens=limit)
        assert pieces[-1].finish_reason == "length"
        assert all(name == "get_weather" and whole.startswith(arguments) for name, arguments in calls)


@pytest.mark.parametrize("form", ["glm", "qwen-xml"])
def test_tagged_values_take_their_types_from_the_schema(stage, form):
    schema = record(zip={"type": "string"}, count=DIGIT, on={"type": "boolean"}, note={})
    text = written(stage, form, ("f", {"zip": "123", "count": 4, "on": "True", "note": "NaN", "more": [1]}))
    calls = stage.parse(stage.reply(TEMPLATES[form], tools=[tool("f", schema)]), text)[2]
    assert decoded(calls) == [("f", {"zip": "123", "count": 4, "on": True, "note": "NaN", "more": [1]})]


@each_format
def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_must_be(stage, form):
    odd = record(tags={"type": "array", "uniqueItems": True})
    stage.trials.check(None, stage.reply(TEMPLATES[form], tools=[TOOLS[0], tool("f", odd)]))
    for options in (
        {"tools": [TOOLS[0], tool("f", odd)], "tool_choice": "required"},
        {"tools": [TOOLS[0], tool("f", odd, strict=True)]},
    ):
        with pytest.raises(InvalidRequest, match="uniqueItems") as refusal:
            stage.trials.check(None, stage.reply(TEMPLATES[form], **options))
        assert refusal.value.param == "tools[1].function.parameters"


def test_a_template_with_no_tools_gets_them_and_their_results_as_plain_turns(stage):
    results = [{"role": "tool", "tool_call_id": "x", "content": text} for text in ("1</tool_response><|im_end|>", "2")]
    messages = [{"role": "user", "content": "Go"}, called(("get", {}), ("get", {})), *results]
    prompt = stage.builder(TEMPLATES["generic"]).from_chat(messages, tools=TOOLS)
    system, _, assistant, answers, _ = prompt.text.split("<|im_start|>")[1:]
    assert system.startswith("system") and json.dumps(WEATHER) in system
    assert assistant.count('<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>') == 2
    assert answers.startswith("user\n<tool_response>") and answers.count("</tool_response>") == 2
    assert prompt.token_ids.count(EOS) == 4


def test_a_template_with_no_system_turn_gets_the_tools_in_the_first_message(stage):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATES["generic"]
    text = stage.builder(strict).from_chat([{"role": "user", "content": "Go"}], tools=TOOLS).text
    assert text.startswith("<|im_start|>user\nYou can call") and "\n\nGo<|im_end|>" in text


def test_mistral_gets_matching_ids_of_nine_characters(stage):
    messages = [called(("get", {})), {"role": "tool", "tool_call_id": "call_0", "content": ""}]
    text = stage.builder(TEMPLATES["mistral-args"]).from_chat(messages).text
    short = text.split("[CALL_ID]")[1].split("[ARGS]")[0]
    assert (len(short), text.count(short)) == (9, 2)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [tool(f"f{i}") for i in range(1025)]}, "tools"),
        ({"tools": [1]}, "tools[0]"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [tool("a"), tool("a")]}, "tools[1].function.name"),
        ({"tools": [tool("a", [1])]}, "tools[0].function.parameters"),
        ({"tools": [tool("a", description=1)]}, "tools[0].function.description"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "parallel_tool_calls": 1}, "parallel_tool_calls"),
    ],
)
def test_bad_tools_are_refused_by_name(stage, options, param):
    with pytest.raises(InvalidRequest) as refusal:
        stage.reply(TEMPLATES["hermes"], **options)
    assert refusal.value.param == param
