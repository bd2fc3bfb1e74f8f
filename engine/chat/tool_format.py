"""How one model thinks and calls tools, as its chat template shows, and so the form of its reply to a conversation."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from engine.chat import generic_tools
from engine.chat.messages import Message
from engine.grammar.argument_types import describe
from engine.grammar.formats import FORMATS, GENERIC, REFLECTION, THINKING, naming
from engine.grammar.schemas import arguments_schema
from engine.grammar.tools import NO_PARAMETERS, Tool, Toolset
from engine.types.errors import InvalidRequest
from engine.types.messages import Function, Reply

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

TRIAL_NAME, TRIAL_TEXT = "trial_function", "Trial text"


class Manner:
    def __init__(self, source: str, render: Render, *, always_thinks: bool = False) -> None:
        """`render` raises `InvalidRequest` for what the template refuses."""
        asked = {"role": "user", "content": "?"}
        call = {"id": "a" * 9, "type": "function", "function": {"name": TRIAL_NAME, "arguments": {"x": "y"}}}
        calling = {"role": "assistant", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "a" * 9, "content": "."}
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        function = {"name": TRIAL_NAME, "description": TRIAL_TEXT, "parameters": parameters}

        def shown(*messages: Message, **variables: Any) -> str:
            with suppress(InvalidRequest):
                return render(messages, variables)
            return ""

        def shows_thinking(field: str) -> bool:
            return TRIAL_TEXT in shown(asked, {**calling, field: TRIAL_TEXT}, result)

        with_tools = shown(asked, calling, result, tools=[{"type": "function", "function": function}])
        answered = shown(asked, {"role": "assistant", "content": TRIAL_TEXT}, asked)
        written = [name for name, form in FORMATS.items() if form.is_written_by(with_tools, TRIAL_NAME)]
        self._knows_tools = TRIAL_TEXT in with_tools
        self._knows_calls = TRIAL_NAME in shown(asked, calling, result)
        numbered = {**parameters, "properties": {"x": {"type": "integer", "enum": [1], "default": 1}}}
        trials = {_with_every_field: {"name": TRIAL_NAME}, _with_text_defaults: {**function, "parameters": numbered}}
        self._tool_repairs = [
            repair for repair, one in trials.items() if not shown(asked, tools=[{"type": "function", "function": one}])
        ]
        self._renames_thinking = shows_thinking("thinking") and not shows_thinking("reasoning_content")
        self._own_format = written[0] if written and self._knows_tools else None
        self._format = self._own_format or GENERIC
        self._marks = THINKING[0] if always_thinks else next((m for m in THINKING if any(x in source for x in m)), None)
        for name, form in FORMATS.items():
            if form.channels and form.channels.answers[0] + TRIAL_TEXT in answered:
                self._format, self._marks = name, form.channels.marks

    def present(self, messages: Sequence[Message], tools: Toolset, *, parsed: bool) -> tuple[Sequence[Message], Any]:
        """The messages and the tools, as the template is to get them. A format that we can't read is fine unparsed."""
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

    def reply(self, rendered: str, begun: str | None, tools: Toolset) -> Reply | None:
        """`begun` is the text of a final message that the model is to continue."""
        marks, opened = self._marks, False
        if marks and FORMATS[self._format].channels:
            marks = None if begun is not None else marks
        elif marks:
            ending = rendered.rstrip().removesuffix(REFLECTION).rstrip()
            opened = marks[0] in begun.rpartition(marks[1])[2] if begun else ending.endswith(marks[0])
            if not opened and (begun or ending.endswith(marks[1])):
                marks = None
        if not marks and not tools.allowed:
            return None
        functions = tuple(self._function(tool, enforced=tool.strict or tools.must_call) for tool in tools.allowed)
        return Reply(marks, opened, self._format, functions, tools.must_call, tools.parallel)

    def _function(self, tool: Tool, *, enforced: bool) -> Function:
        schema = json.dumps(arguments_schema(tool.parameters)) if enforced else None
        pairs, channels = FORMATS[self._format].pairs, FORMATS[self._format].channels
        headers = (channels.thinking, channels.preamble, *channels.answers) if channels else ()
        if channels and any(re.fullmatch(naming(channels.call, tool.name), header) for header in headers):
            raise InvalidRequest(f"This model can't call a tool named {tool.name}. Rename it.", f"{tool.field}.name")
        text_keys, typed = describe(tool.parameters, pairs.after_value, enforced=enforced) if pairs else ((), ())
        return Function(tool.name, tool.field, schema, text_keys, typed)


def _with_every_field(function: Mapping[str, Any]) -> Mapping[str, Any]:
    given = function.get("parameters") or {}
    parameters = {**NO_PARAMETERS, **given} if isinstance(given, Mapping) else given
    return {"description": "", **function, "parameters": parameters}


def _with_text_defaults(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Spells out the default of an argument with choices, which gpt-oss's template takes for a string."""

    def spelled(part: Any) -> Any:
        chooses = isinstance(part, Mapping) and ("enum" in part or "oneOf" in part)
        is_text = not chooses or isinstance(part.get("default", ""), str)
        return part if is_text else {**part, "default": json.dumps(part["default"])}

    match function:
        case {"parameters": {"properties": dict(named)} as parameters}:
            return {**function, "parameters": {**parameters, "properties": {k: spelled(v) for k, v in named.items()}}}
    return function


def _with_thinking(message: Message) -> Message:
    thought = message.get("reasoning_content") or message.get("reasoning")
    return {"thinking": thought, **message} if thought else message


def _with_short_ids(message: Message) -> Message:
    def short(given: Any) -> str:
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id"))}
    calls = [{**call, "id": short(call.get("id"))} for call in message.get("tool_calls") or ()]
    return {**message, "tool_calls": calls or None}
