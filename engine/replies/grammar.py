"""What a model may write, as a grammar for llguidance: its thinking, and then an answer or tool calls."""

import json
import re
from collections.abc import Iterable
from typing import Any

from engine.errors import InvalidRequest
from engine.messages import Function, Reply
from engine.replies.formats import FORMATS, CallFormat, Pairs
from engine.replies.schemas import PLAIN_OBJECT, Schema, closed, embedded, properties
from engine.structured import FIELD, StructuredOutputsParams

# Indented JSON is allowed, but only so much space at a time that a model which favours it must still go on.
SPACED = {"whitespace_pattern": r"( |\n[ \t]{0,20})"}
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
EXACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"type": "object"}
ANY_TEXT = "/(?s:.*)/"
HALF_A_MESSAGE = 250


def is_constrained(structure: StructuredOutputsParams | None, reply: Reply | None) -> bool:
    return bool(structure or (reply and reply.functions))


def refusal(field: str, reason: str) -> InvalidRequest:
    reason = " ".join(re.split(r"\n\s*\d+ \||<state>|\ngrammar:", reason)[0].split())  # what follows quotes our grammar
    brief = reason if len(reason) <= 2 * HALF_A_MESSAGE else f"{reason[:HALF_A_MESSAGE]}…{reason[-HALF_A_MESSAGE:]}"
    return InvalidRequest(f"{field} can't be enforced: {brief}", field)


def write_grammar(structure: StructuredOutputsParams | None, reply: Reply | None) -> str:
    if reply is None:
        assert structure is not None
        return json.dumps({"grammars": [_answer(structure)]})
    return _Writer(structure, reply).write()


def _answer(structure: StructuredOutputsParams, spacing: Schema | None = None, trigger: str = "") -> dict[str, Any]:
    """Text may not begin with `trigger`, or it would pass for a call. JSON never does; a grammar can't be narrowed."""
    from llguidance.gbnf_to_lark import any_to_lark

    if structure.regex is not None or structure.choice:
        text = _any_text(structure.choice) if structure.choice else _regex(structure.regex)
        but = f" & ~({_text(trigger)} {ANY_TEXT})" if trigger else ""
        return {"lark_grammar": f"start: TEXT\nTEXT: ({text}){but}"}
    if structure.grammar is not None:
        try:
            return {"lark_grammar": any_to_lark(structure.grammar)}
        except Exception as error:  # the converter raises nothing narrower
            raise refusal(FIELD, f"the grammar is neither GBNF nor Lark: {error}") from error
    own = {"whitespace_pattern": structure.whitespace_pattern} if structure.whitespace_pattern else SPACED
    schema = closed(structure.json) if isinstance(structure.json, str) else ANY_OBJECT
    one_line = structure.disable_any_whitespace or structure.whitespace_pattern == ""
    return {"json_schema": {**schema, "x-guidance": spacing or (ONE_LINE if one_line else own)}}


