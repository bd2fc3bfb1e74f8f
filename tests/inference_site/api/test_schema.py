"""The schema and the docs, held to the parser, the routes and the SDK."""

import re
from collections import Counter

import pytest
from django.urls import resolve
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextFields

from engine import InvalidRequest
from engine.types import FIELD
from inference_site.api import urls
from inference_site.api.schema.views import document
from tests.e2e.asking import fitting
from tests.e2e.service import ROOT
from tests.inference_site.api.test_parsing import UNSUPPORTED, parsed

BODIES = document()["components"]["schemas"]
BASES = {
    "ChatRequest": {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "logprobs": True},
    "CompletionRequest": {"model": "m", "prompt": "Hi"},
}


@pytest.mark.parametrize("name", BASES)
def test_the_schema_has_exactly_the_fields_that_the_parser_reads(name):
    def is_read(field, fields):
        try:
            return field not in parsed(BASES[name] | fields, chat=name == "ChatRequest").ignored_fields
        except InvalidRequest as error:
            return error.param.partition("[")[0] == field

    candidates = {*ChatFields.__annotations__, *TextFields.__annotations__, "unknown"}
    candidates |= {field for schema in BODIES.values() for field in schema.get("properties", ())}
    assert {field for field in candidates if is_read(field, {field: [[None]]})} == BODIES[name]["properties"].keys()
    inner = {field for field in candidates if is_read(f"{FIELD}.{field}", {FIELD: {"regex": "a", field: [[None]]}})}
    assert inner == BODIES["StructuredOutputs"]["properties"].keys()


@pytest.mark.parametrize("name", BASES)
def test_the_schema_allows_null_for_every_optional_field(name):
    fitting(name, dict.fromkeys(BODIES[name]["properties"]) | BASES[name] | {"stream_options": {"include_usage": None}})


@pytest.mark.parametrize("name", BASES)
def test_the_schemas_bounds_are_the_parsers(name):
    for field, schema in BODIES[name]["properties"].items():
        bounds = schema.get("anyOf", [schema])[0]
        for bound, step in [("minimum", -1), ("maximum", 1)]:
            if bound in bounds:
                parsed(BASES[name] | {field: bounds[bound]})
                with pytest.raises(InvalidRequest, match=field):
                    parsed(BASES[name] | {field: bounds[bound] + step})


def test_the_schema_has_every_route_and_method():
    described = {resolve(re.sub(r"\{\w+\}", "1", path)).func: item for path, item in document()["paths"].items()}
    for pattern in urls.urlpatterns:
        if view := getattr(pattern.callback, "view_class", None):
            methods = {method for method in ("get", "post", "put", "patch", "delete") if hasattr(view, method)}
            assert described[pattern.callback].keys() - {"parameters"} == methods


def test_one_table_in_the_docs_says_truly_what_becomes_of_every_field():
    rows = re.findall(r"^\| (.*) \| (honour|refuse|ignore) \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    listed = [(name, fate) for names, fate in rows for name in re.findall(r"`([a-z]\w*)`(?!\))", names)]
    assert max(Counter(name for name, _ in listed).values()) == 1
    fates, read = dict(listed), {field for name in BASES for field in BODIES[name]["properties"]}
    assert fates.keys() >= {*ChatFields.__annotations__, *TextFields.__annotations__}
    assert {name for name in fates if fates[name] != "ignore"} == read
    assert {name for name in fates if fates[name] == "refuse"} == {*UNSUPPORTED, "best_of"}
