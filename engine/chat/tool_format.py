"""Detects from a chat template how its model writes thinking and tool calls."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from engine.chat import generic_tools
from engine.chat.messages import Message
from engine.grammar.formats import FORMATS, GENERIC, REFLECTION, THINKING, with_name
from engine.grammar.functions import as_functions
from engine.grammar.tools import NO_PARAMETERS, Tool, Toolset
from engine.types.errors import InvalidRequest
from engine.types.messages import ReplyFormat

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

PROBE_NAME, PROBE_TEXT = "probe_function", "Probe text"


class ToolFormatDetector:
    """Probes one template at the start, then adapts each chat to it and gives the format of the reply.

    A template that writes none of `FORMATS` gets the generic format, which `generic_tools.py` explains to the model.
    """

    def __init__(self, source: str, render: Render, *, always_thinks: bool = False) -> None:
        """`render` raises `InvalidRequest` for what the template refuses."""
        asked = {"role": "user", "content": "?"}
        call = {"id": "a" * 9, "type": "function", "function": {"name": PROBE_NAME, "arguments": {"x": "y"}}}
        calling = {"role": "assistant", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "a" * 9, "content": "."}
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        function = {"name": PROBE_NAME, "description": PROBE_TEXT, "parameters": parameters}

        def probe(*messages: Message, **variables: Any) -> str:
            with suppress(InvalidRequest):
                return render(messages, variables)
            return ""

        def renders_thinking(field: str) -> bool:
            return PROBE_TEXT in probe(asked, {**calling, field: PROBE_TEXT}, result)

        with_tools = probe(asked, calling, result, tools=[{"type": "function", "function": function}])
        answered = probe(asked, {"role": "assistant", "content": PROBE_TEXT}, asked)
        written = [name for name, form in FORMATS.items() if form.matches(with_tools, PROBE_NAME)]
        self._knows_tools = PROBE_TEXT in with_tools
        self._knows_calls = PROBE_NAME in probe(asked, calling, result)
        numbered = {**parameters, "properties": {"x": {"type": "integer", "enum": [1], "default": 1}}}
        probes = {_with_every_field: {"name": PROBE_NAME}, _with_text_defaults: {**function, "parameters": numbered}}
        probes[_with_object_properties] = {**function, "parameters": {**parameters, "properties": {"x": True}}}
        self._tool_repairs = [
            repair for repair, one in probes.items() if not probe(asked, tools=[{"type": "function", "function": one}])
        ]
        self._renames_thinking = renders_thinking("thinking") and not renders_thinking("reasoning_content")
        self._own_format = written[0] if written and self._knows_tools else None
        self._format = self._own_format or GENERIC
        in_source = (pair for pair in THINKING if any(delimiter in source for delimiter in pair))
        self._thinking = THINKING[0] if always_thinks else next(in_source, None)
        for name, form in FORMATS.items():
            if form.channels and form.channels.answers[0] + PROBE_TEXT in answered:
                self._format, self._thinking = name, form.channels.delimiters

    def adapt(self, messages: Sequence[Message], tools: Toolset, *, parsed: bool) -> tuple[Sequence[Message], Any]:
        """Returns the messages and the tool definitions in the form that the template takes.

        `parsed` says whether calls will be parsed out of the reply. If not, a template may keep a format that we can't
        parse.
        """
        suffices = (self._knows_tools and not parsed) if tools.allowed else self._knows_calls
        if not self._own_format and not suffices:
            return generic_tools.rewrite(messages, tools), None
        if FORMATS[self._format].short_ids:
            messages = [_with_short_ids(message) for message in messages]
        if self._renames_thinking:
            messages = [_with_thinking(message) for message in messages]
        shown = list(tools.shown)
        for repair in self._tool_repairs:
            shown = [{"type": "function", **tool, "function": repair(tool["function"])} for tool in shown]
        return messages, shown or None

    def reply_format(self, rendered: str, continued: str | None, tools: Toolset) -> ReplyFormat | None:
        """Returns the format of the reply to a rendered chat, or None if the reply can only be content.

        `continued` is the text of a final message that the model is to continue.
        """
        thinking, opened = self._thinking, False
        if thinking and FORMATS[self._format].channels:
            thinking = None if continued is not None else thinking
        elif thinking:
            ending = rendered.rstrip().removesuffix(REFLECTION).rstrip()
            opened = thinking[0] in continued.rpartition(thinking[1])[2] if continued else ending.endswith(thinking[0])
            if not opened and (continued or ending.endswith(thinking[1])):
                thinking = None
        if not thinking and not tools.allowed:
            return None
        for tool in tools.allowed:
            self._check_name(tool)
        functions = as_functions(tools, FORMATS[self._format])
        return ReplyFormat(thinking, opened, self._format, functions, tools.must_call, tools.parallel)

    def _check_name(self, tool: Tool) -> None:
        """Refuses a tool with a name that the format reserves."""
        channels = FORMATS[self._format].channels
        headers = (channels.thinking, channels.preamble, *channels.answers) if channels else ()
        if channels and any(re.fullmatch(with_name(channels.call, tool.name), header) for header in headers):
            raise InvalidRequest(f"This model can't call a tool named {tool.name}. Rename it.", f"{tool.field}.name")


def _with_every_field(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fills in the description and the parameters, for templates that fail without them."""
    given = function.get("parameters") or {}
    parameters = {**NO_PARAMETERS, **given} if isinstance(given, Mapping) else given
    return {"description": "", **function, "parameters": parameters}


def _with_object_properties(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Writes `properties`, and each schema in it, as an object, for templates that can't take true, false or null."""
    if not isinstance(parameters := function.get("parameters"), Mapping) or "properties" not in parameters:
        return function
    named = parameters["properties"] if isinstance(parameters["properties"], Mapping) else {}
    objects = {key: part if isinstance(part, Mapping) else {} for key, part in named.items() if part is not False}
    return {**function, "parameters": {**parameters, "properties": objects}}


def _with_text_defaults(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Writes the default of an argument with choices as JSON text, since gpt-oss's template takes it for a string."""

    def spelled(part: Any) -> Any:
        has_choices = isinstance(part, Mapping) and ("enum" in part or "oneOf" in part)
        is_text = not has_choices or isinstance(part.get("default", ""), str)
        return part if is_text else {**part, "default": json.dumps(part["default"])}

    match function:
        case {"parameters": {"properties": dict(named)} as parameters}:
            return {**function, "parameters": {**parameters, "properties": {k: spelled(v) for k, v in named.items()}}}
    return function


def _with_thinking(message: Message) -> Message:
    """Copies a message's reasoning to `thinking`, for templates that read only that field."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    return {"thinking": thought, **message} if thought else message


def _with_short_ids(message: Message) -> Message:
    """Replaces call ids with hashes of nine characters, the only length that Mistral's templates take."""

    def short(given: Any) -> str:
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id"))}
    calls = [{**call, "id": short(call.get("id"))} for call in message.get("tool_calls") or ()]
    return {**message, "tool_calls": calls or None}
