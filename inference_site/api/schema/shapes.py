"""Short ways to write JSON Schema."""

from collections.abc import Iterable
from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
FLAG: Schema = {"type": "boolean"}
NUMBER: Schema = {"type": "number"}
COUNT: Schema = {"type": "integer", "minimum": 0}
OBJECT: Schema = {"type": "object"}
NULL: Schema = {"type": "null"}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def integer(low: int, high: int) -> Schema:
    return {"type": "integer", "minimum": low, "maximum": high}


def number(low: float, high: float) -> Schema:
    return {"type": "number", "minimum": low, "maximum": high}


def one_of(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


def either(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def maybe(schema: Schema) -> Schema:
    return either(*schema.get("anyOf", [schema]), NULL)


def array(item: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": item, **bounds}


def mapping(value: Schema, **rules: Any) -> Schema:
    return {"type": "object", "additionalProperties": value, **rules}


def sent(optional: Iterable[str] = (), /, **fields: Schema) -> Schema:
    """An object of ours, which has these fields and no others."""
    required = [name for name in fields if name not in optional]
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}


def accepted(required: Iterable[str] = (), /, **fields: Schema) -> Schema:
    """An object of a caller's. A field that may be left out may be null, and unknown ones are ignored."""

    def optional(schema: Schema) -> Schema:
        notes: Schema = {name: schema[name] for name in ("description", "default") if name in schema}
        return {**maybe({name: value for name, value in schema.items() if name not in notes}), **notes}

    properties = {name: schema if name in required else optional(schema) for name, schema in fields.items()}
    return {"type": "object", "properties": properties, "required": list(required)}


def noted(schema: Schema, description: str, **notes: Any) -> Schema:
    return {**schema, "description": description, **notes}
