"""Cuts a prompt down to the tokens that its caller asked to keep. Nothing else ever shortens a prompt.

The tokens that the tokenizer adds, such as BOS, are kept. A picture or clip is kept whole or dropped whole.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer

from engine.chat.messages import Message
from engine.multimodal.escaping import SpecialTokenEscaper
from engine.multimodal.layout import PlannedItem, PlannedPrompt
from engine.types.checks import Validator
from engine.types.errors import InvalidRequest
from engine.types.messages import Media, Prompt

FIELD = "truncate_prompt_tokens"
MARGIN = 128  # tokens that are read beyond those kept, since a cut in the text changes the tokens near it
CHARACTERS_PER_TOKEN = 6  # a first guess

_check = Validator(InvalidRequest)


@dataclass(frozen=True)
class Truncation:
    """How many of a prompt's tokens to keep, and the side from which the others are dropped."""

    tokens: int
    side: str = "left"

    @classmethod
    def asked(cls, tokens: int | None, side: str | None, context: int, *, answers: bool = True) -> "Truncation | None":
        """Reads vLLM's two settings. -1 keeps all that fits, which leaves one token if the request `answers`."""
        if tokens is None:
            return None
        _check.choice("truncation_side", side or "left", ("left", "right"))
        if type(tokens) is not int or not (tokens == -1 or 1 <= tokens <= context):
            _check.refuse(FIELD, tokens, f"-1, or an integer from 1 to this model's context of {context}")
        return cls(min(context if tokens == -1 else tokens, context - answers), side or "left")

    @classmethod
    def from_kwargs(cls, kwargs: Mapping[str, Any] | None, context: int) -> "Truncation | None":
        """Reads vLLM's offline `tokenization_kwargs`, in its own spelling or in that of transformers."""
        given = dict(kwargs or {})
        tokens, side = given.pop(FIELD, None), given.pop("truncation_side", None)
        if given.pop("truncation", False) not in (False, None, "do_not_truncate"):
            tokens = given.pop("max_length", None) or -1
        if others := [name for name, value in given.items() if value is not None]:
            raise InvalidRequest(f"{others[0]} is not supported in tokenization_kwargs.", "tokenization_kwargs")
        return cls.asked(tokens, side, context)

    def span(self, start: int, end: int, spared: int = 0) -> range:
        """Returns what is kept of the tokens from `start` to `end`, when `spared` others are kept too."""
        count = min(self.tokens - spared, end - start)
        return range(end - count, end) if self.side == "left" else range(start, start + count)


def latest_turns(messages: Sequence[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """Drops the fewest of a chat's oldest turns that make it fit. System messages and the last turn always stay.

    A turn begins with a user's message, so a call is never parted from its result.
    """

    def starting_at(start: int) -> list[Message]:
        return [one for at, one in enumerate(messages) if at >= start or one["role"] in ("system", "developer")]

    if fits(whole := list(messages)):
        return whole
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
    return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(starting_at(at)))])


class Truncator:
    """Truncates one tokenizer's prompts, in time that grows with what is kept. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, escaper: SpecialTokenEscaper) -> None:
        self._tokenizer = tokenizer
        self._escaper = escaper

    def shorten(self, arranged: list[str | PlannedItem], truncation: Truncation) -> list[str | PlannedItem]:
        """Drops the text and media that lie well past the cut, so that they are never tokenized or laid out."""
        step = -1 if truncation.side == "left" else 1
        wanted, kept = truncation.tokens + MARGIN, []
        for piece in arranged[::step]:
            if isinstance(piece, str):
                piece, count = self._window(piece, wanted, truncation.side)
            else:
                count = piece.plan.slots
            kept.append(piece)
            if (wanted := wanted - count) <= 0:
                break
        return kept[::step]

    def cut(self, planned: PlannedPrompt, truncation: Truncation, *, add_special: bool) -> PlannedPrompt:
        """Returns the prompt with only the tokens that are kept, and with their text."""
        ids = planned.prompt.token_ids
        if len(ids) <= truncation.tokens:
            return planned
        head, tail = self.added(truncation) if add_special else (0, 0)
        span = truncation.span(head, len(ids) - tail, head + tail)
        media: list[Media] = []
        makers: list[Callable] = []
        text, done = "", span.start
        for item, make in zip(planned.prompt.media, planned.tile_makers, strict=True):
            first, end = item.offset, item.offset + item.length
            if end <= span.start or first >= span.stop:
                continue
            if first < span.start or end > span.stop:
                fewer = len(ids) - end + head if truncation.side == "left" else first + tail
                advice = f"Keep at most {fewer} tokens to drop it, or at least {fewer + item.length} to keep it."
                raise InvalidRequest(f"{FIELD} would cut through the prompt's {item.modality}. {advice}", FIELD)
            text += self._decode(ids[done:first])
            marker = (planned.prompt.text or "")[slice(*item.characters)]
            media.append(_moved(item, head - span.start, (len(text), len(text) + len(marker))))
            makers.append(make)
            text, done = text + marker, end
        kept = (*ids[:head], *ids[span.start : span.stop], *ids[len(ids) - tail :])
        return PlannedPrompt(Prompt(kept, text + self._decode(ids[done : span.stop]), tuple(media)), makers)

    def _window(self, text: str, wanted: int, side: str) -> tuple[str, int]:
        """Returns the text, or enough of its kept end to give `wanted` tokens, and how many tokens that has."""
        size = CHARACTERS_PER_TOKEN * wanted
        while True:
            window = text[-size:] if side == "left" else text[:size]
            count = len(self._escaper.encode([window])[0])
            if count >= wanted or size >= len(text):
                return window, count
            size *= 4

    def added(self, truncation: Truncation) -> tuple[int, int]:
        """Returns how many tokens the tokenizer adds before a text, and how many after it, if there is room."""
        is_text = [one is not None for one in self._tokenizer.encode("a").sequence_ids]
        head, tail = (is_text.index(True), is_text[::-1].index(True)) if any(is_text) else (len(is_text), 0)
        return (head, tail) if head + tail <= truncation.tokens else (0, 0)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _moved(item: Media, by: int, characters: tuple[int, int]) -> Media:
    return replace(
        item,
        offset=item.offset + by,
        slots=tuple(slot + by if slot >= 0 else slot for slot in item.slots),
        grids=tuple((offset + by, grid) for offset, grid in item.grids),
        bidirectional=tuple((start + by, end + by) for start, end in item.bidirectional),
        characters=characters,
    )
