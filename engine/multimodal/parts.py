"""Finds and validates the pictures and clips in a chat or beside a raw prompt, with no model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from engine.media.limits import MAX_CLIP_SECONDS
from engine.types.checks import Validator
from engine.types.errors import BadMedia, InvalidRequest

MODALITIES = {"image_url": "image", "video_url": "video", "image_pil": "image"}  # by the type of a part
DETAILS = ("auto", "low", "high", "original")
DECODER_CHOICES = ("backend", "video_backend")  # vLLM's, and we have one decoder

_check = Validator(InvalidRequest)


def _check_indices(field: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or not all(type(index) is int and 0 <= index < 2**31 for index in value):
        _check.refuse(field, value, "a list of frame numbers")


VIDEO_OPTIONS: dict[str, Callable[[str, Any], None]] = {
    "fps": partial(_check.number, low=0.001, high=1000),
    "duration": partial(_check.number, low=0.001, high=MAX_CLIP_SECONDS),
    "num_frames": partial(_check.integer, low=1, high=2**31),
    "total_num_frames": partial(_check.integer, low=1, high=2**31),
    "frames_indices": _check_indices,
    "do_sample_frames": _check.boolean,
}


@dataclass(frozen=True)
class MediaPart:
    """One picture or clip of a request, before it is fetched or decoded."""

    field: str  # its name in errors, as in messages[0].content[1]
    modality: str
    source: Any  # a URL; offline, also a file's bytes, a PIL image, an array, or frames
    detail: str = "auto"
    video_options: Mapping[str, Any] | None = None  # the request's `media_io_kwargs.video`


@contextmanager
def as_invalid_request(part: MediaPart) -> Iterator[None]:
    """Turns a `BadMedia` into an `InvalidRequest` that names the part."""
    try:
        yield
    except BadMedia as error:
        raise InvalidRequest(f"{part.field} {error}", part.field) from error


def read_part(field: str, part: Mapping[str, Any]) -> MediaPart:
    """Parses a message's media part, or raises `InvalidRequest`. Nothing is fetched or decoded."""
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


def read_video_options(given: Any) -> dict[str, Any]:
    """Returns the options for clips in vLLM's `media_io_kwargs`, or raises `InvalidRequest`."""
    if not isinstance(given, Mapping | None) or not all(
        isinstance(one, Mapping | None) for one in (given or {}).values()
    ):
        _check.refuse("media_io_kwargs", given, 'an object such as {"video": {"fps": 2}}')
    options = {}
    for modality, inner in (given or {}).items():
        for name, value in (inner or {}).items():
            field = f"media_io_kwargs.{modality}.{name}"[:200]
            if value is None or name in DECODER_CHOICES or (name in ("fps", "num_frames") and value == -1):
                continue
            if modality != "video" or name not in VIDEO_OPTIONS:
                raise InvalidRequest(f"{field} is not supported.", field)
            VIDEO_OPTIONS[name](field, value)
            options[name] = value
    return options


def media_parts(messages: Sequence[Mapping[str, Any]], media_io_kwargs: Any = None) -> Iterator[MediaPart]:
    """Yields the media parts of validated messages, in order."""
    options = read_video_options(media_io_kwargs) or None
    for position, message in enumerate(messages):
        content = message.get("content")
        for index, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if part["type"] in MODALITIES:
                yield replace(read_part(f"messages[{position}].content[{index}]", part), video_options=options)


def offline_parts(given: Any) -> list[MediaPart]:
    """Returns the parts in vLLM's `multi_modal_data`, which has one item or a list of them for each modality."""
    if given is None:
        return []
    if not isinstance(given, Mapping) or not given.keys() <= set(MODALITIES.values()):
        _check.refuse("multi_modal_data", given, 'an object with "image", "video" or both')
    return [
        MediaPart(f"multi_modal_data.{modality}[{i}]", modality, item)
        for modality, items in given.items()
        for i, item in enumerate(_as_items(modality, items))
    ]


def _as_items(modality: str, given: Any) -> Iterable[Any]:
    """Returns one modality's value as a sequence of items.

    A list of frames is one clip, and so is a pair of frames and metadata. A stacked array is several items.
    """
    if given is None:
        return []
    if modality == "image":
        several = isinstance(given, list | tuple) or getattr(given, "ndim", None) == 4
    elif isinstance(given, list):
        several = not given or not (hasattr(given[0], "getbands") or getattr(given[0], "ndim", None) == 3)
    else:
        several = getattr(given, "ndim", None) == 5
    return given if several else [given]
