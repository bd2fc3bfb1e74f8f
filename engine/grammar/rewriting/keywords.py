"""The rules that replace one keyword which llguidance lacks, or takes only in part, with others."""

import json
import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain, combinations, permutations
from typing import Any

from engine.grammar.compiler import find_error
from engine.grammar.rewriting import string_formats
from engine.grammar.rewriting.logic import Outlines, negate
from engine.grammar.rewriting.patterns import MAX_CHARACTERS, count_automata, one_pattern, plain_patterns
from engine.grammar.rewriting.regex_syntax import UnsupportedPattern
from engine.grammar.rewriting.source import BOUNDS, UNIONS, Source, Unenforceable
from engine.grammar.schemas import Schema

LARGEST = 2**63 - 1024  # the compiler counts a number's whole part in 64 bits
MAX_ORDERINGS = 400  # of a set's items: all those of five values
MAX_SUBSETS = 256  # all those of eight values
AUTOMATON_STEPS = 4000  # what building an automaton counts as
PROBE_STEPS = 20
UNSATISFIABLE = "Unsatisfiable"

Rule = Callable[[Schema, Any, Any], None]  # takes the part without the keyword, its value, and the part as it was


class KeywordRules:
    """Each rule changes a part in place, or raises `Unenforceable` and leaves it without the keyword."""

    def __init__(self, source: Source, outlines: Outlines) -> None:
        self._source = source
        self._outlines = outlines
        self.by_keyword: dict[str, Rule] = {
            "not": lambda part, value, _: _also(part, negate(source, value)),
            "if": self._condition,
            **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _dependencies),
            "contains": _contains,
            "unevaluatedItems": lambda part, value, _: part.setdefault("items", value),
            "uniqueItems": self._unique_items,
            "propertyNames": self._property_names,
            "unevaluatedProperties": self._unevaluated_properties,
            **{keyword: partial(self._key_count, keyword) for keyword in ("minProperties", "maxProperties")},
            **{keyword: partial(_bound, keyword) for keyword in BOUNDS},
            "multipleOf": self._multiple_of,
        }

    def text(self, part: Schema) -> None:
        """Replaces a part's `pattern` and `format` with plain patterns."""
        name, pattern = part.pop("format", None), part.pop("pattern", None)
        own: list[Schema] = [{"pattern": plain} for plain in ([] if pattern is None else self._plain(pattern))]
        formats: list[Schema] = [{"format": name}] if name in string_formats.BUILT_IN else []
        if not formats and name in string_formats.PATTERNS:
            formats = [{"pattern": plain} for plain in plain_patterns(string_formats.PATTERNS[name])]
        lengths: Schema = {key: part[key] for key in ("minLength", "maxLength") if key in part}
        if own and self._error({"type": "string", "allOf": own + formats, **lengths}):
            formats = []  # the pattern says more exactly what the format is
            if (error := self._error({"type": "string", "allOf": own, **lengths})) and UNSATISFIABLE not in error:
                raise Unenforceable("isn't a regular expression that can be compiled")
        self._source.spend_on(own + formats)
        first, *others = own + formats or [{}]
        part |= first
        if others:
            part["allOf"] = [*part.get("allOf", ()), *others]

    def key_patterns(self, part: Schema, patterns: Schema) -> None:
        """Gives a part these `patternProperties`, with plain patterns."""
        plain = {self._one([pattern]): value for pattern, value in patterns.items()}
        if len(plain) < len(patterns) or self._error({"patternProperties": dict.fromkeys(plain, True)}):
            raise Unenforceable("has patterns that one key may both match")
        self._source.spend_on(list(plain))
        part["patternProperties"] = plain

    def _plain(self, pattern: str) -> tuple[str, ...]:
        if pattern not in self._source.budget.patterns:
            self._source.spend(AUTOMATON_STEPS * count_automata(pattern) + min(len(pattern), MAX_CHARACTERS) // 2)
            self._source.budget.patterns.add(pattern)
        try:
            return plain_patterns(pattern)
        except UnsupportedPattern:
            if self._error({"type": "string", "pattern": pattern}):
                raise
            return (pattern,)  # it has Rust's own syntax, such as a flag

    def _one(self, patterns: list[str]) -> str:
        if len(patterns) == 1 and len(plain := self._plain(patterns[0])) == 1:
            return plain[0]
        self._source.spend(AUTOMATON_STEPS)
        return one_pattern(patterns)

    def _error(self, part: Schema) -> str:
        """Returns the compiler's error for a small part with no references. A long one is left to the checker."""
        self._source.spend(PROBE_STEPS + len(text := json.dumps(part)) // 1024)
        return _probe(text) if len(text) <= MAX_CHARACTERS else ""

    def _condition(self, part: Schema, condition: Any, _: Any) -> None:
        if "then" in part or "else" in part:
            otherwise = {"allOf": [negate(self._source, condition), part.get("else", True)]}
            _also(part, {"anyOf": [{"allOf": [condition, part.get("then", True)]}, otherwise]})

    def _multiple_of(self, part: Schema, step: float, _: Any) -> None:
        if step <= 0 or self._error({"type": "number", "multipleOf": step}):
            raise Unenforceable("must be above 0, with at most nine digits")
        part["multipleOf"] = step

    def _unique_items(self, part: Schema, unique: bool, _: Any) -> None:
        """Lists the arrays that have no item twice. If they are too many, items keep the schema's order."""
        if not unique or part.get("maxItems", 2) < 2 or "array" not in part.get("type", "array"):
            return
        values = None if "prefixItems" in part else self._outlines.values(part.get("items", True))
        if values is not None and len(values) <= MAX_SUBSETS:
            sizes = range(part.get("minItems", 0), min(part.get("maxItems", len(values)), len(values)) + 1)
            for count, arrange, limit in (
                (math.perm, permutations, MAX_ORDERINGS),
                (math.comb, combinations, MAX_SUBSETS),
            ):
                if (total := sum(count(len(values), size) for size in sizes[:12])) <= limit and len(sizes) <= 12:
                    self._source.spend((1 + total) * (1 + len(json.dumps(values)) // 256))
                    arrays = [list(items) for size in sizes for items in arrange(values, size)]
                    return _also(part, {"enum": arrays + [None] * ("null" in part.get("type", ""))})
        raise Unenforceable("can be enforced only for items from an enum of up to eight values. Use a list")

    def _property_names(self, part: Schema, names: Any, _: Any) -> None:
        rules = self._source.keywords(names)
        if rules.keys() - {"type"} == {"$ref"}:
            rules = self._source.keywords(self._source.resolve(rules["$ref"], names))
        listed, patterns = self._outlines.values(names), []
        if "pattern" in rules or rules.get("format") in string_formats.PATTERNS:
            patterns.append(rules["pattern"] if "pattern" in rules else string_formats.PATTERNS[rules["format"]])
        if rules.keys() & {"minLength", "maxLength"}:
            patterns.append(rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$")
        known = {"type", "pattern", "format", "minLength", "maxLength"}
        if unknown := rules.keys() - known - (set() if listed is None else {"enum", "const", "anyOf"}):
            raise Unenforceable(f"can't have {min(unknown)}")
        if listed is None and not patterns:
            return
        pattern, others = self._one(patterns) if patterns else "", part.get("additionalProperties", True)
        if "patternProperties" in part:
            if listed is not None or others is not False or len(part["patternProperties"]) != 1:
                raise Unenforceable("can't stand beside patternProperties")
            ((own, others),) = part["patternProperties"].items()
            pattern = self._one([*patterns, own])
        allowed = None if listed is None else dict.fromkeys((key for key in listed if isinstance(key, str)), others)
        named = (allowed or {}) | dict.fromkeys(part.get("required", ()), others) | part.get("properties", {})
        for key in named:
            unlisted = allowed is not None and key not in allowed
            if unlisted or (pattern and self._error({"const": key, "pattern": pattern})):
                named[key] = False
        part |= {"properties": named, "additionalProperties": False}
        if listed is None and others is not False:
            part["patternProperties"] = {pattern: others}

    def _unevaluated_properties(self, part: Schema, others: Any, given: Any) -> None:
        """Allows the keys that the part lists together with the schemas that it is combined with."""
        if others is True or others == {} or "additionalProperties" in part:
            return
        cases = [list(case.properties) for case in self._outlines.of(given)]
        if not part.keys() & {"$ref", "allOf", *UNIONS}:
            part["additionalProperties"] = others
        elif all(keys == cases[0] for keys in cases):
            _also(part, {"properties": dict.fromkeys(chain(*cases[:1]), True), "additionalProperties": others})
        else:  # each case's own rules come with its keys
            closed = [
                {"properties": case.properties, "required": list(case.required), "additionalProperties": others}
                for case in self._outlines.of(given)
            ]
            _also(part, {"anyOf": closed})

    def _key_count(self, keyword: str, part: Schema, count: int, _: Any) -> None:
        """Lists the sets of keys that an object may have, since llguidance can't count optional ones."""
        required, is_minimum = set(part.get("required", ())), keyword == "minProperties"
        optional = [
            key for key, inner in part.get("properties", {}).items() if key not in required and inner is not False
        ]
        spare = count - len(required)
        if is_minimum and spare <= 0:
            return
        if not optional or spare < 0:
            part[keyword] = count
        elif is_minimum and spare > len(optional):
            part |= {keyword: count, "required": [*part.get("required", ()), *optional]}
        elif spare < len(optional) and math.comb(len(optional), min(spare, len(optional) - spare, 12)) > MAX_ORDERINGS:
            raise Unenforceable("counts too many optional properties")
        elif is_minimum:
            _also(part, {"anyOf": [{"required": list(keys)} for keys in combinations(optional, spare)]})
        else:
            part.pop("patternProperties", None)
            part["additionalProperties"] = False
            if spare < len(optional):
                absent = combinations(optional, len(optional) - spare)
                _also(part, {"anyOf": [{"properties": dict.fromkeys(keys, False)} for keys in absent]})


def _also(part: Schema, other: Any) -> None:
    part["allOf"] = [*part.get("allOf", ()), other]


def _dependencies(part: Schema, needs: Schema, _: Any) -> None:
    if len(needs) > 8:
        raise Unenforceable("can have at most 8 keys")
    for key, need in needs.items():
        present = {"required": [key, *need]} if isinstance(need, list) else {"required": [key], "allOf": [need]}
        _also(part, {"anyOf": [{"properties": {key: False}}, present]})


def _contains(part: Schema, item: Any, _: Any) -> None:
    """Puts the items that an array must contain at its start."""
    if "maxContains" in part or (count := part.get("minContains", 1)) > MAX_ORDERINGS:
        raise Unenforceable(f"can't be enforced with maxContains, or with a minContains above {MAX_ORDERINGS}")
    _also(part, {"prefixItems": [item] * count, "minItems": count})


def _bound(keyword: str, part: Schema, value: float, _: Any) -> None:
    """Brings a bound such as the largest float within the compiler's range."""
    if abs(value) > LARGEST and (value > 0) == keyword.endswith("inimum"):
        raise Unenforceable(f"must be between -{LARGEST} and {LARGEST}")
    part[keyword] = max(-LARGEST, min(value, LARGEST))


@lru_cache(maxsize=1024)
def _probe(schema: str) -> str:
    return find_error(f'{{"grammars": [{{"json_schema": {schema}}}]}}')[:200]
