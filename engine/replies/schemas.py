"""A function's parameters as the schemas that its arguments are held to."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from engine.replies.formats import Pairs

Schema = dict[str, Any]

NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
PLAIN_OBJECT = NOTES | {"type", "properties", "required", "additionalProperties", "$schema", "$defs", "definitions"}
LOCAL_REFERENCE = '"$ref": "#'


def arguments_schema(parameters: Schema) -> Schema:
    """An object, and where the schema leaves it open, one with no arguments but those that it names."""
    schema = {**parameters, "type": "object"}
    named, required = schema.get("properties"), schema.get("required", [])
    if isinstance(named, dict) and isinstance(required, list) and schema.keys() <= PLAIN_OBJECT:
        unnamed = [key for key in required if isinstance(key, str) and key not in named]
        return schema if unnamed else {"additionalProperties": False, **schema}
    return schema


def properties(schema: Schema) -> Iterator[tuple[str, Any]]:
    named, required = schema.get("properties"), schema.get("required")
    named = named if isinstance(named, dict) else {}
    yield from named.items()
    for key in required if isinstance(required, list) else ():
        if isinstance(key, str) and key not in named:
            yield key, schema.get("additionalProperties", {})


def embedded(inner: Any, whole: Schema) -> tuple[Any, Schema]:
    """`inner`, which is `whole` or a part of it, for use in another schema, and the `$defs` that it needs there."""
    if LOCAL_REFERENCE not in json.dumps(inner):
        return inner, {}
    text = json.dumps([inner, {"home": {name: value for name, value in whole.items() if name != "$id"}}])
    return tuple(json.loads(text.replace(LOCAL_REFERENCE, LOCAL_REFERENCE + "/$defs/home")))


def text_keys(parameters: Schema, pairs: Pairs | None, *, enforced: bool) -> tuple[str, ...]:
    """The arguments that are written unquoted. One with rules to enforce is written as JSON, unless it is an enum."""

    def is_text(schema: Any) -> bool:
        if pairs is None or not isinstance(schema, Mapping) or schema.get("type") != "string":
            return False
        listed = schema.get("enum", [""])
        plain = isinstance(listed, list) and all(isinstance(v, str) and pairs.after_value not in v for v in listed)
        return not enforced or (plain and bool(listed) and schema.keys() <= NOTES | {"type", "enum"})

    return tuple(key for key, schema in properties(parameters) if is_text(schema))
