"""A request's content, laid out for the admin. Text stays text, and a browser is only ever sent to our stored files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from django.template.loader import render_to_string

from engine.inputs.parts import MODALITIES, read_part
from inference_site.accounts.models import digest
from inference_site.media.models import MediaFile


@dataclass(frozen=True)
class Block:
    label: str
    text: str  # for media, its URL in the body
    modality: str | None = None
    file: MediaFile | None = None


def text_block(label: str, value: Any) -> Block:
    return Block(label, _visible(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))


def conversation(messages: Iterable[dict[str, Any]], files: Mapping[str, MediaFile]) -> Iterator[Block]:
    """`files` are by their link's source."""
    for message in messages:
        content = message.get("content")
        if not content or not isinstance(content, list):
            yield text_block(message["role"], content or message)
            continue
        for place, entry in enumerate(content):
            label = "" if place else message["role"]
            if entry["type"] in MODALITIES:
                part = read_part(label, entry)
                yield Block(label, _visible(part.source), part.modality, files.get(digest(part.source)))
            else:
                yield text_block(label, entry[entry["type"]])


def render(blocks: Iterable[Block]) -> str:
    return render_to_string("jobs/blocks.html", {"blocks": list(blocks)})


def _visible(text: str) -> str:
    return text.replace("\0", "␀")
