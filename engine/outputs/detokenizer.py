"""Detokenizes one choice, token by token. This is the only place that decides whether a token ends an answer."""

import codecs
from collections.abc import Collection
from typing import NamedTuple

from engine.grammar.vocabulary import Vocabulary
from engine.outputs.reply_parser import ParsedText, ReplyParser
from engine.outputs.stops import StopStrings
from engine.types.messages import CallPiece, FinishReason, ReplyFormat
from engine.types.params import SamplingParams


class TokenOutput(NamedTuple):
    """What one token adds to a choice, and why the choice ended, if it did."""

    text: str
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    thought: bool = False  # the token was part of the thinking


class Detokenizer:
    """Turns one choice's tokens into content, thinking and tool calls, and applies its stop conditions.

    The output depends on the tokens alone, so pushing an earlier attempt's tokens rebuilds the state. Stop strings are
    looked for in the content, and never cut thinking or a tool call.
    """

    def __init__(
        self,
        params: SamplingParams,
        vocabulary: Vocabulary,
        eos_token_ids: Collection[int],
        reply: ReplyFormat | None = None,
    ) -> None:
        self.length = 0
        self._previous: int | None = None
        self._params = params
        self._vocabulary = vocabulary
        self._eos_token_ids = () if params.ignore_eos else eos_token_ids
        self._stop_token_ids = frozenset(params.stop_token_ids or ())
        self._stops = StopStrings(params.stop_strings, keep_stop=params.include_stop_str_in_output)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = ReplyParser(reply, structured=bool(params.structured_outputs)) if reply else None
        self._delimiter_ids = vocabulary.delimiter_ids if reply or params.structured_outputs else ()

    def push(self, token: int) -> TokenOutput:
        """Takes the next token, and returns what is now safe to send."""
        self.length += 1
        params = self._params
        stopping = token in self._stop_token_ids or token in self._eos_token_ids
        last = stopping or self.length == params.max_tokens
        can_stop, spelling = self.length > params.min_tokens and not stopping, self._spell(token)
        if stopping:
            shown = params.include_stop_str_in_output
        elif params.skip_special_tokens and token in self._vocabulary.special_ids and token not in self._delimiter_ids:
            # A skipped special token must still reach the stop strings if it is one of them.
            shown = can_stop and spelling.decode(errors="replace") in params.stop_strings
        else:
            shown = True
        thought = self._is_thinking()
        content, reasoning, calls = self._parse(self._utf8.decode(spelling if shown else b"", final=last), final=last)
        text, stop = self._stops.feed(content, can_stop=can_stop)
        if stop is not None:
            return TokenOutput(text, "stop", stop, reasoning)
        text += self._stops.release() if last or calls else ""
        reason: FinishReason | None = "stop" if stopping else "length" if last else None
        stop_token = token if token in self._stop_token_ids else None
        return TokenOutput(text, reason, stop_token, reasoning, calls, thought or self._is_thinking())

    def cut_short(self, reason: FinishReason) -> TokenOutput:
        """Ends the choice without another token, and returns the text that was held back."""
        content, reasoning, calls = self._parse("", final=True)
        return TokenOutput(self._stops.release() + content, reason, None, reasoning, calls)

    def _spell(self, token: int) -> bytes:
        previous, self._previous = self._previous, token
        if self._params.spaces_between_special_tokens or self._params.skip_special_tokens:
            return self._vocabulary.spell(token)
        return self._vocabulary.spell_after(previous, token)

    def _parse(self, text: str, *, final: bool) -> ParsedText:
        return self._parser.feed(text, final=final) if self._parser else ParsedText(text)

    def _is_thinking(self) -> bool:
        return self._parser is not None and self._parser.is_thinking
