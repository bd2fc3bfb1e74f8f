import ipaddress
import json
import random
import re
import uuid
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from engine import InvalidRequest, StructuredOutputsParams
from engine.grammar.rewriting.rewriter import SchemaError, rewrite
from engine.grammar.rewriting.source import KEYWORDS, Budget
from tests.engine.reply_harness import ReplyHarness
from tests.replies import DIGIT, TEMPLATES, WORD, record, tool
from tests.templates import PUBLISHED

TEXT, FLAG = {"type": "string"}, {"type": "boolean"}
A, B = ({"type": "object", "properties": {key: DIGIT}, "required": [key]} for key in "ab")
LOOSE = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT, "c": DIGIT}, "additionalProperties": False}
MAP = {"type": "object", "additionalProperties": DIGIT}
SET = {"type": "array", "uniqueItems": True}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    alive: bool = True


class Pack(pydantic.BaseModel):
    kind: Literal["pack", "herd"] = "pack"
    leader: Annotated["Cat | Pack", pydantic.Field(discriminator="kind")] | None = None


def answers(harness: ReplyHarness, schema, count=4):
    """Yields random answers that the schema's grammar allows, as text."""
    for seed in range(count):
        tokens = harness.random_walk(None, StructuredOutputsParams(json=schema), seed)
        if len(tokens) < 3000:
            yield harness.tokenizer.decode(tokens[:-1], skip_special_tokens=False)


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Cat | Pack, pydantic.Field(discriminator="kind")],
        set[Literal["a", "b", "c"]],
        dict[Literal["a", "b"], bool],
        dict[uuid.UUID, bool],
        dict[date, bool],
        *(Path, re.Pattern, pydantic.UUID4, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.IPvAnyAddress),
        *(ipaddress.IPv4Interface, ipaddress.IPv6Interface),
    ],
    ids=lambda kind: str(kind)[:40],
)
def test_pydantic_reads_every_answer_to_its_own_schema(harness, kind):
    model = pydantic.create_model("Form", value=(kind, ...))
    texts = list(answers(harness, model.model_json_schema()))
    assert texts and all(map(model.model_validate_json, texts))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (MAP | {"propertyNames": TEXT}, {"any": 1}, {"any": "1"}),
        (MAP | {"propertyNames": {"enum": ["a", "b"]}, "required": ["b"]}, {"a": 1, "b": 2}, {"b": 1, "c": 2}),
        (MAP | {"propertyNames": {"pattern": "^x", "maxLength": 3}}, {"xab": 1}, {"xabc": 1}),
        (LOOSE | {"propertyNames": {"pattern": "^[abd]$"}}, {"a": 1}, {"c": 1}),
        (SET | {"items": {"enum": [1, 2, 3]}}, [3, 1], [1, 1]),
        (SET | {"items": {"enum": list(range(6))}}, [1, 4, 5], [4, 4]),
        (SET | {"maxItems": 1}, ["a"], ["a", "b"]),
        ({"type": "array", "uniqueItems": False, "contains": {"const": 1}}, [1, 1], [2]),
        (TEXT | {"format": "uri-reference"}, "../a?b#c", "a b"),
        (TEXT | {"format": "colour", "x-order": 1, "deprecated": True}, "any text", 1),
        (TEXT | {"format": "cuid", "pattern": "^c[a-z]+$"}, "cab", "ab"),
        (TEXT | {"contentEncoding": "base64"}, "YQ==", "Y"),
        (TEXT | {"pattern": r"^(?=.*[A-Z])(?!.*\s).{4,64}$"}, "abCd", "ab Cd"),
        (TEXT | {"pattern": "(?i)^abc$"}, "aBc", "abd"),
        ({"oneOf": [A, B]}, {"b": 1}, {"a": 1, "b": 1}),
        (LOOSE | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1, "c": 1}, {"a": 1, "b": 1}),
        ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}, 6, 4),
        ({"anyOf": [{"not": {}}, WORD]}, "a", 1),
        (TEXT | {"not": {"enum": ["root", "a.b"]}}, "roots", "root"),
        (LOOSE | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}, {"a": 2}, {"a": 1}),
        (LOOSE | {"dependencies": {"a": ["c"]}}, {"a": 1, "c": 1}, {"a": 1}),
        (LOOSE | {"minProperties": 2, "maxProperties": 2}, {"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}),
        ({"allOf": [A, B], "unevaluatedProperties": False}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38}, -2.5, "1"),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "array", "items": [WORD, DIGIT], "additionalItems": False}, ["a", 1], ["a", 1, 1]),
        ({"type": "STRING", "enum": ["a"], "nullable": True, "pattern": None}, None, "b"),
        ({"type": "dict", "properties": {"a": {"type": "int", "required": True}}}, {"a": 1}, {}),
        ({"$id": "Node", **record(next={"anyOf": [FLAG, {"$ref": "Node"}]})}, {"next": {"next": True}}, {"next": 1}),
        (A | {"properties": {"a": MAP | {"propertyNames": {"format": "date"}}}}, {"a": {}}, {"a": {}, "b": 1}),
    ],
)
def test_a_keyword_is_rewritten_or_left_out(harness, schema, good, bad):
    structure = StructuredOutputsParams(json=schema)
    assert harness.allows(None, json.dumps(good), structure) and not harness.allows(None, json.dumps(bad), structure)


