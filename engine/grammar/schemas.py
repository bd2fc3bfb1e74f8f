"""Tightens and embeds the JSON schemas of answers and tool arguments. What fits the result fits the caller's own."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

# Keywords that only annotate a schema, and constrain nothing.
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
PLAIN_OBJECT = NOTES | {"type", "properties", "required", "additionalProperties", "$schema", "$defs", "definitions"}
LOCAL_REFERENCE = '"$ref": "#'
SCHEMA_MAPS = {"properties", "$defs", "definitions"}
VALUES = {"enum", "const"}
SHAPES = {"properties", "required", "additionalProperties", "minProperties", "items", "prefixItems"}


def closed(text: str) -> Schema:
    """Parses a schema, and forbids the keys that an object doesn't list, unless it asks for others.

    JSON Schema allows other keys by default, and a model that may add them often does so until its token limit.
    """
    schema = json.loads(text)
    parts = list(_parts(schema))
    if not any(map(_combines, parts)):
        for part in parts:
            if part.get("properties") and _lists_its_keys(part):
                part.setdefault("additionalProperties", False)
    return schema


def arguments_schema(parameters: Schema) -> Schema:
    """Returns the schema for a tool's arguments: an object that is closed where the caller left it open."""
    schema = closed(json.dumps({**parameters, "type": "object"}))
    if schema.keys() <= PLAIN_OBJECT and _lists_its_keys(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _parts(schema: Schema) -> Iterator[Schema]:
    """Yields the schema and every object under a keyword that doesn't hold data, since a reference may point there."""
    pending: list[Any] = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            yield part
            for keyword in part.keys() - NOTES - VALUES:
                inner = part[keyword]
                pending += inner.values() if keyword in SCHEMA_MAPS and isinstance(inner, dict) else [inner]


def _combines(part: Schema) -> bool:
    """Returns whether a part holds one value to several schemas. Closing one could shut out the keys of another."""
    several = isinstance(every := part.get("allOf"), list) and len(every) > 1
    kinds = sum(not part.keys().isdisjoint(kind) for kind in (SHAPES, VALUES, {"$ref"}, {"anyOf"}, {"allOf"}))
    return several or kinds > 1 or "oneOf" in part or "patternProperties" in part


def _lists_its_keys(part: Schema) -> bool:
    """Returns whether an object's schema can be met with only the properties that it lists."""
    named, required = part.get("properties"), part.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list) or "minProperties" in part:
        return False
    return all(key in named for key in required if isinstance(key, str))


def properties(schema: Schema) -> Iterator[tuple[str, Any]]:
    """Yields each key that an object's schema lists or requires, with the schema of its value."""
    named, required = schema.get("properties"), schema.get("required")
    named = named if isinstance(named, dict) else {}
    yield from named.items()
    for key in required if isinstance(required, list) else ():
        if isinstance(key, str) and key not in named:
            yield key, schema.get("additionalProperties", {})


def embed_schema(inner: Any, whole: Schema) -> tuple[Any, Schema]:
    """Returns `inner`, which is `whole` or a part of it, for use in another schema, and the `$defs` it needs there."""
    if LOCAL_REFERENCE not in json.dumps(inner):
        return inner, {}
    text = json.dumps([inner, {"home": {name: value for name, value in whole.items() if name != "$id"}}])
    return tuple(json.loads(text.replace(LOCAL_REFERENCE, LOCAL_REFERENCE + "/$defs/home")))
