"""Puts values, and changes to them, in words for the history."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple

LONGEST = 200  # characters of one value
CONTEXT = 40  # of those, before the first that changed


class Change(NamedTuple):
    """One field's value before and after."""

    label: str
    old: Any
    new: Any
    empty: str = "empty"  # what no value means for this field


def in_words(value: Any, empty: str = "empty") -> str:
    """Writes a value as a person would, and not as JSON."""
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S} UTC"
        case Mapping() if value:
            return ", ".join(f"{name}: {_nested(item)}" for name, item in value.items())
        case list() | tuple() if value:
            return ", ".join(map(_nested, value))
    return str(value).replace("\r\n", "\n") if value or value == 0 else empty


def describe_changes(changes: Iterable[Change]) -> str:
    """Returns a phrase such as "Changed name from “a” to “b”; roles: added Viewer". Equal values are left out."""
    return "Changed " + ("; ".join(filter(None, map(_describe, changes))) or "nothing")


def describe_values(changes: Iterable[Change]) -> str:
    """Returns a phrase such as " with name “a”; roles “Viewer”" for a new row's values that aren't the defaults."""
    given = (change for change in changes if in_words(change.old) != in_words(change.new))
    listed = "; ".join(f"{change.label} {_quoted(change.new, change.empty)}" for change in given)
    return listed and f" with {listed}"


def _describe(change: Change) -> str:
    label, old, new, empty = change
    if isinstance(old, list) and isinstance(new, list) and old and new:
        moved = {"added": [one for one in new if one not in old], "removed": [one for one in old if one not in new]}
        phrases = [f"{verb} {_quoted(items, empty)}" for verb, items in moved.items() if items]
        return f"{label}: {' and '.join(phrases)}" if phrases else ""
    if (before := in_words(old)) == (after := in_words(new)):
        return ""
    same = len(commonprefix([before, after]))  # noqa: RUF071 (of characters)
    start = max(same - CONTEXT, 0) if max(len(before), len(after)) > LONGEST else 0
    return f"{label} from {_quoted(old, empty, start)} to {_quoted(new, empty, start)}"


def _quoted(value: Any, empty: str, start: int = 0) -> str:
    """Writes a value from the character `start` on, clipped, and in quotation marks if it is text."""
    if not (text := in_words(value, "")) or isinstance(value, int | float | datetime):
        return text or empty
    shown = text[start : start + LONGEST].replace("\0", "")
    return f"“{'…' * bool(start)}{shown}{'…' * (len(text) > start + LONGEST)}”"


def _nested(value: Any) -> str:
    return f"({in_words(value)})" if isinstance(value, Mapping | list | tuple) else in_words(value)