class _Writer:
    """The lexer is greedy and never goes back, so whatever ends at a mark is one lazy lexeme that includes the mark."""

    def __init__(self, structure: StructuredOutputsParams | None, reply: Reply) -> None:
        self._structure = structure
        self._reply = reply
        self._format: CallFormat = FORMATS[reply.call_format]
        self._rules = [f"ANY: {ANY_TEXT}", r"NEWLINES: /\n\n?/"]
        self._names: dict[str, str] = {}  # by definition, so that what many functions share is written once
        self._others: list[dict[str, Any]] = []

    def write(self) -> str:
        reply, starts = self._reply, []
        if reply.thinking:
            opening = "" if reply.thinking_open else rf"/\n?/ {_text(reply.thinking[0])}"
            thought = self._rule(f"{opening} ANY {_text(reply.thinking[1])}", lazy=True)
            starts.append(f"{thought} NEWLINES? ({self._body(' & ~(NEWLINES ANY)')})")
            if not reply.thinking_open:
                starts.append(self._body(f" & ~({opening} ANY)"))
        rules = [f"start: {' | '.join(starts) or self._body('')}", *self._rules]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *self._others]})

    def _body(self, but: str) -> str:
        """`but` narrows free text, so that it can't be taken for what comes before it."""
        reply, form = self._reply, self._format
        if not reply.functions:
            return self._structured()
        if reply.must_call:
            return self._calls(_text(form.trigger))
        if self._structure and not form.trigger:  # both begin with a brace, so both must be JSON of one kind
            return f"{self._structured(EXACT)} | {' | '.join(map(self._call_as_json, reply.functions))}"
        if self._structure:
            return f"{self._structured()} | {self._calls(_text(form.trigger))}"
        if not form.trigger:
            heads = _any_text(head for function in reply.functions for head in form.heads(function.name))
            return f"{self._terminal(f'ANY & ~(({heads}) ANY){but}')} | {self._calls('')}"
        trigger = _text(form.trigger)
        text = self._terminal(f"ANY & ~(ANY {trigger} ANY){but}")
        return f"{text} | {self._calls(self._rule(f'(ANY {trigger}){but}', lazy=True))}"

    def _structured(self, spacing: Schema | None = None) -> str:
        assert self._structure is not None
        if not self._others:
            trigger = self._format.trigger if self._reply.functions else ""
            self._others.append({"name": "answer", **_answer(self._structure, spacing, trigger)})
        return "@answer"

    def _calls(self, opening: str) -> str:
        form, reply = self._format, self._reply
        if not form.trigger:
            heads = [self._terminal(_any_text(form.heads(function.name))) for function in reply.functions]
        else:
            heads = [self._terminal(f"{_text(f.name)} {_regex(form.after_name)}") for f in reply.functions]
        each = " | ".join(f"{head} {self._arguments(f)}" for head, f in zip(heads, reply.functions, strict=True))
        call = self._rule(f"({each}) {_regex(form.after_arguments)}")
        more = f"({_regex(form.again)} {call})*" if reply.parallel and form.again else ""
        return f"{opening} {_regex(form.first)} {call} {more} {_regex(form.last)}"

    def _call_as_json(self, function: Function) -> str:
        schema = json.loads(function.schema) if function.schema else ANY_OBJECT
        arguments, definitions = embedded(schema, schema)
        fields = {"name": {"const": function.name}, "parameters": arguments}
        call = {**ANY_OBJECT, "properties": fields, "required": list(fields), "additionalProperties": False}
        return self._json({**call, "$defs": definitions}, EXACT)

    def _arguments(self, function: Function) -> str:
        if (pairs := self._format.pairs) is None:
            return self._json(json.loads(function.schema) if function.schema else ANY_OBJECT)
        if function.schema is None:
            return f"({self._key(pairs, r'/[^<>]{1,256}/')} {self._free_value(pairs)})*"
        schema, field = json.loads(function.schema), f"{function.field}.parameters"
        if others := schema.keys() - PLAIN_OBJECT:
            raise refusal(field, f"this model's calls can't follow {min(others)} at the top of a schema")
        required = schema.get("required", [])
        if not isinstance(required, list) or not isinstance(schema.get("properties", {}), dict):
            raise refusal(field, "properties must be an object, and required a list")
        written = []
        for key, inner in properties(schema):
            if re.search("[<>]", key):
                raise refusal(field, f"this model's calls can't have angle brackets in a name of properties: {key!r}")
            if key not in function.text_keys:
                moved, definitions = embedded(inner, schema)
                value = f"{self._json({'allOf': [moved], '$defs': definitions})} {_text(pairs.after_value)}"
            elif "enum" in inner:
                value = self._terminal(f"({_any_text(inner['enum'])}) {_text(pairs.after_value)}")
            else:
                value = self._free_value(pairs)
            written.append(f"({self._key(pairs, _text(key))} {value}){'' if key in required else '?'}")
        return " ".join(written)

    def _key(self, pairs: Pairs, key: str) -> str:
        tags = _text(pairs.before_key), key, _text(pairs.after_key), _regex(pairs.gap), _text(pairs.before_value)
        return self._terminal(rf"/\n?/ {' '.join(tags)}")

    def _free_value(self, pairs: Pairs) -> str:
        return self._rule(f"ANY {_text(pairs.after_value)}", lazy=True)

    def _json(self, schema: Schema, spacing: Schema = ONE_LINE) -> str:
        return self._rule("%json " + json.dumps({**schema, "x-guidance": spacing}))

    def _terminal(self, body: str) -> str:
        return self._define("T", "", body)

    def _rule(self, body: str, *, lazy: bool = False) -> str:
        return self._define("r", "[lazy]", self._terminal(body)) if lazy else self._define("r", "", body)

    def _define(self, kind: str, options: str, body: str) -> str:
        if (definition := f"{options}: {body}") not in self._names:
            self._names[definition] = name = f"{kind}{len(self._rules)}"
            self._rules.append(name + definition)
        return self._names[definition]


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _any_text(texts: Iterable[str]) -> str:
    return " | ".join(map(_text, texts))


def _regex(pattern: str | None) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
