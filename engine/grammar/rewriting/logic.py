"""Rewrites `not` and `oneOf`, which ask that a value does not fit a schema, as what a value must fit."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from engine.grammar.rewriting.regex_syntax import write_set
from engine.grammar.rewriting.source import UNIONS, Source, Unenforceable, type_of, value_key
from engine.grammar.schemas import Schema

ALL_TYPES = ("null", "boolean", "number", "string", "array", "object")
OPPOSITES = {  # the type that a bound is for, the opposite bound, and how far that is from it
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
MAX_EXCLUDED = 1000
ZOD_ANY = "/OpenAiAnyType"  # Zod 3 writes "never" as the negation of this, though it leaves out objects


def negate(source: Source, part: Any, depth: int = 0) -> Any:
    """Returns a schema for the values that don't fit a part, or raises `Unenforceable`."""
    source.spend(1, depth)
    cases: list[Any] = []
    keywords = source.keywords(part)
    for keyword, value in keywords.items():
        if keyword in OPPOSITES:
            kind, opposite, shift = OPPOSITES[keyword]
            cases += [{"type": kind, opposite: value + shift}] if value or shift >= 0 else []
        elif keyword == "type" and ("integer" not in value or "number" in value):
            cases += [{"type": kind} for kind in ALL_TYPES if kind not in value]
        elif keyword in ("enum", "const"):
            if len(json.dumps(value)) > MAX_EXCLUDED:
                raise Unenforceable(f"would have to rule out more than {MAX_EXCLUDED} characters of values")
            source.spend(len(json.dumps(value)))
            cases += _other_values(value if keyword == "enum" else [value])
        elif keyword == "pattern":
            source.spend_on(value)
            cases.append({"type": "string", "pattern": rf"^(?![\s\S]*(?:{value}))"})
        elif keyword == "required":
            source.spend(len(value))
            cases += [{"type": "object", "properties": {key: False}} for key in value]
        elif keyword == "properties":
            others = {key: negate(source, inner, depth + 1) for key, inner in value.items()}
            cases += [
                {"type": "object", "properties": {key: other}, "required": [key]} for key, other in others.items()
            ]
        elif keyword == "$ref":
            cases += [] if value.endswith(ZOD_ANY) else [negate(source, source.resolve(value, part), depth + 1)]
        elif keyword == "allOf":
            cases += [negate(source, inner, depth + 1) for inner in value]
        elif keyword == "anyOf":
            cases.append({"allOf": [negate(source, inner, depth + 1) for inner in value]})
        elif keyword == "not":
            cases.append(value)
        else:
            raise Unenforceable(f"would have to rule out what fits {'an integer' if keyword == 'type' else keyword}")
    return {"anyOf": cases} if cases else False


