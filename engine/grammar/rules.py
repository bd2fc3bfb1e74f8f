"""Collects the rules of a Lark grammar for llguidance, each under a name of its own."""

import json
from collections.abc import Callable, Iterable

from engine.grammar.schemas import Schema, embed_schema

ANY_TEXT = "/(?s:.*)/"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    """A grammar's lines. Each method defines a rule or terminal, unless it is there already, and returns its name."""

    def __init__(self) -> None:
        self.lines = [f"ANY: {ANY_TEXT}", r"NEWLINES: /\n\n?/"]
        self._names: dict[str, str] = {}  # by definition, so that what many functions share is written once

    def terminal(self, body: str) -> str:
        return self._define("T", f": {body}", lambda: f": {body}")

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """Defines a rule. A lazy one is a single lexeme that ends at its first match."""
        definition = f"[lazy]: {self.terminal(body)}" if lazy else f": {body}"
        return self._define("r", definition, lambda: definition)

    def recursive(self, key: str, write: Callable[[], str]) -> str:
        """Defines a rule whose body, which `write` returns, may ask for the same key again."""
        return self._define("r", key, lambda: f": {write()}")

    def json(self, schema: Schema, spacing: Schema = ONE_LINE) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": spacing}))

    def json_part(self, inner: object, whole: Schema) -> str:
        """Defines a rule for JSON that fits `inner`, whose references point into `whole`."""
        moved, definitions = embed_schema(inner, whole)
        return self.json({"allOf": [moved], "$defs": definitions})

    def _define(self, kind: str, key: str, write: Callable[[], str]) -> str:
        if (key := kind + key) not in self._names:
            self._names[key] = name = f"{kind}{len(self._names)}"
            self.lines.append(name + write())
        return self._names[key]


def literal(text: str) -> str:
    """Returns the Lark literal for a text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_literal(texts: Iterable[str]) -> str:
    return " | ".join(map(literal, texts))


def regex(pattern: str | None) -> str:
    """Returns the Lark expression for a regex, in which `\\d` and `\\w` match only ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
