"""Renders a stored chat and its messages, as the `openai` SDK's `retrieve` and `messages.list` read them."""

from typing import Annotated, Any

from inference_site.jobs.models import Request
from inference_site.protocols.base import Json
from inference_site.protocols.fields import Body, about
from inference_site.protocols.openai import chat
from inference_site.protocols.rendering import Response, spec_of


class StoredChatCompletion(chat.ChatCompletion, kw_only=True, tag="chat.completion"):
    """A chat's answer, with the metadata that it has now."""

    metadata: dict[str, str] = {}


class StoredChatUpdate(Body):
    """The metadata to put in place of a stored chat's. Null removes it."""

    metadata: chat.Metadata | None = None


class StoredMessage(Response):
    """One of the messages that a stored chat was sent."""

    id: str
    role: str
    content: Annotated[str | None, about("Its text, with that of several parts joined by newlines.")]
    content_parts: Annotated[list[Json] | None, about("If it had parts. Media are given as references.")]
    name: Any
    tool_calls: list[Json] | None
    tool_call_id: Any


def stored_chat(request: Request) -> StoredChatCompletion:
    answer = chat.render(request)
    fields = {name: getattr(answer, name) for name in answer.__struct_fields__}
    return StoredChatCompletion(**fields, metadata=spec_of(request).metadata)


def stored_messages(request: Request) -> list[StoredMessage]:
    messages = request.spec.conversation.messages if request.spec else []
    return [_message(f"{request.id}-{index}", one) for index, one in enumerate(messages)]


def _message(message_id: str, message: Json) -> StoredMessage:
    content, parts = message.get("content"), None
    if isinstance(content, list):
        parts, content = content, "\n".join(part["text"] for part in content if part["type"] == "text") or None
    others = {name: message.get(name) for name in ("name", "tool_calls", "tool_call_id")}
    return StoredMessage(message_id, message["role"], content, parts, **others)
