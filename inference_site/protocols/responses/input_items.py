"""Lists all that a stored response was given, earlier turns included, as items that can be sent again."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from inference_site.jobs.models import Request
from inference_site.protocols.base import Json
from inference_site.protocols.responses import items
from inference_site.protocols.responses.items import Item, OutputText, ReasoningText
from inference_site.protocols.responses.segments import ID_PREFIX


class InputMessageItem(Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Any]


class CallOutputItem(Item, tag="function_call_output"):
    call_id: str | None
    output: str | list[Json]


ListedItem = InputMessageItem | CallOutputItem | items.ReasoningItem | items.CallItem


def input_items(request: Request) -> list[ListedItem]:
    messages = request.spec.conversation.messages[bool(request.spec.reply_fields.get("instructions")) :]
    ids = (f"in_{request.id.removeprefix(ID_PREFIX)}{number}" for number in count())
    return [item for message in messages for item in _items(request, message, ids)]


def _items(request: Request, message: Json, ids: Iterator[str]) -> Iterator[ListedItem]:
    role, content = message["role"], message["content"]
    if role == "tool":
        output = content if isinstance(content, str) else list(map(_part, content))
        yield CallOutputItem(next(ids), "completed", message.get("tool_call_id"), output)
    elif role != "assistant":
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        yield InputMessageItem(next(ids), "completed", role, list(map(_part, parts)))
    else:
        if message.get("reasoning"):
            yield items.ReasoningItem(next(ids), "completed", [ReasoningText(message["reasoning"])])
        if content:
            yield InputMessageItem(next(ids), "completed", role, [OutputText(content)])
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            yield items.call_item(request, next(ids), "completed", call["id"] or "", name, text)


def _part(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    if part["type"] == "image_url":
        picture = part["image_url"]
        return {"type": "input_image", "image_url": picture["url"], "detail": picture.get("detail") or "auto"}
    return part
