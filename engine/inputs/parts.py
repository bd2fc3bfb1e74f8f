"""The pictures and clips in a conversation, whatever the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.checks import Check
from engine.errors import InvalidRequest

MODALITIES = {"image_url": "image", "video_url": "video", "image_pil": "image"}  # by the type of a part
DETAILS = ("auto", "low", "high", "original")

_check = Check(InvalidRequest)


@dataclass(frozen=True)
class MediaPart:
    field: str  # what an error calls it, as in messages[0].content[1]
    modality: str
    source: Any  # a URL; offline, also a PIL image or a file's bytes
    detail: str = "auto"


def read_part(field: str, part: Mapping[str, Any]) -> MediaPart:
    """Raises `InvalidRequest` unless the part is well formed. Nothing is fetched or decoded."""
    kind = part["type"]
    given = part.get(kind)
    if kind == "image_pil":
        if not hasattr(given, "getbands"):
            _check.refuse(f"{field}.{kind}", given, "a PIL image (over HTTP, send an image_url part)")
        return MediaPart(field, "image", given)
    url, detail = (given.get("url"), given.get("detail")) if isinstance(given, Mapping) else (given, None)
    if not isinstance(url, str):
        _check.refuse(f"{field}.{kind}", given, 'an object such as {"url": "https://…"}')
    if detail is not None:
        _check.choice(f"{field}.{kind}.detail", detail, DETAILS)
    return MediaPart(field, MODALITIES[kind], url, detail or "auto")


def media_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[MediaPart]:
    """Those of checked messages, in order."""
    for position, message in enumerate(messages):
        content = message.get("content")
        for place, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if part["type"] in MODALITIES:
                yield read_part(f"messages[{position}].content[{place}]", part)
