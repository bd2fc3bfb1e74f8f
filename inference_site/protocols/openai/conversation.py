"""OpenAI's chat messages and tools, as clients send them.

A chat template gets them with every key, and the engine has its own checks of them for offline use.
Those run first, since their errors name the exact part.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta

from engine.validation import (
    DETAILS,
    MAX_NAME,
    NAME,
    ROLE,
    ROLES,
    MediaPart,
    check_messages,
    final_text,
    read_tools,
    read_video_options,
    respell_messages,
)
from inference_site.jobs.spec import Conversation
from inference_site.protocols.base import Json
from inference_site.protocols.fields import B, Body, about, coerced, read_fields

TemplateText = Annotated[Any, Meta(extra_json_schema={"type": ["string", "null"]})]  # only the template judges it


class MediaUrl(Body):
    url: str
    detail: Literal[DETAILS] | None = None  # type: ignore[valid-type]


class FileReference(Body):
    file_id: str


class TextPart(Body, tag="text"):
    text: str


class RefusalPart(Body, tag="refusal"):
    refusal: str


class ImagePart(Body, tag="image_url"):
    image_url: MediaUrl | str


class VideoPart(Body, tag="video_url"):
    video_url: MediaUrl | str


class FilePart(Body, tag="file"):
    file: FileReference


class PastCall(Body):
    function: Annotated[Json, about("Its name, and its arguments as an object or as JSON text.")]
    id: TemplateText = None
    type: TemplateText = None


class Message(Body):
    """One turn of a chat. Only an assistant's content may be null. vLLM's other spellings of parts are read too."""

    role: Annotated[str, about(f"Usually one of {', '.join(ROLES)}.", pattern=f"^{ROLE}$", examples=list(ROLES))]
    content: str | list[TextPart | RefusalPart | ImagePart | VideoPart | FilePart] | None = None
    name: TemplateText = None
    reasoning: TemplateText = None
    reasoning_content: TemplateText = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: TemplateText = None


class FunctionDefinition(Body):
    name: Annotated[str, Meta(pattern=f"^{NAME}{{1,{MAX_NAME}}}$")]
    description: str | None = None
    parameters: Annotated[Any, about("A JSON schema.", extra_json_schema={"type": ["object", "null"]})] = None
    strict: (
        Annotated[bool, about("Enforce all of the schema, or refuse it, even when the call isn't required.")] | None
    ) = None


class ToolDefinition(Body):
    function: FunctionDefinition
    type: Literal["function"] | None = None


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[ToolDefinition]


class ToolChoice(Body):
    """Either the one function to call, or the tools that may be called."""

    type: Literal["function", "allowed_tools"] | None = None
    function: FunctionDefinition | None = None
    allowed_tools: AllowedTools | None = None


def read_conversation(kind: type[B], values: Json) -> tuple[B, Conversation]:
    """Reads a body that has a conversation's fields. Returns it as a `kind`, and the conversation as it was sent."""
    _respell(values)
    check_messages(values.get("messages"))
    read_video_options(values.get("media_io_kwargs"))
    given = {name: values[name] for name in Conversation.__struct_fields__ if values.get(name) is not None}
    chat = Conversation(messages=given.pop("messages"), **coerced(kind, given))
    read_tools(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
    body = read_fields(kind, values)
    if chat.continue_final_message:
        final_text(chat.messages)
    return body, chat


def file_ids(body: Json) -> dict[str, Any]:
    """Returns what each part that names an uploaded file gives as its id, by the part's field."""
    _respell(body)
    files = {field: part.get("file") for field, part in _parts(body) if part.get("type") == "file"}
    return {field: file.get("file_id") if isinstance(file, dict) else None for field, file in files.items()}


def replace_media(body: Json, replacements: Iterable[MediaPart]) -> None:
    """Points parts of the body at new URLs. A part that names a file becomes a picture or a clip."""
    parts = dict(_parts(body))
    for new in replacements:
        part, kind = parts[new.field], f"{new.modality}_url"
        if part["type"] == "file":
            part.clear()
            part.update({"type": kind, kind: {}})
        part[kind] = {**part[kind], "url": new.source} if isinstance(part[kind], dict) else new.source


def _respell(body: Json) -> None:
    """Gives the body's parts their usual spelling, so that nothing after this need know the others."""
    if "messages" in body:
        body["messages"] = respell_messages(body["messages"])


def _parts(body: Json) -> Iterator[tuple[str, Json]]:
    """Yields each part of the messages' content with its field. The body may not have been checked yet."""
    messages = body.get("messages")
    for position, message in enumerate(messages if isinstance(messages, list) else ()):
        content = message.get("content") if isinstance(message, dict) else None
        for index, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(part, dict):
                yield f"messages[{position}].content[{index}]", part
