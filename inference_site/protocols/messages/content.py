"""Turns Anthropic's content blocks into a chat's parts. Documents and search results become tagged text."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import Any, NamedTuple

from inference_site.protocols.base import Json
from inference_site.protocols.messages.blocks import (
    Base64Source,
    DocumentBlockParam,
    ImageBlockParam,
    PlainTextSource,
    SearchResultBlockParam,
    TextBlockParam,
    ToolReferenceBlockParam,
    UrlSource,
)


class Part(NamedTuple):
    """One part of a chat's message, with the client's name for the block that it came from."""

    value: Json
    field: str


def numbered(content: str | list[Any] | None, field: str) -> list[tuple[Any, str]]:
    """Returns each block of a content with its field. A string is one text block."""
    if isinstance(content, str):
        return [(TextBlockParam(content), field)]
    return [(block, f"{field}[{index}]") for index, block in enumerate(content or ())]


def text_part(text: str, field: str) -> Part:
    return Part({"type": "text", "text": text}, field)


def to_parts(blocks: Iterable[tuple[Any, str]]) -> Iterator[Part]:
    """Yields the parts that these blocks show the model. Calls, results, thinking and changes of tools have none."""
    for block, field in blocks:
        match block:
            case TextBlockParam(text):
                yield text_part(text, field)
            case ImageBlockParam(source):
                yield Part({"type": "image_url", "image_url": {"url": _url(source)}}, field)
            case DocumentBlockParam(source, title, context):
                content = source.data if isinstance(source, PlainTextSource) else source.content
                inside = to_parts(numbered(content, f"{field}.source.content"))
                yield from _tagged("document", {"title": title, "context": context}, inside, field)
            case SearchResultBlockParam(texts, origin, title):
                inside = to_parts(numbered(texts, f"{field}.content"))
                yield from _tagged("search_result", {"source": origin, "title": title}, inside, field)
            case ToolReferenceBlockParam(name):
                yield text_part(f"The tool {name} is now available.", field)


def to_content(parts: list[Part]) -> str | list[Json]:
    """Returns a message's content. Anthropic takes one text block and a string to be the same, and so do we."""
    if len(parts) == 1 and parts[0].value["type"] == "text":
        return parts[0].value["text"]
    return [part.value for part in parts] or ""


def _url(source: Any) -> str:
    if isinstance(source, Base64Source):  # long data has been cut out, and what stands for it begins like a data URL
        return source.data if source.data.startswith("data:") else f"data:image/*;base64,{source.data}"
    return source.url if isinstance(source, UrlSource) else ""  # a file has become a reference by now


def _tagged(tag: str, attributes: dict[str, str | None], parts: Iterable[Part], field: str) -> Iterator[Part]:
    """Yields the parts between tags that nothing inside can close. Neighbouring texts become one part."""
    lines = [f"<{tag}" + "".join(f' {name}="{escape(text)}"' for name, text in attributes.items() if text) + ">"]
    for part in parts:
        if part.value["type"] == "text":
            lines.append(part.value["text"].replace(f"</{tag}", f"<\\/{tag}"))
            continue
        yield from [text_part("\n".join(lines), field), part] if lines else [part]
        lines = []
    yield text_part("\n".join([*lines, f"</{tag}>"]), field)
