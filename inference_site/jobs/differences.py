"""Says how the answers of two requests differ: in every choice, and in its thinking, text, calls and ending.

Only two whole answers can be identical. Time and memory are linear in their length.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from os.path import commonprefix
from typing import NamedTuple

from inference_site.jobs.models import Request, Status
from inference_site.jobs.pooling import Pooled

WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S")  # Chinese and Japanese have no spaces


class Verdict(StrEnum):
    """The outcome of a comparison."""

    WAITING = "waiting"  # one of them hasn't ended
    IDENTICAL = "identical"
    DIFFERENT = "different"
    SAME_FAILURE = "same_failure"
    UNANSWERED = "unanswered"  # one or both failed, were cancelled, or have been erased


class Place(NamedTuple):
    """One part of an answer."""

    choice: int
    part: str  # "thinking", "text", "name" or "arguments" of a call, or "ending"
    call: int = 0


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How two requests' answers differ. All but the verdict is known only if both are whole."""

    verdict: Verdict
    differences: dict[Place, int]  # for each part that differs, the number of characters for which it agrees
    similarity: float | None = None  # the share of their words that they have in common; None for vectors
    same_calls: bool | None = None  # however the arguments are spaced or ordered; None if neither made a call
    largest_difference: float | None = None  # between vectors of one shape


def compare(first: Request, second: Request) -> Comparison:
    if not (first.finished and second.finished):
        return Comparison(verdict=Verdict.WAITING, differences={})
    if not (_is_answered(first) and _is_answered(second)):
        same = first.error is not None and first.error == second.error
        return Comparison(verdict=Verdict.SAME_FAILURE if same else Verdict.UNANSWERED, differences={})
    ours, theirs = _parts(first), _parts(second)
    pairs = ((place, ours.get(place, ""), theirs.get(place, "")) for place in ours | theirs)
    differences = {place: _agreement(one, other) for place, one, other in pairs if one != other}
    calls = _calls(first), _calls(second)
    return Comparison(
        verdict=Verdict.DIFFERENT if differences or first.pooled != second.pooled else Verdict.IDENTICAL,
        differences=differences,
        similarity=None if first.pooled or second.pooled else _similarity(ours, theirs),
        same_calls=calls[0] == calls[1] if any(calls) else None,
        largest_difference=_largest_difference(first.pooled, second.pooled),
    )


def _is_answered(row: Request) -> bool:
    return row.status == Status.COMPLETED and bool(row.output or row.pooled)


def _parts(row: Request) -> dict[Place, str]:
    parts: dict[Place, str] = {}
    for index, choice in enumerate(row.output or ()):
        parts |= {Place(index, "thinking"): choice.reasoning, Place(index, "text"): choice.text}
        for number, call in enumerate(choice.calls):
            parts[Place(index, "name", number)] = call.name or ""
            parts[Place(index, "arguments", number)] = call.arguments
        parts[Place(index, "ending")] = choice.finish_reason or ""
    return parts


def _agreement(*texts: str) -> int:
    return len(commonprefix(texts))  # noqa: RUF071 (of characters)


def _calls(row: Request) -> list[tuple[int, str | None, str]]:
    choices = enumerate(row.output or ())
    return [(index, call.name, _canonical(call.arguments)) for index, choice in choices for call in choice.calls]


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _similarity(*answers: dict[Place, str]) -> float:
    ours, theirs = (
        Counter(word for place, text in parts.items() if place.part != "ending" for word in WORD.findall(text))
        for parts in answers
    )
    return 2 * (ours & theirs).total() / total if (total := ours.total() + theirs.total()) else 1


def _largest_difference(first: Pooled | None, second: Pooled | None) -> float | None:
    if not (first and second and (first.width, first.count) == (second.width, second.count)):
        return None
    pairs = zip(first.vectors(), second.vectors(), strict=True)
    differing = (zip(ours, theirs, strict=True) for ours, theirs in pairs if ours != theirs)
    return max((abs(one - other) for values in differing for one, other in values), default=0)
