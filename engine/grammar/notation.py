"""Writes the grammar of tool arguments in a notation that is nearly JSON: Gemma's, or a Python call's.

A part of a schema with rules that aren't followed here, such as a pattern, is written as JSON. The parser reads that
too.
"""

import json
import re
from typing import Any

from engine.grammar.argument_types import MAX_DEPTH, NULLS, SchemaTypes
from engine.grammar.formats import BARE_KEY, Notation
from engine.grammar.rules import Rules, any_literal, literal, regex
from engine.grammar.schemas import NOTES, PLAIN_OBJECT, Schema, properties

NEUTRAL_KEYWORDS = NOTES | {"$schema", "$defs", "definitions"}
SHAPING = PLAIN_OBJECT | {"items", "minItems", "maxItems", "minLength", "maxLength"}  # none constrains null
COMMA = "/, ?/"
BOOLEANS = ("true", "false", "True", "False")
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
ESCAPE = r"""\\["'\\/bfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}"""  # never a surrogate
PYTHON_STRING = "|".join(rf"{quote}([^{quote}\\]|{ESCAPE})*{quote}" for quote in "'\"")


class NotationGrammar:
    """Translates one function's JSON schema into Lark rules. Its methods return Lark expressions."""

    def __init__(self, rules: Rules, notation: Notation, schema: Schema, name: str) -> None:
        """`name` keeps the rules for this schema's references apart from those of the other functions."""
        self._rules = rules
        self._notation = notation
        self._root = schema
        self._name = name
        self._types = SchemaTypes(schema)

    def write(self) -> str:
        notation = self._notation
        if not _is_plain_object(self._root):
            whole = self._rules.json(self._root)
            return f'"(**" {whole} ")"' if notation.brackets == "()" else whole
        members = self._members(self._root, notation.assign, 0, bare=True)
        return f"{literal(notation.brackets[0])} {members} {literal(notation.brackets[1])}"

    def _value(self, part: Any, depth: int) -> str:
        if part is True or (isinstance(part, dict) and part.keys() <= NEUTRAL_KEYWORDS):
            return self._rules.recursive("any value", self._any_value)
        written = self._native(part, depth + 1) if isinstance(part, dict) and depth < MAX_DEPTH else None
        return self._rules.rule(written) if written else self._rules.json_part(part, self._root)

    def _native(self, part: Schema, depth: int) -> str | None:
        """Writes a part in the notation itself, or returns None if only JSON's grammar can enforce it."""
        keywords, kind, allowed = part.keys() - NEUTRAL_KEYWORDS, part.get("type"), self._types.allowed(part)
        if allowed.exact and allowed.types and allowed.types <= {"string", "null"}:
            strings = [self._string(allowed.texts)] if "string" in allowed.types else []
            return " | ".join([*strings, *map(literal, NULLS if "null" in allowed.types else ())])
        if keywords == {"$ref"} and isinstance(target := self._types.resolve(part["$ref"]), dict):
            return self._rules.recursive(f"{self._name} {id(target)}", lambda: self._value(target, depth))
        if len(keywords) == 1 and isinstance(cases := part.get("anyOf") or part.get("allOf"), list):
            is_union = "anyOf" in part or len(cases) == 1
            return " | ".join(self._value(case, depth) for case in cases) if is_union else None
        if isinstance(kind, list) and len(kind) == 2 and "null" in kind and keywords <= SHAPING:
            other = {**part, "type": kind[kind[0] == "null"]}
            return f"{self._value(other, depth)} | {any_literal(NULLS)}"
        if kind == "object" and _is_plain_object(part):
            return self._object(part, depth)
        if kind == "array" and keywords <= {"type", "items", "minItems", "maxItems"}:
            return self._array(part, depth)
        if kind == "string" and self._notation.quote and keywords <= {"type", "minLength", "maxLength"}:
            least, most = _bounds(part, "minLength", "maxLength")
            return self._bounded_string(least, most) if least is not None else None
        return any_literal(BOOLEANS) if kind == "boolean" and keywords == {"type"} else None

    def _any_value(self) -> str:
        simple = [self._string(None), regex(NUMBER), any_literal([*BOOLEANS, *NULLS])]
        return " | ".join([*simple, self._object({}, 0), str(self._array({}, 0))])

    def _array(self, part: Schema, depth: int) -> str | None:
        least, most = _bounds(part, "minItems", "maxItems")
        if least is None or part.get("items") is False:
            return None
        item = self._value(part.get("items", True), depth)
        more = "" if most == 1 else f"({COMMA} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, part: Schema, depth: int) -> str:
        return f'"{{" {self._members(part, ":", depth, bare=bool(self._notation.quote))} "}}"'

    def _members(self, part: Schema, assign: str, depth: int, *, bare: bool) -> str:
        """Writes an object's keys and values, without its brackets. With `bare`, keys need no quotes."""
        rules, named, others = self._rules, list(properties(part)), part.get("additionalProperties", True)
        if not named and not part.get("properties") and others is not False:
            key = f"{regex(BARE_KEY)} | {self._string(None)}" if bare else self._string(None)
            member = f"({key}) /{assign} ?/ {self._value(others, depth)}"
            return f"({member} ({COMMA} {member})*)?"
        if self._notation.sorts_keys:
            named.sort(key=lambda pair: pair[0].lower())
        required = set(part.get("required", []))
        opening = following = '""'  # the members from here on: as an object's first, and after another
        for name, inner in reversed(named):
            key = literal(name) if bare and re.fullmatch(BARE_KEY, name) else self._string(frozenset([name]))
            member = f"{rules.terminal(f'({key}) /{assign} ?/')} {self._value(inner, depth)}"
            opening = rules.rule(f"{member} {following}" + ("" if name in required else f" | {opening}"))
            following = rules.rule(f"({COMMA} {member}){'' if name in required else '?'} {following}")
        return opening

    def _string(self, texts: frozenset[str] | None) -> str:
        """Writes a quoted string: one of `texts`, or any if that is None."""
        quote = self._notation.quote
        if texts is None:
            quoted = f"{literal(quote)} (ANY & ~(ANY {literal(quote)} ANY)) {literal(quote)}"
            return self._rules.terminal(quoted if quote else regex(PYTHON_STRING))
        written = []
        for text in sorted(texts):
            if quote and quote not in text:
                written.append(quote + text + quote)
                continue
            written.append(json.dumps(text, ensure_ascii=False))
            written += [] if quote or re.search(r"['\\]", text) else [f"'{text}'"]
        return self._rules.terminal(any_literal(written))

    def _bounded_string(self, least: int, most: int | None) -> str:
        """Writes a string of bounded length, which ends at the first quote after a start that can't begin a quote.

        Excluding the quote from a counted text would say the same, but is too slow to match.
        """
        quote = self._notation.quote
        first, second = map(re.escape, quote[:2])
        starts = {f"[^{first}]": least, f"([^{first}]|{first}[^{first}{second}])": 2 * least}  # with its max length
        texts = [
            f"{start}{{{least}}}(?s:.{{0,{most - longest if most else ''}}})"
            for start, longest in starts.items()
            if not most or most >= longest
        ]
        return self._rules.rule(f"{literal(quote)} {regex('|'.join(texts))} {literal(quote)}", lazy=True)


def _is_plain_object(part: Schema) -> bool:
    required = part.get("required", [])
    named = isinstance(required, list) and all(isinstance(key, str) for key in required)
    return part.keys() <= PLAIN_OBJECT and named and isinstance(part.get("properties", {}), dict)


def _bounds(part: Schema, low: str, high: str) -> tuple[int | None, int | None]:
    """Returns a part's minimum and maximum. A maximum of None is no limit.

    A minimum of None means that the bounds are unusual, and are left to JSON's grammar.
    """
    least, most = part.get(low, 0), part.get(high)
    valid = type(least) is int and least >= 0 and (high not in part or (type(most) is int and most >= max(least, 1)))
    return (least, most) if valid else (None, None)