def _other_values(values: list[Any]) -> list[Schema]:
    """Returns cases for the values that aren't among these."""
    kinds = set(map(type_of, values))
    if kinds & {"array", "object"}:
        raise Unenforceable("would have to rule out a list or an object")
    cases: list[Schema] = [{"type": kind} for kind in ALL_TYPES if kind not in kinds]
    cases += [{"const": flag} for flag in (True, False) if "boolean" in kinds and all(v is not flag for v in values)]
    if texts := ["".join(write_set(((ord(c), ord(c)),)) for c in v) for v in values if isinstance(v, str)]:
        cases.append({"type": "string", "pattern": f"^(?!(?:{'|'.join(texts)})$)"})
    if numbers := sorted(value for value in values if type_of(value) == "number"):
        gaps = zip([None, *numbers], [*numbers, None], strict=True)
        cases += [{"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in gaps]
    return cases


@dataclass(frozen=True)
class Outline:
    """An upper bound on the values that one case of a schema allows."""

    types: frozenset[str] = frozenset(ALL_TYPES)
    values: dict[Hashable, Any] | None = None  # by `value_key`, if they are listed
    required: tuple[str, ...] = ()
    properties: Schema = field(default_factory=dict)
    only_keys: frozenset[str] | None = None  # if it allows no others

    def intersect(self, other: "Outline") -> "Outline":
        values = other.values if self.values is None else self.values
        if values and other.values is not None:
            values = {key: value for key, value in values.items() if key in other.values}
        keys = other.only_keys if self.only_keys is None else self.only_keys
        named = self.properties | other.properties
        required = tuple(dict.fromkeys(self.required + other.required))
        return Outline(self.types & other.types, values, required, named, keys)

    @property
    def weight(self) -> int:
        """The steps that reading it counts as."""
        return 1 + (len(self.values or ()) + len(self.properties) + len(self.required)) // 16

    def excludes(self, other: "Outline") -> bool:
        """Returns whether their types or their listed values show that no value fits both."""
        listed = self.values is not None and other.values is not None and self.values.keys().isdisjoint(other.values)
        return listed or not self.types & other.types


class Outlines:
    """Finds the outlines of a schema's parts, each once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._found: dict[int, tuple[Any, list[Outline]]] = {}  # by id, with the part so that its id isn't reused

    def of(self, part: Any, depth: int = 0) -> list[Outline]:
        """Returns outlines such that every value that fits the part fits one of them."""
        if id(part) not in self._found:
            self._found[id(part)] = part, [Outline()]  # for a part that refers to itself
            self._found[id(part)] = part, self._find(part, depth)
        return self._found[id(part)][1]

    def values(self, part: Any) -> list[Any] | None:
        """Returns a list that has every value that fits the part, or None if there is no such list."""
        found: dict[Hashable, Any] = {}
        for case in self.of(part):
            if case.values is None and not case.types <= {"boolean", "null"}:
                return None
            listed = {value_key(v): v for v in (True, False, None)} if case.values is None else case.values
            self._source.spend(1 + len(listed) // 4)
            found |= {key: value for key, value in listed.items() if type_of(value) in case.types}
        return list(found.values())

    def separate(self, cases: list[Any]) -> list[Schema]:
        """Returns, for each case of a `oneOf`, the keywords to add so that what fits it fits no other case.

        A tag with a default becomes required, and a key that only another case requires is forbidden.
        """
        if self._are_distinct([[case] for case in cases]):
            return [{} for _ in cases]
        outlines = [self.of(case) for case in cases]
        if all(one.types == {"object"} for own in outlines for one in own):
            for key in next((one.properties for own in outlines for one in own), ()):
                self._source.spend(sum(map(len, outlines)) // 16)
                if self._are_distinct([[one.properties.get(key, True) for one in own] for own in outlines]):
                    return [{} if all(key in one.required for one in own) else {"required": [key]} for own in outlines]
        added: list[Schema] = [{} for _ in cases]
        self._source.spend(len(cases) ** 2 // 4)
        for index, other in product(range(len(cases)), repeat=2):
            pairs = product(outlines[index], outlines[other]) if index != other else ()
            if not all(self._tell_apart(own, theirs, added[index]) for own, theirs in pairs):
                try:
                    added[index].setdefault("allOf", []).append(negate(self._source, cases[other]))
                except Unenforceable:
                    raise Unenforceable(
                        f"has cases {index} and {other}, which one value may both fit. Use anyOf"
                    ) from None
        return added

    def _are_distinct(self, groups: list[list[Any]]) -> bool:
        """Returns whether each group of parts lists its values, and no two groups share one."""
        seen: set[Hashable] = set()
        for group in groups:
            listed = list(map(self.values, group))
            keys = {value_key(value) for values in listed for value in values or ()}
            self._source.spend(1 + len(keys))
            if None in listed or not seen.isdisjoint(keys):
                return False
            seen |= keys
        return True

    def _tell_apart(self, own: Outline, theirs: Outline, added: Schema) -> bool:
        """Adds keywords by which a value of one outline can't fit another. Returns whether there are any."""
        self._source.spend(1 + (len(own.properties) + len(theirs.required)) // 4 + len(own.values or ()) // 64)
        if own.excludes(theirs):
            return True
        if own.types & theirs.types != {"object"}:
            if "object" not in own.types or not (own.required or own.properties):
                return False
            added["type"] = "object"
        required, forbidden = dict.fromkeys([*own.required, *added.get("required", ())]), added.get("properties", {})
        self._source.spend(len(required) // 16)
        if any(key in forbidden or key not in (own.only_keys or [key]) for key in theirs.required):
            return True
        absent = [key for key in theirs.required if key not in required]
        for key in [*required, *(key for key in own.properties if key not in forbidden)]:
            sides = [self.of(one.properties.get(key, True)) for one in (own, theirs)]
            self._source.spend(1 + sum(one.weight for one in sides[0]) * len(sides[1]) // 4)
            unknown = theirs.only_keys is not None and key not in theirs.only_keys and (key in required or not absent)
            if unknown or all(mine.excludes(other) for mine, other in product(*sides)):
                added.setdefault("required", []).append(key)
                return True
        if absent:
            added.setdefault("properties", {})[min(absent, key=own.properties.__contains__)] = False
        return bool(absent)

    def _find(self, part: Any, depth: int) -> list[Outline]:
        self._source.spend(1, depth)
        keywords = self._source.keywords(part)
        kinds = keywords.get("type", ALL_TYPES)
        types = frozenset(kind for kind in ALL_TYPES if kind in kinds or (kind == "number" and "integer" in kinds))
        listed = [keywords["const"]] if "const" in keywords else keywords.get("enum")
        values = None if listed is None else {value_key(value): value for value in listed}
        named = keywords.get("properties", {})
        is_closed = keywords.get("additionalProperties") is False and "patternProperties" not in keywords
        types &= types if listed is None else set(map(type_of, listed))
        found = [
            Outline(types, values, tuple(keywords.get("required", ())), named, frozenset(named) if is_closed else None)
        ]
        groups = [[inner] for inner in keywords.get("allOf", ())] + [keywords[key] for key in UNIONS if key in keywords]
        groups += [[self._source.resolve(keywords["$ref"], part)]] if "$ref" in keywords else []
        for group in groups:
            cases = [case for inner in group for case in self.of(inner, depth + 1)]
            self._source.spend(sum(case.weight for case in cases) * len(found))
            self._source.spend(sum(one.weight - 1 for one in found) * len(cases))
            found = [one.intersect(case) for one in found for case in cases]
        return found + [Outline(frozenset(["null"]))] * bool(keywords.get("nullable"))
