"""Thinking and tool calls are constrained and parsed in each published template's own format."""

import json
import random
import re

import jsonschema
import pytest

from engine import InvalidRequest, SamplingParams, StructuredOutputsParams
from engine.outputs.reply_parser import ReplyParser
from engine.types.results import join_calls
from tests.checkpoints import EOS
from tests.replies import DIGIT, SCHEMAS, WORD, record, tool
from tests.templates import ALL

TEXT = {"type": "string"}
WEATHER = record(city=TEXT, days=DIGIT, near={"type": "array", "items": record(name=TEXT, wet={"type": "boolean"})})
TOOLS = [tool("get", record()), tool("sky.weather", WEATHER)]
ARGUMENTS = {"city": "São {7}, a=b:", "days": 3, "near": [{"name": "3.10", "wet": True}]}
ASKED = {"role": "user", "content": "?"}
NAMED = StructuredOutputsParams(json=record(name=WORD))
KINDS = SCHEMAS | {
    "long text": record(text={**TEXT, "minLength": 2, "maxLength": 100_000}),
    "map": record(a={"type": "object", "additionalProperties": DIGIT}, b={"type": ["array", "null"], "items": WORD}),
    "odd keys": record(**{"a:b": DIGIT, "": DIGIT, "x y": DIGIT}),
    "cases at the top": {"anyOf": [record(a=DIGIT), record(b=WORD)]},
}
OTHER_FORMATS = ["gptoss", "gemma4_v5", "seed", "muse_spark", "inkling", "deepseekv4_1_flash", "lfm2_2_5_v4"]
OTHER_FORMATS += ["olmo3_instruct_v2"]
WITHOUT_CALLS = r"cohere|deepseek_r1|deepseekv3|gemma3?$|idefics|lfm2(_v3)?$|llama3(_1_v2)?$|llava|mistral(_v.)?$"
WITHOUT_CALLS += r"|olmo3_think|phi|qwen2(_base|_5_vl)?$|smol|.* system|.*training"
TURN_ENDS = r"<\|im_end\|>|<\|call\|>|<\|eo[tm]_id\|>|<\|eot\|>|<\|tool_response>|<turn\|>|<seed:eos>|</assistant>"
TURN_ENDS += r"|<\|content_model_end_sampling\|>|<｜end▁of▁sentence｜>|<\|observation\|>"