def random_schema(chooser, depth=0):
    def inner():
        return random_schema(chooser, depth + 1)

    def keys():
        return chooser.sample("abc", chooser.randint(1, 2))

    if depth > 2 or chooser.random() < depth / 4:
        leaves = [DIGIT, FLAG, WORD, {"const": "a"}, {"enum": ["a", "b", 1]}, {"minimum": 5}, {"required": keys()}]
        return chooser.choice([*leaves, {"$ref": "#/$defs/a"}, {"pattern": "^a"}, {"type": ["null", "object"]}])
    makers = {
        **dict.fromkeys(("oneOf", "anyOf", "allOf"), lambda: [inner(), inner()]),
        **dict.fromkeys(("not", "if", "then", "else", "items", "contains", "additionalProperties"), inner),
        **dict.fromkeys(("minProperties", "maxProperties", "maxItems"), lambda: chooser.randint(0, 2)),
        "propertyNames": lambda: chooser.choice([{"enum": keys()}, {"pattern": "^[ab]$"}]),
        "dependentRequired": lambda: {"a": keys()},
        "unevaluatedProperties": lambda: False,
        "uniqueItems": lambda: True,
        "required": keys,
    }
    shape = {"type": "object", "properties": {key: inner() for key in keys()}} if chooser.random() < 0.6 else {}
    chosen = chooser.sample(sorted(makers), chooser.randint(0, 2)) + ["oneOf"] * (chooser.random() < 0.3)
    return shape | {keyword: makers[keyword]() for keyword in chosen}


def test_whatever_a_rewritten_schema_allows_fits_the_original(harness):
    chooser, served = random.Random(0), 0
    values = [None, True, 1, 7, "a", "b", [], [1, 1], ["a"], {}, {"a": 1}, {"a": "a"}]
    for _ in range(SCHEMA_COUNT := 150):
        schema = random_schema(chooser) | {"$defs": {"a": A}}
        try:
            matcher = harness.matcher(None, StructuredOutputsParams(json=schema))
        except InvalidRequest:
            continue
        served += 1
        validator, fresh = jsonschema.Draft202012Validator(schema), matcher.compiled.result()
        for _ in range(60):
            value = {key: chooser.choice(values) for key in chooser.sample("abcd", chooser.randint(0, 3))}
            tokens = harness.tokens(json.dumps(value := chooser.choice([value, value, chooser.choice(values)])))
            assert fresh.validate_tokens(tokens) < len(tokens) or validator.is_valid(value), (schema, value)
    assert served > SCHEMA_COUNT / 2


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (SET, "uniqueItems at #/properties/x can be enforced only for items from an enum"),
        ({"items": {"pattern": r"(a)\1"}}, "pattern at #/properties/x/items isn't supported: it has a backreference"),
        ({"oneOf": [DIGIT, {"type": "number"}]}, "oneOf at #/properties/x has cases 1 and 0, which one value may both"),
        ({"$ref": "https://example.invalid/a"}, "$ref at #/properties/x points to 'https://example.invalid/a'"),
        ({"type": "text"}, "type at #/properties/x must be one of null, boolean"),
        (
            {"patternProperties": {"a": FLAG, "b": TEXT}},
            "patternProperties at #/properties/x has patterns that one key",
        ),
        (record(y=DIGIT | {"minimum": 10}), "no value fits the schema at #/properties/x"),
    ],
)
@pytest.mark.parametrize("form", ["hermes", "qwen-xml"])
def test_a_refusal_names_the_place_and_spares_a_tool_that_is_not_strict(harness, form, part, message):
    schema = record(n=DIGIT, x=part)
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        harness.checker.check(StructuredOutputsParams(json=schema), None)
    with pytest.raises(InvalidRequest, match=re.escape(message.removesuffix("#/properties/x"))):
        harness.checker.check(None, harness.reply(TEMPLATES[form], tools=[tool("f", schema, strict=True)]))
    reply = harness.checker.check(
        None, harness.reply(TEMPLATES[form], tools=[tool("f", schema)], tool_choice="required")
    )
    assert json.loads(reply.functions[0].schema)["required"] == ["n", "x"]


