"""A tagged argument takes the type that its schema gives it."""

import json

import jsonschema
import pytest

from tests.replies import TEMPLATES, record, tool

TEXT, NULL, INTEGER = {"type": "string"}, {"type": "null"}, {"type": "integer"}
DEFINITIONS = {
    "Size": {"type": "string", "enum": ["40", "42"]},
    "a/b": TEXT,
    "Loop": {"anyOf": [TEXT, {"$ref": "#/$defs/Loop"}]},
}
SIZE = {"$ref": "#/$defs/Size"}
STRINGS = [
    ({"anyOf": [TEXT, NULL], "default": None}, "29200", "29200"),
    ({"type": ["string", "null"]}, "3.10", "3.10"),
    ({"type": ["string", "null"]}, '{"a": 1}', '{"a": 1}'),
    ({"type": ["string", "null"]}, '"quoted"', '"quoted"'),
    ({"type": ["string", "null"]}, "True", "True"),
    ({"type": ["string", "null"]}, "None", None),
    ({"type": ["string", "null"]}, "None of them", "None of them"),
    ({"oneOf": [TEXT, NULL]}, "null", None),
    ({"type": ["string"]}, "null", "null"),
    (SIZE, "42", "42"),
    ({"$ref": "#/$defs/a~1b"}, "1e3", "1e3"),
    ({"allOf": [SIZE], "description": "."}, "40", "40"),
    ({"anyOf": [SIZE, NULL]}, "42", "42"),
    ({"anyOf": [SIZE, NULL]}, "None", None),
    ({"enum": ["1", "2"]}, "1", "1"),
    ({"enum": ["None", None]}, "None", "None"),
    ({"const": "true"}, "true", "true"),
]
OTHERS = [
    ({"type": "string", "nullable": True}, "null", None),
    ({"anyOf": [{**TEXT, "pattern": r"^\d+$"}, NULL]}, "7", "7"),
    ({"anyOf": [INTEGER, TEXT]}, "7", 7),
    ({"anyOf": [INTEGER, TEXT]}, "3.10", "3.10"),
    ({"anyOf": [INTEGER, TEXT]}, "[1]", "[1]"),
    ({"type": ["number", "string"]}, "7", 7),
    ({"enum": ["1", 2]}, "1", "1"),
    ({"enum": ["1", 2]}, "2", 2),
    ({"anyOf": [INTEGER, NULL]}, "None", None),
    ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
    ({"type": "array"}, "[open('x')]", "[open('x')]"),
    ({"$ref": "#/$defs/Loop"}, "word", "word"),
    ({"$ref": "#/missing"}, "7", 7),
    ({"type": [{}], "enum": 1, "anyOf": 2}, "7", 7),
]
FRAMES = {
    "qwen-xml": "<tool_call>\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>",
}


def read(harness, form, parameters, written, choice="auto"):
    reply = harness.reply(TEMPLATES[form], tools=[tool("f", {**parameters, "$defs": DEFINITIONS})], tool_choice=choice)
    [(_, arguments)] = harness.parse(reply, FRAMES[form].format(written))[2]
    return repr(json.loads(arguments)["x"])


@pytest.mark.parametrize("form", FRAMES)
@pytest.mark.parametrize(("schema", "written", "value"), STRINGS + OTHERS)
def test_a_value_takes_the_schemas_type(harness, form, schema, written, value):
    assert read(harness, form, record(x=schema), written) == repr(value)


@pytest.mark.parametrize(("schema", "written", "value"), STRINGS)
def test_a_required_call_writes_such_strings_unquoted_too_and_only_those_that_fit(harness, schema, written, value):
    assert read(harness, "qwen-xml", record(x=schema), written, "required") == repr(value)
    parameters = {**record(x=schema), "$defs": {"Size": DEFINITIONS["Size"], "a/b": TEXT}}
    reply = harness.reply(TEMPLATES["glm"], tools=[tool("f", parameters)], tool_choice=tool("f"))
    for seed in range(2):
        [(_, arguments)] = harness.parse(reply, harness.random_walk(reply, None, seed))[2]
        jsonschema.validate(json.loads(arguments), parameters)


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/all", "definitions": {"all": record(x=TEXT)}},
        {"allOf": [record(y=INTEGER), record(x=TEXT)]},
        {"anyOf": [record(y=INTEGER), record(x=SIZE)]},
        {"properties": {"y": INTEGER}, "additionalProperties": TEXT},
        {"patternProperties": {"^x": TEXT}},
    ],
)
def test_an_argument_is_typed_wherever_the_schema_describes_it(harness, parameters):
    assert read(harness, "qwen-xml", parameters, "42") == "'42'"


def test_an_optional_string_is_streamed(harness):
    reply = harness.reply(TEMPLATES["glm"], tools=[tool("f", record(x={"type": ["string", "null"]}))])
    pieces = harness.parse(reply, FRAMES["glm"].format("0123456789" * 2))[3]
    assert len([piece for piece in pieces if piece.calls]) > 20
