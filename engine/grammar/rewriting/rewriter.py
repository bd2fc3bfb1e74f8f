"""Walks a schema and rewrites each of its parts. The result has no notes, and refers only to its own `$defs`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine.grammar.rewriting.keywords import KeywordRules
from engine.grammar.rewriting.logic import Outlines
from engine.grammar.rewriting.regex_syntax import UnsupportedPattern
from engine.grammar.rewriting.source import MAX_DEPTH, Budget, Source, TooLarge, Unenforceable, read_keywords, weight
from engine.grammar.schemas import Schema


class SchemaError(ValueError):
    """Raised for a schema that can't be enforced. Its message names the keyword and its place."""


def rewrite(schema: Schema, *, strict: bool = True, budget: Budget | None = None) -> Schema:
    """Returns a schema that llguidance can enforce, or raises `SchemaError`.

    Without `strict`, a keyword that can't be enforced is left out, and only a schema past the limits raises.
    The schemas of one request share a `budget`.
    """
    try:
        return _Rewriter(schema, strict, budget or Budget()).write()
    except TooLarge as error:
        raise SchemaError(str(error)) from None
    except RecursionError:
        raise SchemaError("a value in it is nested too deeply") from None


class _Rewriter:
    def __init__(self, root: Schema, strict: bool, budget: Budget) -> None:
        self._root = root
        self._strict = strict
        self._source = Source(root, budget)
        self._outlines = Outlines(self._source)
        self._rules = KeywordRules(self._source, self._outlines)
        self._names: dict[tuple[int, str], str] = {}  # in $defs, by the id of a part and the keywords added to it
        self._targets: list[tuple[Any, Schema]] = []

    def write(self) -> Schema:
        top = self._part(self._root, self._root, 0)
        definitions: Schema = {}
        for target, added in self._targets:  # which grows, so that a chain of references needs no recursion
            definitions[f"#/$defs/{len(definitions)}"] = self._part(target, target, 0, added)
        for _ in range(MAX_DEPTH):  # some formats of tool calls need the properties at the top
            if not isinstance(top, dict) or top.keys() - {"type"} != {"$ref"}:
                break
            target = definitions[top["$ref"]]
            if not isinstance(target, dict) or target.get("type", top.get("type")) != top.get(
                "type", target.get("type")
            ):
                break
            top = {key: value for key, value in top.items() if key == "type"} | target
        top = top if isinstance(top, dict) else {"allOf": [top]}
        return top | ({"$defs": {str(i): part for i, part in enumerate(definitions.values())}} if definitions else {})

    def _part(self, given: Any, origin: Any, depth: int, added: Schema | None = None) -> Any:
        """Rewrites one part, with some keywords added. `origin` is the nearest part that the caller wrote."""
        self._source.spend(weight(given), depth)
        origin = given if self._source.owns(given) else origin
        if isinstance(given, bool) and not (given and added):
            return given
        part, faults = read_keywords(given)
        if not isinstance(given, dict | bool):
            faults["a part"] = "must be an object, true or false"
        for keyword, fault in faults.items():
            with self._enforcing(keyword, origin):
                raise Unenforceable(fault)
        if part.pop("nullable", False):
            return {"anyOf": [self._keywords(part, given, origin, depth, added or {}), {"type": "null"}]}
        return self._keywords(part, given, origin, depth, added or {})

    def _keywords(self, part: Schema, given: Any, origin: Any, depth: int, added: Schema) -> Any:
        def inner(value: Any, more: Schema | None = None) -> Any:
            return self._part(value, origin, depth + 1, more)

        reference, order = None, list(part)
        if "$ref" in part:
            with self._enforcing("$ref", origin):
                # llguidance takes no keyword beside a reference that is recursive, so they go to a copy of its target.
                passed = added if len(part) == 1 and "allOf" not in added else {}
                reference = self._reference(self._source.resolve(part["$ref"], origin), passed)
                added = {} if passed else added
        _add(part, added)
        for keyword, rule in self._rules.by_keyword.items():
            if keyword in part:
                with self._enforcing(keyword, origin):
                    rule(part, part.pop(keyword), given)
        written: Schema = {}
        for keyword in dict.fromkeys([*order, *part]):  # the order of keywords is the order of an answer's keys
            match keyword, part.get(keyword, ()):
                case "$ref", _:
                    written |= {keyword: reference} if reference else {}
                case _ if keyword not in part or keyword in ("then", "else", "minContains", "maxContains"):
                    pass
                case "properties" | "patternProperties", named:
                    self._source.spend_on(list(named))
                    written[keyword] = {key: inner(value) for key, value in named.items()}
                case "anyOf", cases:
                    written[keyword] = [case for case in map(inner, cases) if case is not False] or [False]
                case "allOf" | "prefixItems", listed:
                    written[keyword] = list(map(inner, listed))
                case "items" | "additionalProperties", value:
                    written[keyword] = inner(value)
                case "oneOf", cases:
                    additions: list[Schema] = [{}] * len(cases)
                    with self._enforcing(keyword, origin):
                        additions = self._outlines.separate(cases)
                    union = list(map(inner, cases, additions))
                    written |= {"oneOf" if "anyOf" in part else "anyOf": union}
                case _, value:
                    self._source.spend_on(value)
                    written[keyword] = value
        if "oneOf" in written:  # its place is taken by an anyOf of the caller's
            written.setdefault("allOf", []).append({"anyOf": written.pop("oneOf")})
        self._write_patterns(written, origin)
        return written["allOf"][0] if written.keys() == {"allOf"} and len(written["allOf"]) == 1 else written

    def _write_patterns(self, written: Schema, origin: Any) -> None:
        """Rewrites a finished part's patterns, last, since the results are not to be rewritten again."""
        if "pattern" in written or "format" in written:
            with self._enforcing("pattern" if "pattern" in written else "format", origin):
                self._rules.text(written)
        if "patternProperties" in written:
            others = written.pop("additionalProperties", True)
            with self._enforcing("patternProperties", origin):
                self._rules.key_patterns(written, written.pop("patternProperties"))
                written["additionalProperties"] = others

    def _reference(self, target: Any, added: Schema) -> str:
        self._source.spend_on(added)
        if (key := (id(target), json.dumps(added))) not in self._names:
            self._names[key] = f"#/$defs/{len(self._targets)}"
            self._targets.append((target, added))
        return self._names[key]

    @contextmanager
    def _enforcing(self, keyword: str, origin: Any) -> Iterator[None]:
        """Names the keyword and its place if the block can't enforce it. Without `strict`, it is left out instead."""
        try:
            yield
        except (Unenforceable, UnsupportedPattern) as error:
            if self._strict:
                reason = f"isn't supported: {error}" if isinstance(error, UnsupportedPattern) else error
                raise SchemaError(f"{keyword} at {self._source.place(origin)} {reason}.") from None


def _add(part: Schema, added: Schema) -> None:
    """Adds the keywords that `Outlines.separate` returned to a part."""
    for keyword, value in added.items():
        if keyword == "required":
            value = list(dict.fromkeys([*part.get(keyword, ()), *value]))
        elif keyword in ("properties", "allOf"):
            value = part.get(keyword, {}) | value if keyword == "properties" else [*part.get(keyword, ()), *value]
        part[keyword] = value
