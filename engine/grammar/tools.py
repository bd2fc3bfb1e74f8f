"""Validates OpenAI's `tools` and `tool_choice`, with no model, and reduces them to the functions that may be called."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from engine.grammar.formats import NAME
from engine.types.checks import Validator
from engine.types.errors import InvalidRequest
from engine.types.structured import schema_text

MAX_TOOLS = 1024
MAX_NAME = 128
NO_PARAMETERS = {"type": "object", "properties": {}}
CHOICES = '"none", "auto", "required", or an object such as {"type": "function", "function": {"name": …}}'

_check = Validator(InvalidRequest)


@dataclass(frozen=True)
class Tool:
    """One validated function. With `strict`, its arguments must fit `parameters`."""

    field: str  # its name in errors, as in tools[0].function
    name: str
    parameters: dict[str, Any]
    strict: bool
    description: str = ""

    @property
    def identity(self) -> str:
        """A text that is the same for two listings of one tool, whatever the order of their keys."""
        return json.dumps([self.name, self.description, self.parameters, self.strict], sort_keys=True)


@dataclass(frozen=True)
class Toolset:
    """The tools that a request shows to the model, and the calls that its `tool_choice` allows."""

    shown: tuple[Mapping[str, Any], ...] = ()  # as the caller wrote them, for the prompt
    allowed: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True


def read_tools(tools: Any, tool_choice: Any = None, parallel_tool_calls: Any = None) -> Toolset:
    """Returns a request's tools, or raises `InvalidRequest`. With a choice of "none", the model is shown no tools.

    A tool that is listed twice counts once.
    """
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        _check.refuse("tools", tools, f"a list of at most {MAX_TOOLS} tools")
    if parallel_tool_calls is not None:
        _check.boolean("parallel_tool_calls", parallel_tool_calls)
    by_name: dict[str, Tool] = {}
    shown: dict[str, dict[str, Any]] = {}
    for position, given in enumerate(tools or ()):
        tool = _read_tool(f"tools[{position}]", given)
        first = by_name.setdefault(tool.name, tool)
        shown.setdefault(tool.name, {**_without_nulls(given), "function": _without_nulls(given["function"])})
        if first is not tool and first.identity != tool.identity:
            raise InvalidRequest(f"Two different tools are named {tool.name}.", f"{tool.field}.name")
    mode, names = _read_choice(tool_choice, by_name.keys())
    if mode in ("required", "named") and not names:
        raise InvalidRequest("tool_choice asks for a call, and there is no tool to call.", "tool_choice")
    if mode == "none" or not names:
        return Toolset()
    parallel = parallel_tool_calls is not False and mode != "named"
    allowed = tuple(by_name[name] for name in dict.fromkeys(names))
    return Toolset(tuple(shown.values()), allowed, mode != "auto", parallel)


def _read_tool(field: str, given: Any) -> Tool:
    if not isinstance(given, Mapping):
        _check.refuse(field, given, 'an object such as {"type": "function", "function": {"name": …}}')
    _check.choice(f"{field}.type", given.get("type") or "function", ["function"])
    field, function = f"{field}.function", given.get("function")
    if not isinstance(function, Mapping):
        _check.refuse(field, function, "an object with a name")
    if not isinstance(name := function.get("name"), str) or not re.fullmatch(f"{NAME}{{1,{MAX_NAME}}}", name):
        _check.refuse(f"{field}.name", name, f"1 to {MAX_NAME} letters, digits and the signs _-.:/")
    if not isinstance(function.get("description"), str | None):
        _check.refuse(f"{field}.description", function["description"], "a string")
    if function.get("strict") is not None:
        _check.boolean(f"{field}.strict", function["strict"])
    parameters = json.loads(schema_text(f"{field}.parameters", function.get("parameters") or NO_PARAMETERS))
    return Tool(field, name, parameters, bool(function.get("strict")), function.get("description") or "")


def _read_choice(choice: Any, names: Collection[str]) -> tuple[str, list[str]]:
    """Returns the mode ("auto", "none", "required" or "named"), and the names that may be called."""
    match choice:
        case None | "auto" | "none" | "required":
            return choice or "auto", list(names)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            return mode, [_chosen_name(one, names) for one in listed]
    return "named", [_chosen_name(choice, names)]


def _chosen_name(choice: Any, names: Collection[str]) -> str:
    match choice:
        case {"function": {"name": str(name)}} if name in names:
            return name
        case {"function": {"name": str(name)}}:
            _check.refuse("tool_choice", name, "the name of one of the tools")
    _check.refuse("tool_choice", choice, CHOICES)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
