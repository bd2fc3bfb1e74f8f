"""Turns the parts of an item's content into a chat's, and finds the pictures and clips among them."""

from collections.abc import Iterable, Iterator
from typing import Any

from engine.types import InvalidRequest
from engine.validation import MediaPart
from inference_site.protocols.base import Json
from inference_site.protocols.responses.body import InputPart, read_object, require

TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
FILE_TYPES = ("input_image", "input_file")


def read_content(content: Any, field: str) -> tuple[str | list[Json], list[str]]:
    """Returns content as a chat has it, with the field of each of its parts."""
    if isinstance(require(content, field, "text or a list of parts"), str):
        return content, []
    fields = [f"{field}[{index}]" for index in range(len(content))]
    return [_read_part(given, name) for given, name in zip(content, fields, strict=True)], fields


def read_text(content: Any, field: str) -> str:
    """Returns the text of content that can have no pictures."""
    parts, fields = read_content(content, field)
    if isinstance(parts, str):
        return parts
    for part, name in zip(parts, fields, strict=True):
        if part["type"] != "text":
            raise InvalidRequest(f"{name} must be text.", name)
    return "\n".join(part["text"] for part in parts)


def file_ids(body: Json) -> dict[str, Any]:
    """Returns what each part that names an uploaded file gives as its id, by the part's field."""
    named = ((field, part.get("file_id")) for field, part in _parts(body) if part.get("type") in FILE_TYPES)
    return {field: file_id for field, file_id in named if file_id is not None}


def replace_media(body: Json, replacements: Iterable[MediaPart]) -> None:
    """Points parts of the body at new URLs. Those of an earlier response aren't in the body, and need no change."""
    parts = dict(_parts(body))
    for new in replacements:
        if (part := parts.get(new.field)) is not None:
            given = part.get(kind := f"{new.modality}_url")
            part[kind] = {**given, "url": new.source} if isinstance(given, dict) else new.source
            part["type"] = "input_image" if new.modality == "image" else "video_url"
            part.pop("file_id", None)


def _read_part(given: Any, field: str) -> Json:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    part = read_object(InputPart, given, field)
    if part.type in TEXT_TYPES:
        return {"type": "text", "text": require(part.text, f"{field}.text")}
    if part.type in ("refusal", "encrypted_content"):  # the second is how Codex sends one agent's text to another
        return {"type": "text", "text": require(getattr(part, part.type), f"{field}.{part.type}")}
    if part.type in ("input_image", "image_url", "input_video", "video_url"):
        kind = "image_url" if "image" in part.type else "video_url"
        url = require(getattr(part, kind), f"{field}.{kind}", "a URL")
        return {"type": kind, kind: {"detail": part.detail} | (url if isinstance(url, dict) else {"url": url})}
    advice = "Models read text, pictures and clips. Send a document's text as input_text, and a picture as input_image."
    raise InvalidRequest(f"{field} has the type {part.type[:100]!a}. {advice}", field, "unsupported_parameter")


def _parts(body: Json) -> Iterator[tuple[str, Json]]:
    """Yields each part of the input with its field. The body may not have been checked yet."""
    items = body.get("input")
    for position, item in enumerate(items if isinstance(items, list) else ()):
        for name in ("content", "output"):
            parts = item.get(name) if isinstance(item, dict) else None
            for index, part in enumerate(parts if isinstance(parts, list) else ()):
                if isinstance(part, dict):
                    yield f"input[{position}].{name}[{index}]", part
