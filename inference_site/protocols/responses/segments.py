"""Divides an answer into thinking, text and calls, in the order in which they were written. Each is an output item."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.types import CallPiece
from inference_site.jobs.delivery.steps import split_steps
from inference_site.jobs.values import ChoiceOutput, Position
from inference_site.protocols.openai.logprobs import chat_logprobs

KIND = "response"
ID_PREFIX = "resp_"
CALL_PREFIX = "call_"
ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
ITEM_ID = re.compile(r"(?:rs|msg|fc)_([0-9a-f]{32})([0-9]{1,9})")

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Segment:
    """A run of thinking or text, or one call."""

    kind: Kind
    position: int
    call: CallPiece | None = None  # its first piece
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)  # already encoded

    @property
    def text(self) -> str:
        """The thinking, the text, or the call's arguments."""
        return "".join(self.pieces)

    def item_id(self, response_id: str) -> str:
        """Returns an id from which `ITEM_ID` finds the response and the segment again."""
        return f"{ITEM_PREFIXES[self.kind]}_{response_id.removeprefix(ID_PREFIX)}{self.position}"


Addition = tuple[Segment, str, list[Any]]  # with the text and the logprobs that it has just got


class Segmenter:
    """Builds one answer's segments, with the same additions however its deltas were merged on their way."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._calls: dict[int, Segment] = {}
        self._held: list[Position] = []  # of tokens whose text hasn't come yet

    def add(self, added: ChoiceOutput) -> Iterator[Addition]:
        for step in split_steps(added):
            self._held += [] if step.reasoning_tokens else step.logprobs
            for piece in step.calls:
                if piece.name is None:
                    yield _extend(self._calls[piece.index], piece.arguments)
            if step.reasoning:
                yield _extend(self._open("reasoning"), step.reasoning)
            if step.text:
                scored = chat_logprobs(ChoiceOutput(logprobs=self._held))
                yield _extend(self._open("text"), step.text, scored.content if scored else [])
            for piece in step.calls:
                if piece.name is not None:
                    self._calls[piece.index] = self._calls.get(piece.index) or self._open("call", piece)
                    yield _extend(self._calls[piece.index], piece.arguments)
            if step.text or any(piece.name or piece.arguments for piece in step.calls):
                self._held = []

    def _open(self, kind: Kind, call: CallPiece | None = None) -> Segment:
        if call or not self.segments or self.segments[-1].kind != kind:
            self.segments.append(Segment(kind, len(self.segments), call))
        return self.segments[-1]


def segments_of(answer: ChoiceOutput) -> list[Segment]:
    segmenter = Segmenter()
    for _ in segmenter.add(answer):
        pass
    return segmenter.segments


def ends_inside_call(answer: ChoiceOutput) -> bool:
    """Returns whether the answer was cut off before its last call's arguments were whole."""
    if answer.finish_reason == "stop" or not answer.calls:
        return False
    try:
        json.loads(answer.calls[-1].arguments)
    except (ValueError, RecursionError):
        return True
    return False


def _extend(segment: Segment, text: str, logprobs: list[Any] | None = None) -> Addition:
    segment.pieces.append(text)
    segment.logprobs += logprobs or []
    return segment, text, logprobs or []
