"""Reads a caller's schema: the place of each part, where references lead, and the keywords in one spelling."""

import json
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from engine.grammar.schemas import NOTES, VALUES, Schema

MAX_DEPTH = 60  # of schemas inside schemas
MAX_STEPS = 200_000
STEPS_PER_SCHEMA = 200  # that each of several adds to their budget
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
TYPE_SPELLINGS = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "none": "null",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
MAPS = ("properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas")
UNIONS = ("anyOf", "oneOf")
_SCHEMAS = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
# Every keyword that constrains a value, with the types that it may have and their name in errors.
KEYWORDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys((*COUNTS, "minContains", "maxContains"), ((int,), "a whole number")),
    **dict.fromkeys((*BOUNDS, "multipleOf"), ((int, float), "a number")),
    **dict.fromkeys(MAPS, ((dict,), "an object")),
    **dict.fromkeys((*UNIONS, "allOf", "enum", "prefixItems", "required"), ((list,), "a list")),
    **dict.fromkeys((*_SCHEMAS, "unevaluatedProperties", "unevaluatedItems"), ((dict, bool), "a schema")),
    **dict.fromkeys(("$ref", "pattern", "format"), ((str,), "a string")),
    **dict.fromkeys(("uniqueItems", "nullable"), ((bool,), "true or false")),
    "type": ((str, list), "a type's name, or a list of them"),
    "const": ((str, int, float, bool, list, dict, type(None)), "a value"),
}


class Unenforceable(ValueError):
    """Raised for a keyword that can't be enforced. Its message continues a sentence that begins with the keyword."""


class TooLarge(ValueError):
    """Raised when rewriting a schema would pass a limit."""


class Budget:
    """The work that is left for rewriting some schemas. It is counted in steps, so that every attempt agrees."""

    def __init__(self, schemas: int = 1) -> None:
        self.steps = MAX_STEPS + STEPS_PER_SCHEMA * schemas
        self.patterns: set[str] = set()  # those that have been paid for


