"""One choice's text, token by token. This is the only place that decides whether a token ends an answer."""

import codecs
from collections.abc import Collection
from typing import NamedTuple

from engine.messages import FinishReason
from engine.outputs.stops import StopStrings
from engine.outputs.vocabulary import Vocabulary
from engine.params import SamplingParams


class Piece(NamedTuple):
    text: str
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


class Answer:
    """The pieces depend on the tokens alone, so pushing an earlier attempt's tokens rebuilds its state."""

    def __init__(self, params: SamplingParams, vocabulary: Vocabulary, eos_token_ids: Collection[int]) -> None:
        self.length = 0
        self._params = params
        self._vocabulary = vocabulary
        self._eos_token_ids = () if params.ignore_eos else eos_token_ids
        self._stop_token_ids = frozenset(params.stop_token_ids or ())
        self._stops = StopStrings(params.stop_strings, keep_stop=params.include_stop_str_in_output)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> Piece:
        self.length += 1
        params = self._params
        stopping = token in self._stop_token_ids or token in self._eos_token_ids
        last = stopping or self.length == params.max_tokens
        armed, spelling = self.length > params.min_tokens and not stopping, self._vocabulary.spell(token)
        if stopping:
            shown = params.include_stop_str_in_output
        elif params.skip_special_tokens and token in self._vocabulary.special_ids:
            shown = armed and spelling.decode(errors="replace") in params.stop_strings  # callers stop on these by name
        else:
            shown = True
        text, stop = self._stops.feed(self._utf8.decode(spelling if shown else b"", final=last), armed=armed)
        if stop is not None:
            return Piece(text, "stop", stop)
        if stopping:
            return Piece(text + self._stops.release(), "stop", token if token in self._stop_token_ids else None)
        return Piece(text + self._stops.release(), "length") if last else Piece(text)

    def cut_short(self, reason: FinishReason) -> Piece:
        return Piece(self._stops.release(), reason)
