import json
import random

import msgspec
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextFields

from engine import InvalidRequest, SamplingParams
from inference_site.common.errors import ApiError
from inference_site.jobs.spec import RequestSpec
from inference_site.protocols.openai.sampling import GenerationBody
from inference_site.protocols.reading.body import MAX_DEPTH, read_body
from inference_site.protocols.rendering import event
from inference_site.protocols.table import PROTOCOLS

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
TEXT = {"model": "m", "prompt": "Hi"}
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}
FIELDS = sorted({*ChatFields.__annotations__, *TextFields.__annotations__, *GenerationBody.__struct_fields__})
UNSUPPORTED = {  # each with the values that ask for nothing
    field.name: field.type.extra["neutral"]
    for field in msgspec.inspect.type_info(GenerationBody).fields
    if getattr(field.type, "extra", None)
}
ODD = [None, True, False, 0, 1, -1, 2, 0.5, 1e308, 2**63, 10**200, float("nan"), "", "1", "\0", "\ud800", "é", "user"]


def parsed(body, *, chat=None):
    protocol = PROTOCOLS["chat" if ("messages" in body if chat is None else chat) else "completion"]
    return protocol.parse(read_body(json.dumps(body).encode()))


def meaning(body, **options):
    return msgspec.structs.replace(parsed(body, **options), body={})


