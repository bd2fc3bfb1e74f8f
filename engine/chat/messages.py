"""Validates chat messages in OpenAI's format, with no model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from engine.multimodal.parts import MODALITIES, read_part
from engine.types.checks import Validator
from engine.types.errors import InvalidRequest

MAX_MESSAGES = 10_000
MAX_CALLS = 10_000  # in all of a chat's messages: a template may need a turn for each
ROLES = ("system", "developer", "user", "assistant", "tool")
ROLE = "[A-Za-z][A-Za-z0-9_-]{0,63}"  # some models have roles of their own, which only their template can judge
TEXT_PARTS = ("text", "refusal")  # a part's text is under the key that its type names

Message = Mapping[str, Any]

_check = Validator(InvalidRequest)


def check_messages(messages: Any) -> None:
    """Raises `InvalidRequest`, naming the field, unless `messages` is a well-formed chat."""
    if not isinstance(messages, list | tuple) or not 1 <= len(messages) <= MAX_MESSAGES:
        _check.refuse("messages", messages, f"a list of 1 to {MAX_MESSAGES} messages")
    for position, message in enumerate(messages):
        field = f"messages[{position}]"
        if not isinstance(message, Mapping):
            _check.refuse(field, message, "an object with a role and content")
        if not isinstance(role := message.get("role"), str) or not re.fullmatch(ROLE, role) or role == "function":
            _check.refuse(f"{field}.role", role, f"one of {', '.join(ROLES)}, or a word that the template knows")
        content = message.get("content")
        if isinstance(content, list | tuple):
            for index, part in enumerate(content):
                _check_part(f"{field}.content[{index}]", part)
        elif not isinstance(content, str) and not (content is None and message["role"] == "assistant"):
            _check.refuse(f"{field}.content", content, "a string or a list of parts")
        calls = message.get("tool_calls")
        if calls is not None and not (isinstance(calls, list | tuple) and all(map(_is_call, calls))):
            _check.refuse(f"{field}.tool_calls", calls, "a list of function calls")
        if message.get("function_call") is not None:
            raise InvalidRequest(f"{field}.function_call is not supported. Use tool_calls.", f"{field}.function_call")
    if (count := sum(len(message.get("tool_calls") or ()) for message in messages)) > MAX_CALLS:
        raise InvalidRequest(f"messages hold {count} tool calls, and the limit is {MAX_CALLS}.", "messages")


def final_text(messages: Sequence[Message]) -> str:
    """Returns the text that `continue_final_message` would continue. Raises `InvalidRequest` if there is none."""
    content = messages[-1].get("content")
    text = content[-1].get("text") if isinstance(content, list | tuple) and content else content
    if not isinstance(text, str) or messages[-1].get("tool_calls"):
        raise InvalidRequest("The final message must end in text to be continued.", "continue_final_message")
    return text


def _check_part(field: str, part: Any) -> None:
    if not isinstance(part, Mapping):
        _check.refuse(field, part, "an object with a type")
    _check.choice(f"{field}.type", part.get("type"), (*TEXT_PARTS, *MODALITIES))
    if part["type"] in MODALITIES:
        read_part(field, part)
    elif not isinstance(text := part.get(part["type"]), str):
        _check.refuse(f"{field}.{part['type']}", text, "a string")


def _is_call(call: Any) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)