@pytest.mark.parametrize("form", TEMPLATES)
def test_no_schema_gets_a_tool_that_is_not_strict_refused(harness, form):
    chooser = random.Random(form)
    junk = [None, True, -1, 1e300, "(", "#", [], [1], [[]], {}, {"a<": 1}, {"$ref": "#"}, [{"$ref": "#"}], {"a": [{}]}]
    for _ in range(20):
        odd = {keyword: chooser.choice(junk) for keyword in chooser.sample(sorted(KEYWORDS), 3)}
        schemas = [
            random_schema(chooser) | odd,
            record(x=random_schema(chooser) | odd),
            {"not": odd, "oneOf": [odd, A]},
        ]
        tools = [tool("good", record(n=DIGIT)), *(tool(f"f{i}", schema) for i, schema in enumerate(schemas))]
        reply = harness.checker.check(None, harness.reply(TEMPLATES[form], tools=tools, tool_choice="required"))
        assert json.loads(reply.functions[0].schema) == record(n=DIGIT)


@pytest.mark.parametrize("keyword", ["items", "not"])
def test_a_schema_that_is_nested_past_the_limit_is_refused(harness, keyword):
    schema = DIGIT
    for _ in range(300):
        schema = {keyword: schema}
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        harness.checker.check(StructuredOutputsParams(json=schema), None)


def test_a_schema_that_multiplies_as_it_is_rewritten_is_refused(harness):
    schema = {"const": "x" * 100_000}
    for _ in range(3):
        schema = {"contains": schema, "minContains": 5}
    with pytest.raises(InvalidRequest, match="too many parts"):
        harness.checker.check(StructuredOutputsParams(json=schema), None)


def doubling(levels, last):
    """Returns definitions in which "0" refers to `last` by 2 to the power of `levels` paths."""
    return {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(levels)} | {str(levels): last}


FIRST, KEYS = {"$ref": "#/$defs/0"}, [f"k{i}" for i in range(1000)]


@pytest.mark.parametrize(
    "schema",
    [
        record(**{f"k{i}": {"pattern": f"x{i}(a|b$|c)d"} for i in range(5)}),
        {"oneOf": [TEXT, *[{"anyOf": []}] * 300]},
        {"$defs": {"0": {"const": KEYS * 10}}, "prefixItems": [SET | {"items": FIRST, "minItems": 2}] * 100},
    ],
    ids=["inner anchors", "empty cases", "large items"],
)
def test_rewriting_counts_all_its_work(schema):
    budget = Budget()
    budget.steps = 10_000
    with pytest.raises(SchemaError, match="too many parts"):
        rewrite(schema, strict=False, budget=budget)


def test_keys_that_are_required_by_many_paths_are_listed_once():
    schema = {"$defs": doubling(24, A), "anyOf": [FIRST, B], "unevaluatedProperties": False}
    assert len(json.dumps(rewrite(schema))) < 5000


def test_a_request_s_tools_share_the_limit_on_rewriting(harness):
    costly = record(a={"contains": {"const": "x" * 10_000}, "minContains": 400})  # over half of the limit

    def functions(*strict):
        tools = [tool(f"f{i}", costly, strict=flag) for i, flag in enumerate(strict)]
        return harness.reply(TEMPLATES["hermes"], tools=tools, tool_choice="required").functions

    assert [bool(one.schema) for one in functions(False, False, True)] == [True, False, True]
    with pytest.raises(InvalidRequest, match=r"tools\[1\].* too many parts"):
        functions(True, True)


def test_a_pattern_that_many_tools_have_is_counted_once(harness):
    tools = [tool(f"f{i}", record(a=TEXT | {"pattern": r"^(?!.*\.\.)[a-z.]+$"}), strict=True) for i in range(100)]
    assert all(one.schema for one in harness.reply(TEMPLATES["hermes"], tools=tools).functions)


@pytest.mark.parametrize("template", ["qwen3_coder_v2", "diffusion_gemma", "lfm2_2_5"])
def test_schemas_that_are_true_or_false_suit_every_notation(special_harness, template):
    parts = {"a": True, "b": {"not": {}}, "c": {"anyOf": [False, WORD]}, "d": {"type": "array", "items": False}}
    reply = special_harness.reply(PUBLISHED[template], tools=[tool("f", {"properties": parts}, strict=True)])
    assert special_harness.checker.check(None, reply) == reply


def test_the_same_tool_twice_is_one_tool(harness):
    builder, chat = harness.builder(TEMPLATES["hermes"]), [{"role": "user", "content": "?"}]
    again = tool("f", dict(reversed(A.items())), strict=False)
    assert builder.from_chat(chat, tools=[tool("f", A), again]) == builder.from_chat(chat, tools=[tool("f", A)])
