"""An answer is the same however it was cut into stretches, and is never taken to follow one that it doesn't."""

import pytest

from engine.types.messages import CallPiece
from inference_site.jobs.values import Choice, Preface

STRETCHES = [
    Choice([1], reasoning="Hm", reasoning_tokens=1, preface=Preface("Yes", [], [])),
    Choice([2], "So", reasoning=".", reasoning_tokens=1),
    Choice([3], calls=[CallPiece(0, "f", "")]),
    Choice([4], calls=[CallPiece(0, None, '{"a"')]),
    Choice([5], calls=[CallPiece(0, None, ": 1}"), CallPiece(1, "g", "{")]),
    Choice([6], calls=[CallPiece(1, None, "}")]),
    Choice([7], finish_reason="stop"),
]


def joined(stretches):
    whole = Choice()
    for stretch in stretches:
        whole.extend(stretch)
    return whole


@pytest.mark.parametrize("sent", range(len(STRETCHES)))
def test_what_follows_is_the_rest_of_the_stretches(sent):
    assert joined(STRETCHES).calls == [CallPiece(0, "f", '{"a": 1}'), CallPiece(1, "g", "{}")]
    assert joined(STRETCHES).after(joined(STRETCHES[:sent])) == joined(STRETCHES[sent:])


@pytest.mark.parametrize(
    "start",
    [
        Choice(reasoning="Oh"),
        Choice(calls=[CallPiece(0, "g", "")]),
        Choice(calls=[CallPiece(0, "f", '{"b')]),
        Choice(calls=[CallPiece(0, "f", "{}"), CallPiece(1, "g", "")]),
        Choice(calls=[*joined(STRETCHES).calls, CallPiece(2, "h", "")]),
    ],
)
def test_nothing_follows_other_thinking_or_other_calls(start):
    assert joined(STRETCHES).after(start) is None
