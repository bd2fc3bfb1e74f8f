"""The output columns: from a list or a JSON schema to what the model is asked for, and from its answer to cells."""

import json
import math
import re
from typing import Any

from inference_site.tables.layout import fold
from inference_site.tables.values import TableError, Value

ANSWER = "Answer"
MAX_OUTPUTS = 100
MAX_CHARACTERS = 100_000
EXACT = 10**15  # a spreadsheet rounds a larger number, so it is written as text
TYPES = {
    **dict.fromkeys(("", "text", "string"), "string"),
    **dict.fromkeys(("number", "float", "decimal"), "number"),
    **dict.fromkeys(("integer", "int", "whole number"), "integer"),
    **dict.fromkeys(("yes/no", "true/false", "boolean", "bool"), "boolean"),
}
WORDS = {"string": "text", "number": "a number", "integer": "a whole number", "boolean": "true or false"}
SCHEMA_WORDS = {"type", "properties", "enum", "anyOf", "oneOf", "$ref"}

Json = dict[str, Any]


class Outputs:
    """The columns that an answer fills. With no description, there is one, of free text. Raises `TableError`."""

    def __init__(self, description: str) -> None:
        if len(description) > MAX_CHARACTERS:
            raise TableError(f"The output columns are described in more than {MAX_CHARACTERS:,} characters.")
        text = description.lstrip("\N{BYTE ORDER MARK}").strip()
        self.schema = _from_json(text) if text.startswith(("{", "[")) else _from_list(text) if text else None
        self._fields: Json = (self.schema or {}).get("properties") or {}
        if not isinstance(self._fields, dict) or len(self._fields) > MAX_OUTPUTS:
            raise TableError(f"There can be at most {MAX_OUTPUTS} output columns, each a property of the schema.")
        self.names = list(self._fields) or [ANSWER]
        self.instruction = self._instruction()

    def cells(self, answer: str) -> list[Value]:
        """Returns a value for each column. Raises `ValueError` if the answer isn't whole."""
        if self.schema is None:
            return [answer.strip()]
        parsed = json.loads(answer)
        if not self._fields:
            return [_value(parsed)]
        if not isinstance(parsed, dict):
            raise ValueError("It isn't an object.")
        return [_value(parsed.get(name)) for name in self._fields]

    def _instruction(self) -> str:
        """Returns what follows each prompt. The schema forces the answer's form, but the model never sees it."""
        if self.schema is None:
            return ""
        if not self._fields:
            return f"\n\nAnswer in JSON, with {_describe(self.schema)}."
        lines = (f"- {_json(name)}: {_describe(field)}" for name, field in self._fields.items())
        return "\n\nAnswer in JSON, with these fields:\n" + "\n".join(lines)


def _from_list(text: str) -> Json:
    """Returns the schema for lines such as "Mood: good, bad" and "Score: integer"."""
    fields: Json = {}
    for line in filter(str.strip, text.splitlines()):
        name, _, kind = (part.strip() for part in line.partition(":"))
        if not name or fold(name) in map(fold, fields):
            raise TableError(f"Each output column needs a name of its own, and “{line[:100]}” has none.")
        separator = next((one for one in "|;," if one in kind), "/")
        choices = list(dict.fromkeys(filter(None, map(str.strip, kind.split(separator)))))
        if plain := TYPES.get(re.sub(r" ?/ ?", "/", fold(kind))):
            fields[name] = {"type": plain}
        elif len(choices) > 1:
            fields[name] = {"type": "string", "enum": choices}
        else:
            raise TableError(
                f"The output column “{name[:100]}” must be text, number, integer, yes/no, or two or more choices with "
                f"commas between them, not “{kind[:100]}”."
            )
        if len(fields) > MAX_OUTPUTS:
            break
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _from_json(text: str) -> Json:
    """Returns a JSON schema, which may be wrapped as in a request's `response_format`."""
    try:
        schema = json.loads(text)
        json.dumps(schema, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise TableError(f"The schema isn't valid JSON: {error}.") from error
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not (isinstance(schema, dict) and schema.keys() & SCHEMA_WORDS):
        raise TableError('The schema must be a JSON schema, such as {"type": "object", "properties": {…}}.')
    if isinstance(fields := schema.get("properties"), dict):  # what it leaves open would have no column, or no value
        return {"type": "object", "required": list(fields), "additionalProperties": False} | schema
    return schema


def _describe(field: Any) -> str:
    if not isinstance(field, dict):
        return "any value"
    if isinstance(choices := field.get("enum"), list):
        kind = f"one of {', '.join(map(_json, choices))}"
    else:
        kind = WORDS.get(str(field.get("type")), f"a value of the schema {_json(field)}")
    return f"{kind} ({field['description']})" if field.get("description") else kind


def _value(parsed: Any) -> Value:
    if isinstance(parsed, dict | list):
        return _json(parsed)
    if isinstance(parsed, int) and abs(parsed) >= EXACT:
        return str(parsed)
    if isinstance(parsed, float) and not math.isfinite(parsed):
        raise ValueError("It is too large a number.")
    return parsed


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
