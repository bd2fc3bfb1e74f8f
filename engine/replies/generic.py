"""Tools for a model whose template has none: they, the earlier calls and their results all become ordinary messages."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from engine.inputs.chat import Message
from engine.replies.tools import Toolset

Content = str | Sequence[Mapping[str, Any]] | None

INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write exactly this, with its arguments as a JSON object:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come back between <tool_response> and </tool_response>. {duty}"""


def rewrite(messages: Sequence[Message], tools: Toolset, *, knows_system: bool) -> list[Message]:
    """Media parts keep their order."""
    plain: list[Message] = []
    follows_a_result = False
    for message in messages:
        if message["role"] == "tool":
            content = _join("<tool_response>", _as_data(message["content"]), "</tool_response>")
            plain.append(
                {"role": "user", "content": _join(plain.pop()["content"] if follows_a_result else "", content)}
            )
        elif message["role"] == "user" and follows_a_result:  # many templates insist that turns alternate
            plain.append({**message, "content": _join(plain.pop()["content"], message["content"])})
        else:
            calls = [_written(call["function"]) for call in message.get("tool_calls") or ()]
            changed = {"tool_calls": None, "content": _join(message.get("content"), *calls)} if calls else {}
            plain.append({**message, **changed})
        follows_a_result = message["role"] == "tool"
    if not tools.allowed:
        return plain
    first, instructions = plain[0], _instructions(tools)
    if first["role"] in ("system", "developer"):
        return [{**first, "content": _join(first["content"], "\n" + instructions)}, *plain[1:]]
    if knows_system:
        return [{"role": "system", "content": instructions}, *plain]
    return [{**first, "content": _join(instructions + "\n", first.get("content"))}, *plain[1:]]


def _instructions(tools: Toolset) -> str:
    names = {tool.name for tool in tools.allowed}
    listed = (tool["function"] for tool in tools.shown if tool["function"]["name"] in names)
    duty = "You must call a function now." if tools.must_call else "If you need no function, just answer."
    return INSTRUCTIONS.format(functions="\n".join(json.dumps(one, ensure_ascii=False) for one in listed), duty=duty)


def _written(function: Mapping[str, Any]) -> str:
    arguments = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    call = json.dumps({"name": function.get("name"), "arguments": arguments}, ensure_ascii=False)
    return "<tool_call>\n" + call.replace("</tool_call>", r"<\/tool_call>") + "\n</tool_call>"


def _as_data(content: Content) -> Content:
    """A result can't end its own frame."""
    if isinstance(content, str):
        return content.replace("</tool_response>", r"<\/tool_response>")
    return [{**part, "text": _as_data(part["text"])} if part["type"] == "text" else part for part in content or ()]


def _join(*given: Content) -> Content:
    contents = [content for content in given if content]
    if all(isinstance(content, str) for content in contents):
        return "\n".join(map(str, contents))
    return [part for one in contents for part in ([{"type": "text", "text": one}] if isinstance(one, str) else one)]
