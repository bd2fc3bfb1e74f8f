"""Finds the pictures in a Messages body, and points them at stored media, so that the body can be sent again."""

from collections.abc import Iterable, Iterator
from typing import Any

from engine.types import InvalidRequest
from engine.validation import MediaPart
from inference_site.protocols.base import Json


def file_ids(body: Json) -> dict[str, Any]:
    """Returns what each picture that names an uploaded file gives as its id, by the block's field."""
    sources = {field: block["source"] for field, block in _pictures(body.get("messages"), "messages")}
    return {field: source.get("file_id") for field, source in sources.items() if source.get("type") == "file"}


def replace_media(body: Json, replacements: Iterable[MediaPart]) -> None:
    """Gives each picture its new URL. One from earlier in a thread isn't in the body, and is passed over."""
    blocks = dict(_pictures(body.get("messages"), "messages"))
    for new in replacements:
        if new.modality != "image":
            raise InvalidRequest(f"The file_id of {new.field} names a file that isn't a picture.", new.field)
        if new.field in blocks:
            blocks[new.field]["source"] = {"type": "url", "url": new.source}


def _pictures(items: Any, field: str) -> Iterator[tuple[str, Json]]:
    """Yields each image block in a list of messages or blocks, with its field. The list may not have been checked."""
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if not isinstance(item, dict):
            continue
        place, source = f"{field}[{index}]", item.get("source")
        if isinstance(source, dict) and item.get("type") == "image":
            yield place, item
        elif isinstance(source, dict):
            yield from _pictures(source.get("content"), f"{place}.source.content")
        yield from _pictures(item.get("content"), f"{place}.content")
