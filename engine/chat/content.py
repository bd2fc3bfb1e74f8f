"""Helpers for a validated message's content, which is a string, a list of text and media parts, or None."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from engine.chat.messages import TEXT_PARTS

Content = str | Sequence[Mapping[str, Any]] | None


def with_text(content: Content, change: Callable[[str], str]) -> Content:
    """Returns a copy of the content with `change` applied to each of its texts."""
    if isinstance(content, str):
        return change(content)
    return content and [{**p, p["type"]: change(p[p["type"]])} if _is_text(p) else p for p in content]


def join(given: Iterable[Content], separator: str = "\n\n") -> Content:
    """Joins contents into one, with the separator wherever the text of one meets that of the next."""
    contents = [content for content in given if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(map(str, contents))
    parts: list[Mapping[str, Any]] = []
    flat = (part for content in contents for part in (*as_parts(content), None))  # None ends each content
    for is_text, run in groupby(flat, lambda part: not part or _is_text(part)):
        if not is_text:
            parts += filter(None, run)
            continue
        texts = ("\n".join(p[p["type"]] for p in same if p) for _, same in groupby(run, bool))
        parts += [{"type": "text", "text": text}] if (text := separator.join(filter(None, texts))) else []
    return parts


def is_blank(content: Content) -> bool:
    """Returns whether the content has no media, and no text but whitespace."""
    return all(_is_text(part) and not part[part["type"]].strip() for part in as_parts(content))


def as_parts(content: Content) -> Sequence[Mapping[str, Any]]:
    """Returns the content as a list of parts, in which a string is one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or ()


def _is_text(part: Mapping[str, Any]) -> bool:
    return part["type"] in TEXT_PARTS
