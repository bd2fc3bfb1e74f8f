"""Detokenizes one choice, token by token. This is the only place that decides whether a token ends an answer."""

import codecs
from collections.abc import Collection
from dataclasses import dataclass

from engine.grammar.vocabulary import Vocabulary
from engine.outputs.reply_parser import ReplyParser
from engine.outputs.stops import StopStrings
from engine.types.messages import CallPiece, FinishReason, ReplyFormat
from engine.types.params import SamplingParams


@dataclass(slots=True)
class TokenOutput:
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
        self._keeps_spaces = params.spaces_between_special_tokens or params.skip_special_tokens
        self._stops = StopStrings(params.stop_strings, keep_stop=params.include_stop_str_in_output)
        self._undecoded = b""  # the start of a character
        self._parser = ReplyParser(reply, structured=bool(params.structured_outputs)) if reply else None
        self._delimiter_ids = vocabulary.delimiter_ids if reply or params.structured_outputs else ()

    def push(self, token: int) -> TokenOutput:
        """Takes the next token, and returns what is now safe to send."""
        self.length += 1
        params = self._params
        stopping = token in self._stop_token_ids or token in self._eos_token_ids
        last = stopping or self.length == params.max_tokens
        can_stop, vocabulary = self.length > params.min_tokens and not stopping, self._vocabulary
        spelling = vocabulary.spell(token) if self._keeps_spaces else vocabulary.spell_after(self._previous, token)
        self._previous = token
        if stopping:
            shown = params.include_stop_str_in_output
        elif params.skip_special_tokens and token in vocabulary.special_ids and token not in self._delimiter_ids:
            # A skipped special token must still reach the stop strings if it is one of them.
            shown = can_stop and spelling.decode(errors="replace") in params.stop_strings
        else:
            shown = True
        spelling = self._undecoded + spelling if shown else self._undecoded
        content, decoded = codecs.utf_8_decode(spelling, "replace", last)
        self._undecoded = spelling[decoded:]
        output = self._parse(content, last) if self._parser else TokenOutput(content)
        if params.stop:
            output.text, stop = self._stops.feed(output.text, can_stop=can_stop)
            if stop is not None:
                return TokenOutput(output.text, "stop", stop, output.reasoning)
        if last or output.calls:
            output.text += self._stops.release()
        if last:
            output.finish_reason = "stop" if stopping else "length"
            output.stop_reason = token if token in self._stop_token_ids else None
        return output

    def cut_short(self, reason: FinishReason) -> TokenOutput:
        """Ends the choice without another token, and returns the text that was held back."""
        rest = self._parse("", True) if self._parser else TokenOutput("")
        return TokenOutput(self._stops.release() + rest.text, reason, None, rest.reasoning, rest.calls)

    def _parse(self, text: str, final: bool) -> TokenOutput:
        """Divides text into content, thinking and calls."""
        assert self._parser is not None
        was_thinking = self._parser.is_thinking
        content, reasoning, calls = self._parser.feed(text, final=final)
        return TokenOutput(content, None, None, reasoning, calls, was_thinking or self._parser.is_thinking)