class Source:
    """One schema as its caller wrote it. It also counts the work that is spent on it."""

    def __init__(self, root: Schema, budget: Budget) -> None:
        self.budget = budget
        self._root = root
        self._parents: dict[int, tuple[Any, str | int]] = {}  # by a part's id, what holds it and under which key
        self._named: dict[str, Schema] = {}  # by $id or $anchor
        pending: list[tuple[Any, bool]] = [(root, False)]
        while pending:
            part, is_map = pending.pop()
            for key, inner in part.items() if isinstance(part, dict) else enumerate(part):
                if isinstance(inner, dict | list) and (is_map or not (key in NOTES or key in VALUES)):
                    self._parents[id(inner)] = part, key
                    pending.append((inner, not is_map and key in ("$defs", "definitions", "schemas", *MAPS)))
                elif isinstance(inner, str) and not is_map and key in ("$id", "id", "$anchor", "$dynamicAnchor"):
                    self._named[f"#{inner}" if str(key).endswith("nchor") else inner.removesuffix("#")] = part

    def spend(self, steps: int = 1, depth: int = 0) -> None:
        """Counts work, and raises `TooLarge` past the limits."""
        self.budget.steps -= steps
        if depth > MAX_DEPTH:
            raise TooLarge(f"its parts are nested too deeply: the limit is {MAX_DEPTH}")
        if self.budget.steps < 0:
            raise TooLarge("it has too many parts, or too many cases to tell apart")

    def spend_on(self, value: Any) -> None:
        """Counts a value that is copied to the result, which may happen many times."""
        self.spend(len(json.dumps(value)) // 32)

    def owns(self, part: Any) -> bool:
        return id(part) in self._parents or part is self._root

    def place(self, part: Any) -> str:
        """Returns the JSON pointer of one of the schema's own parts."""
        keys = [str(self._parents[id(one)][1]) for one in self._lineage(part) if one is not self._root]
        return "/".join(["#", *(key.replace("~", "~0").replace("/", "~1") for key in reversed(keys))])

    def resolve(self, reference: str, holder: Any = None) -> Any:
        """Returns the part that a `$ref` in `holder` points to, or raises `Unenforceable`."""
        self.spend(len(reference) // 64)
        if reference in self._named:
            return self._named[reference]
        address, _, pointer = unquote(reference).partition("#")
        resources = [one for one in self._lineage(holder) if isinstance(one, dict) and "$id" in one]
        for part in [self._named.get(address)] if address else [*resources[:1], self._root]:
            with suppress(LookupError, TypeError, ValueError):
                start, *path = pointer.split("/")
                for step in path:
                    part = part[int(step) if isinstance(part, list) else step.replace("~1", "/").replace("~0", "~")]  # type: ignore[index]
                if not start and isinstance(part, dict | bool):
                    return part
        raise Unenforceable(f"points to {reference[:100]!r}, which isn't in the schema")

    def keywords(self, part: Any) -> Schema:
        """Returns a part's well-formed keywords, in the current draft's spelling, and counts the work."""
        self.spend(weight(part))
        return read_keywords(part)[0]

    def _lineage(self, part: Any) -> Iterator[Any]:
        while self.owns(part):
            yield part
            part = self._parents.get(id(part), (None,))[0]


def read_keywords(part: Any) -> tuple[Schema, dict[str, str]]:
    """Returns the keywords that constrain a value, in the current draft's spelling, and the faults of the others."""
    if not isinstance(part, dict):
        return ({"enum": []} if part is False else {}), {}
    found, faults = {}, {}
    for keyword, given in _respelled(part).items():
        if keyword not in KEYWORDS or (given is None and keyword != "const"):
            continue
        kinds, expected = KEYWORDS[keyword]
        value: Any = int(given) if kinds == (int,) and type(given) is float and given.is_integer() else given
        if type(value) not in kinds or (kinds == (int,) and value < 0):
            faults[keyword] = f"must be {expected}"
        elif keyword == "required" and not all(isinstance(key, str) for key in value):
            faults[keyword] = "must be a list of names"
        elif keyword != "type":
            found[keyword] = value
        elif "any" not in (names := _type_names(value)):
            if set(names) <= set(TYPES):
                found[keyword] = names[0] if len(names) == 1 else names
            else:
                faults[keyword] = f"must be one of {', '.join(TYPES)}"
    return found, faults


def weight(part: Any) -> int:
    """Returns the steps that reading a part counts as."""
    sizes = (len(value) for value in part.values() if isinstance(value, list | dict)) if isinstance(part, dict) else ()
    return 1 + sum(sizes) // 16


def value_key(value: Any) -> Hashable:
    """Returns a key that is equal for equal JSON values."""
    if isinstance(value, list | dict):
        return "container", json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
    return isinstance(value, bool), value


def type_of(value: Any) -> str:
    """Returns a JSON value's type, in which an integer is a number."""
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def _type_names(given: Any) -> list[str]:
    names = (str(name).lower() for name in (given if isinstance(given, list) else [given]))
    return list(dict.fromkeys(TYPE_SPELLINGS.get(name, name) for name in names))


def _respelled(given: Schema) -> Schema:
    """Returns a part with the spellings of drafts 3 to 2019 replaced."""
    part = dict(given)
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.get("additionalItems")
    for inclusive, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(part.get(exclusive), bool):
            part[exclusive] = part.pop(inclusive, None) if part[exclusive] else None
    for keyword in part.keys() & {"$dynamicRef", "$recursiveRef"}:
        part.setdefault("$ref", part[keyword])
    if part.get("contentEncoding") in ("base64", "base64url"):
        part.setdefault("format", part["contentEncoding"])
    if isinstance(part.get("required"), bool):
        del part["required"]
    if isinstance(named := part.get("properties"), dict) and "required" not in part:
        part["required"] = [
            key for key, inner in named.items() if isinstance(inner, dict) and inner.get("required") is True
        ] or None
    return part