def json_schema(described):
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": "Hi", "model": 7}, "model"),
        ({"model": "m"}, "prompt"),
        *((TEXT | {"prompt": bad}, "prompt") for bad in (1, [], [[]], [True], [1.0], [-1], [2**40], [1, "a"], [[[1]]])),
        (TEXT | {"prompt": ["a"] * 1025}, "prompt"),
        (TEXT | {"prompt": ["a"] * 9, "n": 128}, "n"),
        (TEXT | {"logprobs": 2**21}, "logprobs"),
        (TEXT | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (CHAT | {"reasoning_effort": "huge"}, "reasoning_effort"),
        (TEXT | {"best_of": 2}, "best_of"),
        (TEXT | {"echo": 2}, "echo"),
        (TEXT | {"prompt_logprobs": -2}, "prompt_logprobs"),
        (TEXT | {"tool_choice": "required"}, "tool_choice"),
        (TEXT | {"suffix": "end"}, "suffix"),
        (CHAT | {"messages": []}, "messages"),
        (CHAT | {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        (CHAT | {"messages": [{"role": "user", "content": [PICTURE] * 257}]}, "messages[0].content[256]"),
        (CHAT | {"mm_processor_kwargs": 1}, "mm_processor_kwargs"),
        (TEXT | {"mm_processor_kwargs": {"max_slice_nums": 1}}, "mm_processor_kwargs"),
        (CHAT | {"max_tokens": -1}, "max_tokens"),
        (CHAT | {"max_completion_tokens": "9.5"}, "max_completion_tokens"),
        (CHAT | {"logprobs": True, "top_logprobs": -2}, "top_logprobs"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT | {"logit_bias": {"²": 1}}, "logit_bias"),
        (CHAT | {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT | {"tool_choice": "required"}, "tool_choice"),
        (CHAT | {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        (CHAT | {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (CHAT | {"functions": [{"name": "f"}]}, "functions"),
        (CHAT | {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        (CHAT | {"messages": [{"role": "assistant"}], "continue_final_message": True}, "continue_final_message"),
        (CHAT | {"guided_json": "{"}, "guided_json"),
        (CHAT | {"guided_choice": [1]}, "guided_choice"),
        (CHAT | {"guided_regex": "a", "guided_whitespace_pattern": 1}, "guided_whitespace_pattern"),
        (CHAT | {"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        (CHAT | {"structured_outputs": {"regex": 1}}, "structured_outputs.regex"),
        (CHAT | {"structured_outputs": {"regexp": "a"}}, "structured_outputs"),
        (CHAT | {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        (CHAT | {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT | {"response_format": {"type": "json_object", "schema": {}}}, "response_format"),
        (CHAT | json_schema({"type": "object"}), "response_format.json_schema"),
        (CHAT | json_schema({"schema": [1]}), "response_format.json_schema.schema"),
        (CHAT | {"stream": "maybe"}, "stream"),
        (CHAT | {"stream_options": {"include_usage": 2}}, "stream_options.include_usage"),
        (CHAT | {"background": True, "store": False}, "background"),
        (CHAT | {"background": True, "stream": True}, "background"),
        (CHAT | {"seed": 10**200}, "seed"),
        (CHAT | {"top_p": float("inf")}, "top_p"),
        (CHAT | {"stop": ["\udfff"]}, "stop"),
        (CHAT | {"\ud800": 1}, "\\ud800"),
        (CHAT | {"metadata": nested(MAX_DEPTH + 1)}, "metadata"),
    ],
)
def test_a_mistake_is_refused_under_the_name_that_the_client_used(body, param):
    with pytest.raises(InvalidRequest) as raised:
        parsed(body)
    assert raised.value.param == param
    assert "structured_outputs" in body or "structured_outputs" not in raised.value.message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 2.5}, "temperature must be a number from 0 to 2, not 2.5."),
        ({"n": "200"}, "n must be an integer from 1 to 128, not '200'."),
        ({"model": 7}, "model must be text, not 7."),
        ({"stream_options": {"include_usage": 2}}, "stream_options.include_usage must be true or false, not 2."),
        ({"logprobs": -2}, "logprobs must be an integer from -1 to 1048576 or true or false, not -2."),
        ({"guided_choice": [1]}, "guided_choice must be a list (each text), not [1]."),
        ({"suffix": "end"}, 'This suffix is not supported. Leave it out, or send "".'),
    ],
)
def test_an_error_says_what_the_field_must_be(fields, message):
    with pytest.raises(InvalidRequest) as raised:
        parsed(TEXT | fields)
    assert raised.value.message == message


def test_unknown_fields_are_listed_as_ignored_and_null_ones_are_not():
    options = {"include_usage": None, "flush": True}
    body = TEXT | {"stream_options": options, "user": "a", "other": None}
    assert parsed(body).ignored_fields == ["user", "stream_options.flush"]


def test_a_template_gets_messages_with_every_key_that_was_sent():
    messages = [{"content": "Hi", "role": "user", "name": 7, "mood": {"calm": None}}]
    assert json.dumps(parsed(CHAT | {"messages": messages}).spec.conversation.messages) == json.dumps(messages)


def test_every_spelling_of_a_structure_asks_for_the_same():
    schema = {"type": "integer"}
    spellings = [json_schema({"schema": schema}), {"structured_outputs": {"json": schema}}, {"guided_json": schema}]
    spellings.append(json_schema({"schema": schema, "name": 5, "description": [], "strict": "true"}))
    spellings.append({"guided_json": json.dumps(schema), "response_format": {"type": "text"}})
    assert {parsed(TEXT | one).spec.params.structured_outputs.json for one in spellings} == {json.dumps(schema)}


@pytest.mark.parametrize("base", [CHAT, TEXT])
def test_null_and_neutral_values_mean_not_set(base):
    chat = base is CHAT
    assert meaning(dict.fromkeys(FIELDS) | base, chat=chat) == meaning(base)
    neutral = {name: values[0] for name, values in UNSUPPORTED.items() if values}
    neutral |= {"response_format": {"type": "text"}, "structured_outputs": {}, "guided_choice": [], "echo": False}
    assert meaning(base | neutral | {"best_of": 1, "logit_bias": {}, "logprobs": False}) == meaning(base)


def test_the_newer_token_limit_wins_and_only_completions_have_a_default():
    limits = [CHAT | {"max_tokens": 5, "max_completion_tokens": 7}, CHAT | {"max_tokens": 5}, CHAT, TEXT]
    limits.append(TEXT | {"max_tokens": 5, "max_completion_tokens": 0})
    assert [parsed(body).spec.params.max_tokens for body in limits] == [7, 5, None, 16, 0]


def test_text_is_never_trimmed():
    spec = parsed(TEXT | {"prompt": " Hi\n", "stop": "\n"}).spec
    assert (spec.sources[0].text, spec.params.stop_strings) == (" Hi\n", ("\n",))


def odd_value(chooser, depth=0):
    kind, size = chooser.random(), chooser.randrange(3)
    if kind < 0.6 or depth == 3:
        return chooser.choice(ODD)
    if kind < 0.8:
        return [odd_value(chooser, depth + 1) for _ in range(size)]
    keys = ["role", "content", "type", "text", "include_usage", "7", "\0"]
    return {chooser.choice(keys): odd_value(chooser, depth + 1) for _ in range(size)}


def test_any_body_is_either_refused_or_can_be_stored_and_sent_to_an_engine():
    chooser, accepted = random.Random(0), 0
    for _ in range(20_000):
        base = chooser.choice([CHAT, TEXT])
        body = base | {name: odd_value(chooser) for name in chooser.sample(FIELDS, chooser.randint(1, 2))}
        try:
            spec = parsed(body, chat=base is CHAT).spec
        except InvalidRequest as error:
            assert error.param.split(".")[0].split("[")[0] in body
            msgspec.json.encode([error.message, error.param])
            continue
        accepted += 1
        assert msgspec.json.decode(msgspec.json.encode(body)) == body
        assert msgspec.json.decode(msgspec.json.encode(spec), type=RequestSpec) == spec
        for codec in (msgspec.json, msgspec.msgpack):
            assert codec.decode(codec.encode(spec.params), type=SamplingParams) == spec.params
    assert accepted > 2000


def test_damaged_bytes_are_refused_or_read_as_json_reads_them():
    chooser, whole = random.Random(1), json.dumps(CHAT | {"stop": ["é😀"], "top_p": 0.5}).encode()
    outcomes = set()
    for _ in range(5000):
        at = chooser.randrange(len(whole))
        damaged = whole[:at] + chooser.randbytes(chooser.randrange(3)) + whole[at + chooser.randrange(3) :]
        try:
            assert read_body(damaged) == json.loads(damaged)
            outcomes.add("read")
        except (ApiError, InvalidRequest):
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_an_event_is_one_line_however_lines_are_split():
    content = {"text": "a\n\r\x0b\x0c\x1c\x85\u2028\u2029b"}
    line, blank = event(content).decode().splitlines()
    assert (json.loads(line.removeprefix("data: ")), blank) == (content, "")


def test_a_whole_number_may_be_written_with_a_point():
    params = parsed(CHAT | {"max_tokens": 4.0, "seed": 12.0, "n": 2.0}).spec.params
    assert repr((params.max_tokens, params.seed, params.n)) == "(4, 12, 2)"
