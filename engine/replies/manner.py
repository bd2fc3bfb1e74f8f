"""How one model thinks and calls tools, as its chat template shows, and so the form of its reply to a conversation."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from engine.errors import InvalidRequest
from engine.inputs.chat import Message
from engine.messages import Function, Reply
from engine.replies import generic
from engine.replies.formats import FORMATS, GENERIC, THINKING
from engine.replies.schemas import arguments_schema, text_keys
from engine.replies.tools import Toolset

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

TRIAL_NAME, TRIAL_TEXT = "trial_function", "Trial text"


class Manner:
    def __init__(self, source: str, render: Render, *, always_thinks: bool = False) -> None:
        """`render` raises `InvalidRequest` for what the template refuses."""
        self._marks = THINKING[0] if always_thinks else next((m for m in THINKING if m[1] in source), None)
        asked = {"role": "user", "content": "?"}
        call = {"id": "a" * 9, "type": "function", "function": {"name": TRIAL_NAME, "arguments": '{"x": "y"}'}}
        turns: list[Message] = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a" * 9, "content": "."},
        ]
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        function = {"name": TRIAL_NAME, "description": TRIAL_TEXT, "parameters": parameters}

        def shown(*messages: Message, **variables: Any) -> str:
            with suppress(InvalidRequest):
                return render(messages, variables)
            return ""

        with_tools = shown(asked, *turns, tools=[{"type": "function", "function": function}])
        written = [name for name, form in FORMATS.items() if form.is_written_by(with_tools, TRIAL_NAME)]
        self._knows_tools = TRIAL_TEXT in with_tools
        self._knows_calls = TRIAL_NAME in shown(asked, *turns)
        self._knows_system = TRIAL_TEXT in shown({"role": "system", "content": TRIAL_TEXT}, asked)
        self._own_format = written[0] if written and self._knows_tools else None

    def present(self, messages: Sequence[Message], tools: Toolset, *, parsed: bool) -> tuple[Sequence[Message], Any]:
        """The messages and the tools, as the template is to get them. A format that we can't read is fine unparsed."""
        suffices = (self._knows_tools and not parsed) if tools.allowed else self._knows_calls
        if not self._own_format and not suffices:
            return generic.rewrite(messages, tools, knows_system=self._knows_system), None
        if self._own_format and FORMATS[self._own_format].short_ids:
            messages = [_with_short_ids(message) for message in messages]
        return messages, list(tools.shown) or None

    def reply(self, rendered: str, begun: str | None, tools: Toolset) -> Reply | None:
        """`begun` is the text of a final message that the model is to continue."""
        marks, opened = self._marks, False
        if marks:
            ending = rendered.rstrip()
            opened = marks[0] in begun.rpartition(marks[1])[2] if begun else ending.endswith(marks[0])
            if not opened and (begun or ending.endswith(marks[1])):
                marks = None
        if not marks and not tools.allowed:
            return None
        name, functions = self._own_format or GENERIC, []
        for tool in tools.allowed:
            schema = arguments_schema(tool.parameters) if tool.strict or tools.must_call else None
            keys = text_keys(tool.parameters, FORMATS[name].pairs, enforced=schema is not None)
            functions.append(Function(tool.name, tool.field, json.dumps(schema) if schema else None, keys))
        return Reply(marks, opened, name, tuple(functions), tools.must_call, tools.parallel)


def _with_short_ids(message: Message) -> Message:
    def short(given: Any) -> str:
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id"))}
    calls = [{**call, "id": short(call.get("id"))} for call in message.get("tool_calls") or ()]
    return {**message, "tool_calls": calls or None}