# By template: how it thinks, answers, and calls `get`.
WRITTEN = {
    "gptoss": (
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}",
    ),
    "gemma4_v5": ("<|channel>thought\n{}\n<channel|>", "{}", "<|tool_call>call:get{}<tool_call|>"),
    "seed": ("<seed:think>{}</seed:think>", "{}", "<seed:tool_call>\n<function=get>\n</function>\n</seed:tool_call>"),
    "muse_spark": (
        " to=self<|message|>{}<|eom|><|start|>assistant",
        " to=user<|message|>{}",
        ' to=get<|message|><atem:function_calls>\n<atem:invoke name="get">\n</atem:invoke>\n</atem:function_calls>',
    ),
    "inkling": (
        "<|content_thinking|>{}<|end_message|><|message_model|>",
        "<|content_text|>{}",
        'get<|content_invoke_tool_json|>{"name":"get","args":{}}<|end_message|>',
    ),
}


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("thought", ["", "Simple sum."])
def test_thinking_answers_and_calls_come_apart_free_and_under_every_grammar(special_harness, name, thought):
    thinking, answer, call = WRITTEN[name]
    start = thinking.format(thought) if thought else ""
    plain, auto, forced = (
        special_harness.reply(ALL[name], **options)
        for options in ({}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": TOOLS[0]})
    )
    for reply in (plain, auto):
        assert special_harness.parse(reply, start + answer.format("4"))[:3] == (thought, "4", [])
        assert special_harness.parse(reply, start + answer.format('{"name": "a"}'), NAMED)[:3] == (
            thought,
            '{"name": "a"}',
            [],
        )
        assert not special_harness.allows(reply, start + answer.format("4"), NAMED)
    for reply, structure in ((auto, None), (auto, NAMED), (forced, None)):
        assert special_harness.parse(reply, start + call, structure)[:3] == (thought, "", [("get", "{}")])
        assert not special_harness.allows(reply, start + call.replace("get", "put"), structure)
    assert not special_harness.allows(forced, start + answer.format("4"))


@pytest.mark.parametrize("name", [name for name in ALL if not re.match(WITHOUT_CALLS, name)])
def test_calls_as_a_published_template_writes_them_are_allowed_and_read_back(special_harness, name):
    builder, calls = special_harness.builder(ALL[name]), [("sky.weather", ARGUMENTS), ("get", {})]
    calls = calls[: 1 if re.match("llama|gptoss", name) else 2]
    listed = [{"id": n, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for n, a in calls]
    called = {"role": "assistant", "content": None, "tool_calls": listed}
    before = builder.from_chat([ASKED], tools=TOOLS, add_generation_prompt=False).text
    after = builder.from_chat([ASKED, called], tools=TOOLS, add_generation_prompt=False).text[len(before) - 20 :]
    opening = r'<[^<>]*(tool_call|calls)[^<>]*>|\[TOOL_CALLS|\{"name| to=|sky.weather'
    text = re.split(TURN_ENDS, after[re.search(opening, after).start() :])[0]
    for choice in ("auto", "required"):
        reply = builder.from_chat([ASKED], tools=TOOLS, tool_choice=choice).reply
        if choice == "required" and re.match(r"qwen3_coder_v2|seed", name):  # they show objects as Python's
            text = text.replace(str(ARGUMENTS["near"]), json.dumps(ARGUMENTS["near"]))
        _, content, parsed, _ = special_harness.parse(reply, (reply.thinking[1] if reply.thinking_open else "") + text)
        assert (content, decoded(parsed)) == ("", calls)


@pytest.mark.parametrize("name", ["gemma4_v5", "lfm2_2_5_v4"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_required_call_always_fits_its_schema(special_harness, name, kind):
    options = {"tools": [tool("f", KINDS[kind])], "tool_choice": tool("f")}
    reply = special_harness.reply(ALL[name], **options)
    for seed in range(2):
        tokens = special_harness.random_walk(reply, None, seed)
        [(_, arguments)] = special_harness.parse(reply, tokens)[2]
        jsonschema.validate(json.loads(arguments), KINDS[kind])


@pytest.mark.parametrize("name", OTHER_FORMATS)
@pytest.mark.parametrize(("choice", "structure"), [("auto", None), ("auto", NAMED), ("required", None)])
def test_whatever_the_grammar_allows_is_parsed_alike_however_it_is_cut(special_harness, name, choice, structure):
    reply = special_harness.reply(
        ALL[name], tools=[tool("a", SCHEMAS["ref"], strict=True), tool("b")], tool_choice=choice
    )
    for seed in range(4):
        tokens, chooser = special_harness.random_walk(reply, structure, seed), random.Random(seed)
        reasoning, content, calls, _ = special_harness.parse(reply, tokens, structure)
        if tokens[-1] != EOS:
            continue
        assert calls or choice == "auto"
        for function, arguments in decoded(calls):
            jsonschema.validate(arguments, SCHEMAS["ref"] if function == "a" else {"type": "object"})
        if structure and not calls:
            jsonschema.validate(json.loads(content), record(name=WORD))
        text = b"".join(map(special_harness.vocabulary.spell, tokens[:-1])).decode()
        parser, cut = ReplyParser(reply, structured=bool(structure)), chooser.randint(0, len(text))
        parts = [parser.feed(text[:cut]), parser.feed(text[cut:], final=True)]
        assert ["".join(texts) for texts in zip(*(part[:2] for part in parts), strict=True)] == [content, reasoning]
        assert [(c.name, c.arguments) for c in join_calls(c for part in parts for c in part.calls)] == calls


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("gemma4_v5", '{a:<|"|>say "hi"\n\\<|"|>,b:[1.5e3,{c:null}],<|"|>x:y<|"|>:None}'),
        ("lfm2_2_5_v4", """(a='say "hi"\\n\\\\', b=[1.5e3, {'c': None}], "x:y"=null)"""),
    ],
)
def test_free_arguments_in_another_notation_are_streamed_as_json(special_harness, name, written):
    frame = "<|tool_call>call:f{}<tool_call|>" if "gemma" in name else "<|tool_call_start|>[f{}]<|tool_call_end|>"
    *_, calls, pieces = special_harness.parse(
        special_harness.reply(ALL[name], tools=[tool("f")]), frame.format(written)
    )
    assert decoded(calls) == [("f", {"a": 'say "hi"\n\\', "b": [1500, {"c": None}], "x:y": None})]
    assert len([piece for piece in pieces if piece.calls]) > 10


def test_harmonys_other_headers_are_read(special_harness):
    plain, auto = special_harness.reply(ALL["gptoss"]), special_harness.reply(ALL["gptoss"], tools=TOOLS)
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    assert special_harness.parse(auto, preamble + WRITTEN["gptoss"][2])[:3] == ("", "Looking.", [("get", "{}")])
    assert special_harness.parse(plain, "<|channel|>analysis to=python code<|message|>1 + 1")[:2] == ("1 + 1", "")
    assert special_harness.parse(plain, "No header at all")[:2] == ("", "No header at all")
    constrained = '<|channel|>final <|constrain|>json<|message|>{"name": "<|end|>"}'
    assert special_harness.parse(plain, constrained, NAMED)[1] == '{"name": "<|end|>"}'


def test_an_answer_in_channels_can_be_continued(special_harness):
    messages = [ASKED, {"role": "assistant", "content": "It is"}]
    prompt = special_harness.builder(ALL["gptoss"]).from_chat(messages, tools=TOOLS, continue_final_message=True)
    assert prompt.text.endswith("<|channel|>final<|message|>It is")
    assert special_harness.parse(prompt.reply, " to=day")[:3] == ("", " to=day", [])


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("content", [None, "Looking."])
def test_thinking_that_is_sent_back_with_a_call_reaches_the_model_which_then_has_the_turn(
    special_harness, name, content
):
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": "{}"}}
    called = {"role": "assistant", "content": content, "reasoning": "Hm, a call.", "tool_calls": [call]}
    messages = [ASKED, called, {"role": "tool", "tool_call_id": "1", "content": "Rain"}]
    text = special_harness.builder(ALL[name]).from_chat(messages, tools=TOOLS).text
    assert WRITTEN[name][0].format("Hm, a call.") in text and (content or "") in text
    assert not text.endswith("<turn|>\n")


@pytest.mark.parametrize(
    ("name", "variables", "written"),
    [
        ("olmo3_think", {}, "Hm</think>4"),
        ("seed", {"thinking_budget": 0}, "Hm</seed:think>4"),
        ("gemma4_v10", {"enable_thinking": True}, "<|channel>thought\nHm<channel|>4"),
    ],
)
def test_thinking_is_found_where_the_prompt_or_a_setting_opens_it(special_harness, name, variables, written):
    assert special_harness.parse(special_harness.reply(ALL[name], chat_template_kwargs=variables), written)[:2] == (
        "Hm",
        "4",
    )


def test_a_tool_whose_name_is_a_channel_is_refused_by_name(special_harness):
    with pytest.raises(InvalidRequest, match="named user") as refusal:
        special_harness.reply(ALL["muse_spark"], tools=[tool("user")])
    assert refusal.value.param == "tools[0].function.name"


def test_the_engine_makes_a_call_in_gemmas_format_and_takes_it_back_cut_short(llm):
    schema = record(port={"enum": ["Brest", "3.10"]}, days=DIGIT)
    options = {"tools": [tool("tide", schema)], "tool_choice": tool("tide"), "chat_template": ALL["gemma4_v10"]}
    [answer] = llm.chat([ASKED], SamplingParams(max_tokens=100, seed=0), use_tqdm=False, **options)[0].outputs
    [call] = answer.tool_calls
    jsonschema.validate(json.loads(call.arguments), schema)
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": call.name, "arguments": call.arguments[:-3]}}]}
    messages = [ASKED, cut, {"role": "tool", "content": "!"}]
    assert call.arguments[:-3] in llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False, **options)[0].prompt
