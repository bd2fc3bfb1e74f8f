"""Renders logprobs in their three shapes: a chat's, a completion's, and vLLM's for a prompt.

Entries are encoded one by one: a million live objects would keep the garbage collector, and so every other request,
waiting.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from inference_site.jobs.values import Candidate, ChoiceOutput, Position
from inference_site.protocols.fields import about
from inference_site.protocols.rendering import Count, Response


class TopLogprob(Response):
    token: str
    logprob: float
    bytes: list[Annotated[int, msgspec.Meta(ge=0, le=255)]]


class ChosenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Response):
    content: list[ChosenLogprob]


class CompletionLogprobs(Response):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[Count]


class RankedLogprob(Response):
    logprob: float
    rank: Count
    decoded_token: str


PromptLogprobs = Annotated[list[dict[int, RankedLogprob] | None], about("By token id. Null for the first token.")]


def chat_logprobs(choice: ChoiceOutput, *, as_ids: bool = False) -> ChatLogprobs | None:
    spell = _spell_id if as_ids else _spell

    def entry(position: Position) -> ChosenLogprob:
        top = [TopLogprob(spell(one), one.logprob, list(one.token)) for one in position.top]
        return _encoded(ChosenLogprob(spell(chosen := position.chosen), chosen.logprob, list(chosen.token), top))

    return ChatLogprobs(list(map(entry, choice.logprobs))) if choice.logprobs else None


def completion_logprobs(choice: ChoiceOutput, text_offset: int, *, as_ids: bool = False) -> CompletionLogprobs:
    """Returns those of an echoed prompt, whose first token has none, and then those of the answer."""
    prompt, text = (choice.echoed.logprobs, choice.echoed.text) if choice.echoed else ([], "")
    if not (positions := prompt + choice.logprobs):
        return CompletionLogprobs([], [], [], [])
    # Counted back from the prompt's end, since its tokens may begin with a BOS or a space that its text doesn't have.
    start = text_offset + len(text) - sum(map(_characters, prompt))
    offsets = accumulate(map(_characters, positions[:-1]), initial=start)
    spell = _spell_id if as_ids else _spell
    return CompletionLogprobs(
        tokens=[spell(p.chosen) for p in positions],
        token_logprobs=[p.chosen.logprob if p.chosen.rank else None for p in positions],
        top_logprobs=[_likeliest(p, spell) if p.chosen.rank else None for p in positions],
        text_offset=[max(offset, 0) for offset in offsets],
    )


def prompt_logprobs(choice: ChoiceOutput) -> PromptLogprobs | None:
    """Returns the prompt's, if they were asked for. vLLM puts them in a completion's choices, and beside a chat's."""

    def entry(position: Position) -> dict[int, RankedLogprob]:
        candidates = (position.chosen, *position.top)
        return _encoded({one.token_id: RankedLogprob(one.logprob, one.rank, _spell(one)) for one in candidates})

    positions = choice.echoed and choice.echoed.prompt_logprobs
    return [None, *map(entry, positions[1:])] if positions else None


def text_length(choice: ChoiceOutput) -> int:
    """Returns how far this delta of an answer moves the `text_offset` of the next."""
    return len(choice.echoed.text if choice.echoed else "") + sum(map(_characters, choice.logprobs))


def _likeliest(position: Position, spell: Callable[[Candidate], str]) -> dict[str, float]:
    """Returns logprobs by token. Of two tokens that are spelled alike the likelier stays, as greedy sampling's does."""
    likeliest: dict[str, float] = {}
    for candidate in (*position.top, position.chosen):
        likeliest.setdefault(spell(candidate), candidate.logprob)
    return {spell(position.chosen): 0.0} | likeliest if spell is _spell_id else likeliest  # vLLM's order


def _spell(candidate: Candidate) -> str:
    """Returns a token's text. One that is only part of a character is spelled by its bytes, so no two look alike."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token)


def _spell_id(candidate: Candidate) -> str:
    return f"token_id:{candidate.token_id}"


def _characters(position: Position) -> int:
    """Counts the characters that begin in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in position.chosen.token)


def _encoded(entry: Any) -> Any:
    """Returns the entry's JSON, which stands in for it in the response."""
    return msgspec.Raw(msgspec.json.encode(entry))
