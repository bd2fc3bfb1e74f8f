"""Writes the llguidance grammar of what a model may generate: its thinking, and then an answer or tool calls."""

import json
import re
from typing import Any

from engine.grammar.argument_types import NULLS, SchemaTypes
from engine.grammar.formats import FORMATS, ArgumentTags, CallFormat, Channels, with_name
from engine.grammar.notation import NotationGrammar
from engine.grammar.rewriting.rewriter import SchemaError, rewrite
from engine.grammar.rules import ANY_TEXT, ONE_LINE, Rules, any_literal, literal, regex
from engine.grammar.schemas import PLAIN_OBJECT, Schema, closed, embed_schema, properties
from engine.types.errors import InvalidRequest
from engine.types.messages import Function, ReplyFormat
from engine.types.structured import FIELD, StructuredOutputsParams

# Indented JSON is allowed, but only so much space at a time that a model which favours it must still go on.
SPACED = {"whitespace_pattern": r"( |\n[ \t]{0,20})"}
EXACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"type": "object"}
UNSATISFIABLE = "Unsatisfiable schema: "
HALF_A_MESSAGE = 250  # characters that are kept of each end of a long compiler error


def is_constrained(structure: StructuredOutputsParams | None, reply: ReplyFormat | None) -> bool:
    """Returns whether a request needs a grammar: it has structured outputs, or tools that it may call."""
    return bool(structure or (reply and reply.functions))


def grammar_error(field: str, reason: str) -> InvalidRequest:
    """Returns the error for a grammar that can't be enforced, with the compiler's reason shortened for the caller."""
    reason = " ".join(re.split(r"\n\s*\d+ \||<state>|\ngrammar:", reason)[0].split())  # what follows quotes our grammar
    if UNSATISFIABLE in reason:
        path = "".join(f"/properties/{key}" for key in re.findall(r"required property '(.*?)' is unsat", reason))
        cause = reason.rpartition(UNSATISFIABLE)[2]
        reason = f"no value fits the schema at #{path}" + (
            "." if cause.startswith("required property") else f": {cause}."
        )
    brief = reason if len(reason) <= 2 * HALF_A_MESSAGE else f"{reason[:HALF_A_MESSAGE]}…{reason[-HALF_A_MESSAGE:]}"
    return InvalidRequest(f"{field} can't be enforced: {brief}", field)


def write_grammar(structure: StructuredOutputsParams | None, reply: ReplyFormat | None) -> str:
    """Returns the grammar as llguidance's JSON. At least one of the two arguments must be given."""
    if reply is None:
        assert structure is not None
        return json.dumps({"grammars": [_answer(structure)]})
    return _ReplyGrammar(structure, reply).write()


def _answer(structure: StructuredOutputsParams, spacing: Schema | None = None, trigger: str = "") -> dict[str, Any]:
    """Returns the grammar of a structured answer.

    A regex or a choice may not begin with `trigger`, or it would pass for a call. JSON never does, and a caller's own
    grammar can't be narrowed.
    """
    from llguidance.gbnf_to_lark import any_to_lark

    if structure.regex is not None or structure.choice:
        text = any_literal(structure.choice) if structure.choice else regex(structure.regex)
        exclusion = f" & ~({literal(trigger)} {ANY_TEXT})" if trigger else ""
        return {"lark_grammar": f"start: TEXT\nTEXT: ({text}){exclusion}"}
    if structure.grammar is not None:
        try:
            return {"lark_grammar": any_to_lark(structure.grammar)}
        except Exception as error:  # the converter raises nothing narrower
            raise grammar_error(FIELD, f"the grammar is neither GBNF nor Lark: {error}") from error
    own = {"whitespace_pattern": structure.whitespace_pattern} if structure.whitespace_pattern else SPACED
    try:
        schema = (
            closed(json.dumps(rewrite(json.loads(structure.json)))) if isinstance(structure.json, str) else ANY_OBJECT
        )
    except SchemaError as error:
        raise grammar_error(FIELD, str(error)) from None
    one_line = structure.disable_any_whitespace or structure.whitespace_pattern == ""
    return {"json_schema": {**schema, "x-guidance": spacing or (ONE_LINE if one_line else own)}}


