"""Logprobs in their three shapes: a chat's, a completion's, and vLLM's for a prompt.

Entries are encoded one by one: a million live dicts would keep the collector, and so every other request, waiting.
"""

from itertools import accumulate
from typing import Any

import msgspec

from inference_site.jobs.values import Candidate, Choice, Position

Json = dict[str, Any]


def chat_logprobs(positions: list[Position]) -> Json:
    def entry(candidate: Candidate) -> Json:
        return {"token": _spell(candidate), "logprob": candidate.logprob, "bytes": list(candidate.token)}

    return {"content": [_encoded({**entry(p.chosen), "top_logprobs": list(map(entry, p.top))}) for p in positions]}


def completion_logprobs(choice: Choice, text_offset: int) -> Json:
    """An echoed prompt's come first, and its first token has none."""
    echoed, text = (choice.preface.logprobs, choice.preface.text) if choice.preface else ([], "")
    positions = echoed + choice.logprobs
    # Counted back from the prompt's end, since its tokens may begin with a BOS or a space that its text doesn't have.
    start = text_offset + len(text) - sum(map(_characters, echoed))
    offsets = accumulate(map(_characters, positions[:-1]), initial=start)
    return {
        "tokens": [_spell(p.chosen) for p in positions],
        "token_logprobs": [p.chosen.logprob if p.chosen.rank else None for p in positions],
        "top_logprobs": [_likeliest(p) if p.chosen.rank else None for p in positions],
        "text_offset": [max(offset, 0) for offset in offsets],
    }


def prompt_logprobs(positions: list[Position]) -> list[msgspec.Raw | None]:
    def entry(candidate: Candidate) -> Json:
        return {"logprob": candidate.logprob, "rank": candidate.rank, "decoded_token": _spell(candidate)}

    return [None, *(_encoded({c.token_id: entry(c) for c in (p.chosen, *p.top)}) for p in positions[1:])]


def text_length(choice: Choice) -> int:
    """How far this stretch of an answer moves the `text_offset` of the next."""
    return len(choice.preface.text if choice.preface else "") + sum(map(_characters, choice.logprobs))


def _likeliest(position: Position) -> dict[str, float]:
    """Of two tokens that are spelled alike the likelier stays, so the largest value is always the greedy one's."""
    likeliest: dict[str, float] = {}
    for candidate in (*position.top, position.chosen):
        likeliest.setdefault(_spell(candidate), candidate.logprob)
    return likeliest


def _spell(candidate: Candidate) -> str:
    """A token that is only part of a character is spelled by its bytes, so that two of them never look alike."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token)


def _characters(position: Position) -> int:
    """How many characters begin in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in position.chosen.token)


def _encoded(entry: dict[Any, Any]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(entry))
