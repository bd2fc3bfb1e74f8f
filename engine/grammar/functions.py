"""Decides how much of a tool's schema its calls are held to. Only a strict tool is ever refused for its schema."""

import json
from dataclasses import replace

from engine.grammar.argument_types import classify_arguments
from engine.grammar.builder import grammar_error
from engine.grammar.formats import CallFormat
from engine.grammar.rewriting.rewriter import SchemaError, rewrite
from engine.grammar.rewriting.source import Budget
from engine.grammar.schemas import Schema, arguments_schema, shape_of
from engine.grammar.tools import Tool, Toolset
from engine.types.messages import Function


def as_functions(tools: Toolset, form: CallFormat) -> tuple[Function, ...]:
    """Returns what the grammar and the parser need of each tool. Raises `InvalidRequest` for a strict tool's schema.

    Strict tools have a budget of their own, so that no other tool's schema gets one refused.
    """
    budgets = {strict: Budget(len(tools.allowed)) for strict in (True, False)}
    return tuple(_as_function(tool, form, budgets[tool.strict], must_call=tools.must_call) for tool in tools.allowed)


def _as_function(tool: Tool, form: CallFormat, budget: Budget, *, must_call: bool) -> Function:
    function = Function(tool.name, tool.field, None, strict=tool.strict)
    if tool.strict or must_call:
        try:
            whole = {**tool.parameters, "type": "object", "nullable": None}
            schema = arguments_schema(rewrite(whole, strict=tool.strict, budget=budget))
        except SchemaError as error:
            if tool.strict:
                raise grammar_error(f"{tool.field}.parameters", str(error)) from None
        else:
            return _held_to(function, schema, form, enforced=tool.strict or _can_be_written(schema, form))
    return _held_to(function, tool.parameters, form, enforced=False)


def loosened(function: Function, form: CallFormat, *, wholly: bool = False) -> Function:
    """Returns a function that is held only to its schema's shape, or to nothing if it was already, or with `wholly`."""
    if function.strict or function.schema is None:
        return function
    shape = shape_of(schema := json.loads(function.schema))
    if wholly or shape == schema or not _can_be_written(shape, form):
        return _held_to(function, schema, form, enforced=False)
    return _held_to(function, shape, form, enforced=True)


def _can_be_written(schema: Schema, form: CallFormat) -> bool:
    """Returns whether the format can write the arguments. Between tags, an enforced call has only the listed keys."""
    return not form.tags or bool(schema.get("properties")) or schema.get("additionalProperties") is False


def _held_to(function: Function, schema: Schema, form: CallFormat, *, enforced: bool) -> Function:
    texts, typed = classify_arguments(schema, form.tags.after_value, enforced=enforced) if form.tags else ((), ())
    return replace(function, schema=json.dumps(schema) if enforced else None, text_keys=texts, typed=typed)
