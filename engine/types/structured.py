"""Structured outputs' settings, under vLLM's names. Whether one can be enforced is known only once it is compiled."""

import json
from dataclasses import dataclass
from typing import Any

from engine.types.checks import Validator
from engine.types.errors import InvalidRequest

FIELD = "structured_outputs"
KINDS = ("json", "json_object", "regex", "choice", "grammar")
MAX_CHARACTERS = 2**20

_check = Validator(InvalidRequest)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The constraint on an answer. Exactly one of the fields in `KINDS` must be set."""

    json: str | dict[str, Any] | None = None  # a JSON schema, which is kept as text
    json_object: bool | None = None
    regex: str | None = None
    choice: tuple[str, ...] | None = None
    grammar: str | None = None  # GBNF or Lark
    disable_any_whitespace: bool = False  # JSON on one line
    whitespace_pattern: str | None = None  # a regex for what may stand between JSON's tokens

    def __post_init__(self) -> None:
        if self.json_object is not None:
            _check.boolean(f"{FIELD}.json_object", self.json_object)
        _check.boolean(f"{FIELD}.disable_any_whitespace", self.disable_any_whitespace)
        given = [kind for kind in KINDS if getattr(self, kind) is not None and (kind != KINDS[1] or self.json_object)]
        if len(given) != 1:
            raise InvalidRequest(f"{FIELD} must have exactly one of {', '.join(KINDS)}.", FIELD)
        if self.json is not None:
            object.__setattr__(self, "json", schema_text(f"{FIELD}.json", self.json))
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or {type(one) for one in self.choice} != {str}:
                _check.refuse(f"{FIELD}.choice", self.choice, "a list of at least one string")
            _check_text(f"{FIELD}.choice", "|".join(self.choice))
            object.__setattr__(self, "choice", tuple(self.choice))
        for name in ("regex", "grammar", "whitespace_pattern"):
            if (text := getattr(self, name)) is not None:
                _check_text(f"{FIELD}.{name}", text)


def schema_text(field: str, schema: Any) -> str:
    """Validates a JSON schema that is given as an object or as text, and returns it as text.

    Its properties keep their order, which is their order in the answer.
    """
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(parsed, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{field} isn't valid JSON: {error}", field) from error
    if not isinstance(parsed, dict):
        _check.refuse(field, schema, "a JSON schema, as an object")
    _check_text(field, text)
    return text


def _check_text(field: str, text: Any) -> None:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS or text.encode(errors="replace").decode() != text:
        _check.refuse(field, text, f"text of at most {MAX_CHARACTERS} whole characters")
