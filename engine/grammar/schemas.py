"""Tightens and embeds the JSON schemas of answers and tool arguments. What fits the result fits the caller's own."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

# Keywords that only annotate a schema, and constrain nothing.
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
PLAIN_OBJECT = NOTES | {"type", "properties", "required", "additionalProperties", "$schema", "$defs", "definitions"}
LOCAL_REFERENCE = '"$ref": "#'
VALUES = {"enum", "const"}
SHAPES = {"properties", "required", "additionalProperties", "minProperties", "items", "prefixItems"}


def closed(text: str) -> Schema:
    """Parses a rewritten schema, and forbids the keys that an object doesn't list, unless it asks for others.

    JSON Schema allows other keys by default, and a model that may add them often does so until its token limit.
    """
    schema = json.loads(text)
    parts = list(_parts([schema], schema))
    combined = set(map(id, _parts(list(filter(_combines, parts)), schema)))
    for part in parts:
        lists_keys = part.get("properties") and _lists_its_keys(part) and "patternProperties" not in part
        if lists_keys and id(part) not in combined:
            part.setdefault("additionalProperties", False)
    return schema


def arguments_schema(parameters: Schema) -> Schema:
    """Returns the schema for a tool's arguments: an object that is closed where the caller left it open."""
    schema = closed(json.dumps({**parameters, "type": "object"}))
    if schema.keys() <= PLAIN_OBJECT and _lists_its_keys(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def shape_of(schema: Schema) -> Schema:
    """Returns a rewritten schema with only its types, keys and choices, which nearly always compile."""
    shape = json.loads(json.dumps(schema))
    for part in list(_parts([shape], shape)):
        if "patternProperties" in part:
            part.pop("additionalProperties", None)
        kept = {"$ref", "$defs"} if "$ref" in part else PLAIN_OBJECT | VALUES | {"items", "prefixItems"}
        for keyword in part.keys() - kept - ({"anyOf"} if part is not shape and not _combines(part) else set()):
            del part[keyword]
    return shape


def _parts(starts: list[Any], root: Schema) -> Iterator[Schema]:
    """Yields these parts of a rewritten schema, and each that they hold or refer to, once."""
    pending, seen = list(starts), set()
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            for keyword in part.keys() - VALUES - {"$defs"}:
                inner = part[keyword]
                pending += inner.values() if keyword in ("properties", "patternProperties") else [inner]
            if "$ref" in part:
                pending.append(root["$defs"][part["$ref"].rpartition("/")[2]])


def _combines(part: Schema) -> bool:
    """Returns whether a part holds one value to several schemas. Closing one could shut out the keys of another."""
    kinds = sum(not part.keys().isdisjoint(kind) for kind in (SHAPES, VALUES, {"$ref"}, {"anyOf"}, {"allOf"}))
    return len(part.get("allOf", ())) > 1 or kinds > 1


def _lists_its_keys(part: Schema) -> bool:
    """Returns whether an object's schema can be met with only the properties that it lists."""
    named, required = part.get("properties"), part.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list) or "minProperties" in part:
        return False
    return all(key in named for key in required if isinstance(key, str))


def properties(schema: Schema) -> Iterator[tuple[str, Any]]:
    """Yields each key that an object's schema allows by name or requires, with the schema of its value."""
    named, required = schema.get("properties"), schema.get("required")
    named = named if isinstance(named, dict) else {}
    required = required if isinstance(required, list) else []
    yield from ((key, inner) for key, inner in named.items() if inner is not False or key in required)
    for key in required:
        if isinstance(key, str) and key not in named:
            yield key, schema.get("additionalProperties", {})


def embed_schema(inner: Any, whole: Schema) -> tuple[Any, Schema]:
    """Returns `inner`, which is `whole` or a part of it, for use in another schema, and the `$defs` it needs there."""
    if LOCAL_REFERENCE not in json.dumps(inner):
        return inner, {}
    text = json.dumps([inner, {"home": {name: value for name, value in whole.items() if name != "$id"}}])
    return tuple(json.loads(text.replace(LOCAL_REFERENCE, LOCAL_REFERENCE + "/$defs/home")))
