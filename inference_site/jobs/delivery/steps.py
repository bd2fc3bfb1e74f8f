"""Cuts an answer back into the deltas that made it.

Deltas reach a client one at a time or merged, depending on timing. A protocol that numbers its events cuts them up
again, so that an event has the same number whenever and wherever it is sent.
"""

from collections.abc import Iterator

from engine.types import CallPiece
from inference_site.jobs.values import ChoiceOutput, Step


def step_of(delta: ChoiceOutput) -> Step:
    """Returns the record of one of the engine's deltas."""
    calls = tuple((piece.index, len(piece.arguments)) for piece in delta.calls)
    return Step(len(delta.text), len(delta.reasoning), delta.reasoning_tokens, calls, len(delta.token_ids))


def split_steps(added: ChoiceOutput) -> Iterator[ChoiceOutput]:
    """Yields the tokens, text, thinking and calls of each step in part of an answer. How it ended is left out."""
    if len(added.steps) < 2:
        yield added
        return
    calls = {call.index: call for call in added.calls}
    tokens = text = reasoning = 0  # how much of each has been yielded
    arguments: dict[int, int] = {}
    for step in added.steps:
        pieces = []
        for index, length in step.calls:
            if call := calls.get(index):
                name, at = (None, arguments[index]) if index in arguments else (call.name, 0)
                pieces.append(CallPiece(index, name, call.arguments[at : at + length]))
                arguments[index] = at + length
        yield ChoiceOutput(
            token_ids=added.token_ids[tokens : tokens + step.tokens],
            logprobs=added.logprobs[tokens : tokens + step.tokens],
            text=added.text[text : text + step.text],
            reasoning=added.reasoning[reasoning : reasoning + step.reasoning],
            reasoning_tokens=step.reasoning_tokens,
            calls=pieces,
        )
        tokens, text, reasoning = tokens + step.tokens, text + step.text, reasoning + step.reasoning
