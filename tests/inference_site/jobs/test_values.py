"""An answer is the same however it was cut into deltas, and is never taken to follow one that it doesn't."""

import pytest

from engine.types.messages import CallPiece
from inference_site.jobs.values import ChoiceOutput, EchoedPrompt

DELTAS = [
    ChoiceOutput([1], reasoning="Hm", reasoning_tokens=1, echoed=EchoedPrompt("Yes", [], [])),
    ChoiceOutput([2], "So", reasoning=".", reasoning_tokens=1),
    ChoiceOutput([3], calls=[CallPiece(0, "f", "")]),
    ChoiceOutput([4], calls=[CallPiece(0, None, '{"a"')]),
    ChoiceOutput([5], calls=[CallPiece(0, None, ": 1}"), CallPiece(1, "g", "{")]),
    ChoiceOutput([6], calls=[CallPiece(1, None, "}")]),
    ChoiceOutput([7], finish_reason="stop"),
]


def joined(deltas):
    whole = ChoiceOutput()
    for delta in deltas:
        whole.extend(delta)
    return whole


@pytest.mark.parametrize("sent", range(len(DELTAS)))
def test_what_follows_is_the_rest_of_the_deltas(sent):
    assert joined(DELTAS).calls == [CallPiece(0, "f", '{"a": 1}'), CallPiece(1, "g", "{}")]
    assert joined(DELTAS).after(joined(DELTAS[:sent])) == joined(DELTAS[sent:])


@pytest.mark.parametrize(
    "start",
    [
        ChoiceOutput(reasoning="Oh"),
        ChoiceOutput(calls=[CallPiece(0, "g", "")]),
        ChoiceOutput(calls=[CallPiece(0, "f", '{"b')]),
        ChoiceOutput(calls=[CallPiece(0, "f", "{}"), CallPiece(1, "g", "")]),
        ChoiceOutput(calls=[*joined(DELTAS).calls, CallPiece(2, "h", "")]),
    ],
)
def test_nothing_follows_other_thinking_or_other_calls(start):
    assert joined(DELTAS).after(start) is None
