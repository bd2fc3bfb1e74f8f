"""Closes an answer's thinking once `thinking_token_budget` is spent.

Thinking is what the reply parser takes for it, however the model spells the delimiters. The state follows from the
tokens alone, so pushing an earlier attempt's tokens rebuilds it.
"""

from collections import deque
from itertools import accumulate, takewhile
from typing import NamedTuple

from engine.grammar.builder import is_constrained
from engine.grammar.formats import FORMATS, GENERIC, THINKING
from engine.grammar.vocabulary import Vocabulary
from engine.outputs.reply_parser import ReplyParser
from engine.scheduling.sequence import NEVER, Sequence
from engine.types.messages import Prompt, ReplyFormat
from engine.types.params import SamplingParams


class ThinkingPlan(NamedTuple):
    """How the thinking of a request's answers is recognised and closed."""

    reply: ReplyFormat
    closing: list[int]
    budget: int  # less the thinking that the prompt ends with


def plan_thinking(prompt: Prompt, params: SamplingParams, vocabulary: Vocabulary) -> ThinkingPlan | None:
    """Returns the plan for a request, or None if it has no budget or its answers can't begin with thinking."""
    reply, constrained = prompt.reply, is_constrained(params.structured_outputs, prompt.reply)
    if params.thinking_token_budget is None or (reply is None and constrained):
        return None
    name, delimiters = (reply.call_format, reply.thinking) if reply else _guess_format(vocabulary)
    if delimiters is None:
        return None
    spent = _thought_in(prompt, delimiters, vocabulary) if reply is None or reply.thinking_open else None
    closing = delimiters[1]
    if (channels := FORMATS[name].channels) and not constrained:  # or its next message could be more thinking
        closing += channels.start + channels.answers[0]
    reply = reply or ReplyFormat(delimiters, spent is not None, name)
    ids = vocabulary.encode(closing)
    return ThinkingPlan(reply, ids, params.thinking_token_budget - (spent or 0)) if ids else None


def _guess_format(vocabulary: Vocabulary) -> tuple[str, tuple[str, str]]:
    """Returns the format and the delimiters of thinking for a prompt that names none, by the vocabulary's tokens."""
    marks = {vocabulary.spell(token).decode() for token in vocabulary.delimiter_ids}
    in_channels = [(name, form.channels.delimiters) for name, form in FORMATS.items() if form.channels]
    known = [*((GENERIC, pair) for pair in THINKING), *in_channels]
    return next(((name, pair) for name, pair in known if pair[1] in marks), known[0])


def _thought_in(prompt: Prompt, delimiters: tuple[str, str], vocabulary: Vocabulary) -> int | None:
    """Counts the tokens of the open thinking that a prompt's last turn ends with. None if there is no such thinking."""
    turn_marks = vocabulary.special_ids - vocabulary.delimiter_ids
    backwards = list(map(vocabulary.spell, takewhile(lambda one: one not in turn_marks, reversed(prompt.token_ids))))
    _, opened, thought = b"".join(reversed(backwards)).rpartition(delimiters[0].encode())
    if not opened or delimiters[1].encode() in thought:
        return None
    return sum(size <= len(thought) for size in accumulate(map(len, backwards)))


class ThinkingBudget:
    """Counts one sequence's thinking, and sets its `forced_token` and `forced_from` for the sampler."""

    def __init__(self, sequence: Sequence, plan: ThinkingPlan, vocabulary: Vocabulary) -> None:
        self._sequence = sequence
        self._plan = plan
        self._vocabulary = vocabulary
        self._parser = ReplyParser(plan.reply, structured=bool(sequence.params.structured_outputs))
        self._length, self._left = sequence.prompt_length, plan.budget
        self._recent: deque[int] = deque(maxlen=len(plan.closing))
        self._closing: list[int] = []  # what is still to be written of it
        self._is_past = False  # no more thinking can come
        self._publish()

    def push(self, token: int) -> None:
        """Takes the answer's next token."""
        if self._is_past:
            return
        vocabulary = self._vocabulary
        self._length += 1
        self._left -= self._parser.is_thinking
        self._recent.append(token)
        self._closing = self._closing[1:] if self._closing[:1] == [token] else []
        is_mark = token in vocabulary.special_ids and token not in vocabulary.delimiter_ids
        skipped = is_mark and self._sequence.params.skip_special_tokens
        parsed = self._parser.feed("" if skipped else vocabulary.spell(token).decode(errors="replace"))
        self._is_past = bool(parsed.content or parsed.calls) and not FORMATS[self._plan.reply.call_format].channels
        self._publish()

    def _publish(self) -> None:
        if self._parser.is_thinking and self._left <= 0 and not self._closing:
            closing, recent = self._plan.closing, list(self._recent)
            begun = max((size for size in range(1, len(closing)) if recent[-size:] == closing[:size]), default=0)
            self._closing = closing[begun:]
        self._sequence.forced_token = self._closing[0] if self._closing and not self._is_past else None
        self._sequence.forced_from = NEVER if self._is_past else self._length + max(self._left, 0)
