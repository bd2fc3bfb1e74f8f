"""Finds the types of tool arguments that a model writes between tags, where `3.10` may be a number or a string."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote

from engine.grammar.schemas import NOTES, Schema, properties
from engine.types.messages import Argument

MAX_DEPTH = 32  # of references and combinations. What lies deeper may have any type.
MAX_TEXTS = 4096  # in a union of enums. A larger one may be any string.
TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
ANY_TYPE = frozenset(TYPES.values())
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # some templates teach these spellings
NULLS = ("null", "None")
KNOWN_KEYWORDS = NOTES | {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}


class AllowedValues(NamedTuple):
    """An upper bound on the values that a schema allows."""

    types: frozenset[str] = ANY_TYPE
    texts: frozenset[str] | None = None  # the allowed strings, if the schema lists them
    exact: bool = True  # it allows every one of these strings, and null if that is among the types

    @property
    def is_text(self) -> bool:
        """Whether it allows strings, and nothing else but null."""
        return self.types - {"null"} == {"string"}

    def intersect(self, other: "AllowedValues") -> "AllowedValues":
        listed = [texts for texts in (self.texts, other.texts) if texts is not None]
        texts = reduce(frozenset.intersection, listed) if listed else None
        types = self.types & other.types
        return AllowedValues(types - {"string"} if texts == frozenset() else types, texts, self.exact and other.exact)


class SchemaTypes:
    """Finds what the parts of one schema allow. Each part is looked at once, however many refer to it."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._found: dict[int, tuple[Any, AllowedValues]] = {}  # by id, with the part so that its id isn't reused

    def allowed(self, part: Any, depth: int = 0) -> AllowedValues:
        """Returns the values that a part of the schema allows."""
        if not isinstance(part, dict) or depth > MAX_DEPTH:
            return AllowedValues(frozenset()) if part is False else AllowedValues(exact=False)
        if id(part) not in self._found:
            self._found[id(part)] = part, AllowedValues(exact=False)  # for a part that refers to itself
            own = AllowedValues(exact=part.keys() <= KNOWN_KEYWORDS)
            self._found[id(part)] = part, reduce(AllowedValues.intersect, self._constraints(part, depth + 1), own)
        return self._found[id(part)][1]

    def resolve(self, reference: Any) -> Any:
        """Returns the part that a local `$ref` points to, or None."""
        with suppress(LookupError, TypeError, ValueError):
            start, *path = unquote(str(reference)).split("/")
            part: Any = {"#": self._root}[start]
            for step in path:
                part = part[int(step) if isinstance(part, list) else step.replace("~1", "/").replace("~0", "~")]
            return part
        return None

    def named(self) -> dict[str | None, AllowedValues]:
        """Returns what each argument may be, from wherever the top of the schema describes it.

        The key None stands for all the arguments that it doesn't name.
        """
        found: dict[str | None, list[AllowedValues]] = {}
        pending, seen = [self._root], set()
        while pending:
            if not isinstance(part := pending.pop(), dict) or id(part) in seen:
                continue
            seen.add(id(part))
            patterns = part.get("patternProperties")
            others = [part.get("additionalProperties"), *(patterns.values() if isinstance(patterns, dict) else ())]
            for key, inner in [*properties(part), *((None, other) for other in others if other)]:
                found.setdefault(key, []).append(self.allowed(inner))
            pending.append(self.resolve(part.get("$ref")))
            pending += (case for keyword in ("allOf", "anyOf", "oneOf") for case in _list(part.get(keyword)))
        return {key: _union([one for one in cases if one.types != ANY_TYPE] or cases) for key, cases in found.items()}

    def _constraints(self, part: Schema, depth: int) -> Iterator[AllowedValues]:
        """Yields what each keyword of the part allows by itself."""
        if "type" in part:
            named = {name for name in _list(part["type"]) or [part["type"]] if isinstance(name, str)}
            implied = {"integer"} if "number" in named else set()
            yield AllowedValues(frozenset(named | implied | ({"null"} if part.get("nullable") is True else set())))
        for values in ([part["enum"]] if "enum" in part else []) + ([[part["const"]]] if "const" in part else []):
            texts = frozenset(value for value in _list(values) if isinstance(value, str))
            yield AllowedValues(frozenset(TYPES[type(value)] for value in _list(values)), texts)
        if "$ref" in part:
            yield self.allowed(self.resolve(part["$ref"]), depth)
        yield from (self.allowed(case, depth) for case in _list(part.get("allOf")))
        for keyword in ("anyOf", "oneOf"):
            if keyword in part:
                union = _union(cases := [self.allowed(case, depth) for case in _list(part[keyword])])
                overlaps = keyword == "oneOf" and sum(len(case.types) for case in cases) > len(union.types)
                yield union._replace(exact=False) if overlaps else union


def classify_arguments(parameters: Schema, end: str, *, enforced: bool) -> tuple[tuple[str, ...], tuple[Argument, ...]]:
    """Returns the keys of the string arguments, and the other arguments whose text doesn't show their type.

    `end` is the tag that closes a value. Where the schema is enforced, an argument with further rules, such as a
    pattern, is in neither group: it is written as JSON.
    """
    text_keys, typed, named = [], [], SchemaTypes(parameters).named()
    for key, allowed in named.items():
        if enforced and not (key is not None and allowed.is_text and allowed.exact):
            continue
        if enforced and any(end in text for text in allowed.texts or ()):
            continue
        if key is not None and allowed.types == {"string"}:
            text_keys.append(key)
        elif None in named or allowed.types != ANY_TYPE:
            texts = (allowed.texts or frozenset()) & set(NULLS) if allowed.is_text else allowed.texts
            types = allowed.types if allowed.types != ANY_TYPE else ()
            typed.append(Argument(key, tuple(sorted(types)), tuple(sorted(filter(_as_json, texts or ())))))
    return tuple(text_keys), tuple(typed)


def to_json(text: str, argument: Argument) -> str:
    """Converts a tagged value to JSON. Where a string is allowed it is one, unless it reads as another allowed type."""
    written = _as_json(text) or (_from_python(text) if argument.types else None)
    if written and "string" in argument.types:
        kind = TYPES[type(json.loads(written, parse_int=lambda _: 0))]
        written = None if kind == "string" or kind not in argument.types or text in argument.texts else written
    return written or json.dumps(text, ensure_ascii=False)


def is_json(text: str) -> bool:
    """Returns whether the text is strict JSON, which has no NaN or Infinity."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    with suppress(ValueError, RecursionError):
        json.loads(text, parse_int=str, parse_constant=refuse)
        return True
    return False


def _as_json(text: str) -> str | None:
    return text if is_json(text) else PYTHON_CONSTANTS.get(text.strip())


def _from_python(text: str) -> str | None:
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):  # as literal_eval documents
        if text.lstrip().startswith(("[", "{")):
            return json.dumps(ast.literal_eval(text.strip()), allow_nan=False)
    return None


def _union(cases: list[AllowedValues]) -> AllowedValues:
    types, exact = frozenset(name for case in cases for name in case.types), all(case.exact for case in cases)
    listed = [case.texts for case in cases if "string" in case.types]
    if None in listed or len(listed) == 1:
        return AllowedValues(types, None if None in listed else listed[0], exact)
    if sum(len(texts or ()) for texts in listed) > MAX_TEXTS:
        return AllowedValues(types, None, False)
    return AllowedValues(types, frozenset(text for texts in listed for text in texts or ()), exact)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