class _ReplyGrammar:
    """Writes the Lark grammar of a reply that may hold thinking or tool calls. Its methods return Lark expressions.

    The lexer is greedy and never backtracks, so text that ends at a delimiter is one lazy lexeme that includes the
    delimiter.
    """

    def __init__(self, structure: StructuredOutputsParams | None, reply: ReplyFormat) -> None:
        self._structure = structure
        self._reply = reply
        self._format: CallFormat = FORMATS[reply.call_format]
        self._rules = Rules()
        self._subgrammars: list[dict[str, Any]] = []

    def write(self) -> str:
        reply, starts = self._reply, []
        if self._format.channels:
            starts.append(self._messages(self._format.channels))
        elif reply.thinking:
            opening = "" if reply.thinking_open else rf"/\n?/ {literal(reply.thinking[0])}"
            thought = self._rules.rule(f"{opening} ANY {literal(reply.thinking[1])}", lazy=True)
            starts.append(f"{thought} NEWLINES? ({self._after_thinking(' & ~(NEWLINES ANY)')})")
            if not reply.thinking_open:
                starts.append(self._after_thinking(f" & ~({opening} ANY)"))
        rules = [f"start: {' | '.join(starts) or self._after_thinking('')}", *self._rules.lines]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *self._subgrammars]})

    def _messages(self, channels: Channels) -> str:
        """Writes a reply in channels: thinking, and then an answer, or calls that a preamble may lead up to."""
        reply, rules, end = self._reply, self._rules, literal(channels.end)
        text = rules.rule(f"ANY {end}", lazy=True)
        message = f"{text} {literal(channels.start)}"
        in_answer = reply.thinking is None  # the prompt ends inside the answer
        answer, preamble = ("", "") if in_answer else (f"({any_literal(channels.answers)})", literal(channels.preamble))
        calls = self._calls(f"{end} {literal(channels.start)}" if in_answer else "") if reply.functions else None
        if reply.must_call:
            endings = [calls]
        elif self._structure:
            endings = [f"{answer} {self._structured()}", None if in_answer else calls]
        else:
            endings = [f"{answer} ({rules.terminal(f'ANY & ~(ANY {end} ANY)')} | {text})"]
            endings += [self._calls(message if in_answer else f"({preamble} {message})?")] if calls else []
        thought = "" if in_answer else message if reply.thinking_open else f"({literal(channels.thinking)} {message})?"
        return f"{thought} ({' | '.join(filter(None, endings))})"

    def _after_thinking(self, exclusion: str) -> str:
        """Writes the answer or the calls. `exclusion` narrows free text, so that it can't pass for what precedes it."""
        reply, form = self._reply, self._format
        if not reply.functions:
            return self._structured()
        if reply.must_call:
            return self._calls(literal(form.trigger))
        if self._structure and not form.trigger:  # both begin with a brace, so both must be JSON of one kind
            return f"{self._structured(EXACT)} | {' | '.join(map(self._call_as_json, reply.functions))}"
        if self._structure:
            return f"{self._structured()} | {self._calls(literal(form.trigger))}"
        if not form.trigger:
            prefixes = any_literal(prefix for function in reply.functions for prefix in form.prefixes(function.name))
            return f"{self._rules.terminal(f'ANY & ~(({prefixes}) ANY){exclusion}')} | {self._calls('')}"
        trigger = literal(form.trigger)
        text = self._rules.terminal(f"ANY & ~(ANY {trigger} ANY){exclusion}")
        return f"{text} | {self._calls(self._rules.rule(f'(ANY {trigger}){exclusion}', lazy=True))}"

    def _structured(self, spacing: Schema | None = None) -> str:
        assert self._structure is not None
        if not self._subgrammars:
            trigger = self._format.trigger if self._reply.functions else ""
            self._subgrammars.append({"name": "answer", **_answer(self._structure, spacing, trigger)})
        return "@answer"

    def _calls(self, opening: str) -> str:
        """Writes one call, or several if they may be parallel, after the expression `opening`."""
        form, reply = self._format, self._reply
        if form.channels:
            header = f"({form.channels.call}){form.after_name}"
            prefixes = [self._rules.terminal(regex(with_name(header, function.name))) for function in reply.functions]
        elif not form.trigger:
            prefixes = [self._rules.terminal(any_literal(form.prefixes(function.name))) for function in reply.functions]
        else:
            prefixes = [self._rules.terminal(f"{literal(f.name)} {regex(form.after_name)}") for f in reply.functions]
        each = " | ".join(f"{prefix} {self._arguments(f)}" for prefix, f in zip(prefixes, reply.functions, strict=True))
        call = self._rules.rule(f"({each}) {regex(form.after_arguments)}")
        more = f"({regex(form.between_calls)} {call})*" if reply.parallel and form.between_calls else ""
        return f"{opening} {regex(form.after_trigger)} {call} {more} {regex(form.after_calls)}"

    def _call_as_json(self, function: Function) -> str:
        """Writes a whole call as one JSON schema, for a format that has no trigger."""
        schema = json.loads(function.schema) if function.schema else ANY_OBJECT
        arguments, definitions = embed_schema(schema, schema)
        fields = {"name": {"const": function.name}, "parameters": arguments}
        call = {**ANY_OBJECT, "properties": fields, "required": list(fields), "additionalProperties": False}
        return self._rules.json({**call, "$defs": definitions}, EXACT)

    def _arguments(self, function: Function) -> str:
        schema: Schema = json.loads(function.schema) if function.schema else ANY_OBJECT
        if self._format.notation:
            return NotationGrammar(self._rules, self._format.notation, schema, function.name).write()
        if (tags := self._format.tags) is None:
            return self._rules.json(schema)
        forbidden = '<>"' if '"' in tags.after_key else "<>"
        if function.schema is None:
            return f"({self._key(tags, f'/[^{forbidden}]{{1,256}}/')} {self._free_value(tags)})*"
        field = f"{function.field}.parameters"
        if others := schema.keys() - PLAIN_OBJECT:
            raise grammar_error(field, f"this model's calls can't follow {min(others)} at the top of a schema")
        required = schema.get("required", [])
        if not isinstance(required, list) or not isinstance(schema.get("properties", {}), dict):
            raise grammar_error(field, "properties must be an object, and required a list")
        written, types = [], SchemaTypes(schema)
        unquoted = {*function.text_keys, *(argument.key for argument in function.typed)}
        for key, inner in properties(schema):
            if re.search(f"[{forbidden}]", key):
                reason = f"this model's calls can't have any of {forbidden} in a name of properties: {key!r}"
                raise grammar_error(field, reason)
            if key not in unquoted:
                value = f"{self._rules.json_part(inner, schema)} {literal(tags.after_value)}"
            elif (allowed := types.allowed(inner)).texts is not None:
                texts = [*sorted(allowed.texts), *(NULLS if "null" in allowed.types else ())]
                value = self._rules.terminal(f"({any_literal(texts)}) {literal(tags.after_value)}")
            else:
                value = self._free_value(tags)
            written.append(f"({self._key(tags, literal(key))} {value}){'' if key in required else '?'}")
        return " ".join(written)

    def _key(self, tags: ArgumentTags, key: str) -> str:
        parts = literal(tags.before_key), key, literal(tags.after_key), regex(tags.gap), literal(tags.before_value)
        return self._rules.terminal(rf"/\n?/ {' '.join(parts)}")

    def _free_value(self, tags: ArgumentTags) -> str:
        return self._rules.rule(f"ANY {literal(tags.after_value)}", lazy=True)
