"""Answers in OpenAI's shapes. A whole answer and its chunks are built by the same code, so they agree."""

from collections import Counter
from datetime import datetime
from typing import Any

import msgspec

from inference_site.api.parsing import Order
from inference_site.jobs.models import Kind, Request
from inference_site.jobs.values import Candidate, Choice, Piece, Position

Json = dict[str, Any]


def response_object(request: Request) -> Json:
    chat = request.kind == Kind.CHAT
    choices = []
    for index, choice in enumerate(request.output):
        content = {"message": {"role": "assistant", "content": choice.text}} if chat else {"text": choice.text}
        choices.append(_choice(index, choice, content, chat=chat))
    return {**_head(request, "chat.completion"), "choices": choices, "usage": usage_object(request)}


def usage_object(request: Request) -> Json:
    counts = _counts(request.prompt_tokens, request.completion_tokens)
    return {**counts, "prompt_tokens_details": {"cached_tokens": request.cached_tokens}}


def request_object(request: Request) -> Json:
    return {
        "id": request.id,
        "object": "request",
        "model": request.model_name,
        "status": request.status,
        "batch_id": request.batch_id,
        "custom_id": request.custom_id,
        "request": request.body,
        "response": response_object(request) if request.finished and request.output else None,
        "error": request.error and request.error.as_openai(),
        "usage": usage_object(request),
        "ignored_fields": request.ignored_fields or [],
        "seeds": [item.params.seed for item in request.inputs or ()],
        "attempts": request.attempt,
        "created_at": _seconds(request.created_at),
        "started_at": _seconds(request.started_at),
        "first_token_at": _seconds(request.first_token_at),
        "finished_at": _seconds(request.finished_at),
    }


def event(content: Json) -> bytes:
    return b"data: " + one_line(msgspec.json.encode(content)) + b"\n\n"


def one_line(data: bytes) -> bytes:
    """Some clients split lines at every Unicode line break, so the three that JSON allows raw are escaped too."""
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


class Chunks:
    """The server-sent events of one stream."""

    def __init__(self, request: Request, order: Order) -> None:
        self._chat = request.kind == Kind.CHAT
        self._order = order
        self._head = _head(request, "chat.completion.chunk")
        if order.include_usage:
            self._head["usage"] = None
        self._begun: set[int] = set()
        self._text_offsets: Counter[int] = Counter()
        self._completion_tokens = 0

    def of(self, piece: Piece, prompt_tokens: int) -> bytes:
        index, added = piece.index, piece.added
        self._completion_tokens += len(added.token_ids)
        if not (added.text or added.logprobs or added.finish_reason):
            return b""
        content: Json = {"delta": {"content": added.text}} if self._chat else {"text": added.text}
        if self._chat and index not in self._begun:
            self._begun.add(index)
            content["delta"]["role"] = "assistant"
        choice = _choice(index, added, content, chat=self._chat, text_offset=self._text_offsets[index])
        if added.logprobs:
            self._text_offsets[index] += sum(map(_characters, added.logprobs))
        chunk = {**self._head, "choices": [choice]}
        if self._order.continuous_usage:
            chunk["usage"] = _counts(prompt_tokens, self._completion_tokens)
        return event(chunk)

    def end(self, result: Request) -> bytes:
        usage = {**self._head, "choices": [], "usage": usage_object(result)}
        return (event(usage) if self._order.include_usage else b"") + b"data: [DONE]\n\n"


def _head(request: Request, chat_object: str) -> Json:
    return {
        "id": request.id,
        "object": chat_object if request.kind == Kind.CHAT else "text_completion",
        "created": int(request.created_at.timestamp()),
        "model": request.model_name,
    }


def _choice(index: int, choice: Choice, content: Json, *, chat: bool, text_offset: int = 0) -> Json:
    logprobs = None
    if choice.logprobs:
        logprobs = _chat_logprobs(choice.logprobs) if chat else _completion_logprobs(choice.logprobs, text_offset)
    ending = {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
    return {"index": index, **content, "logprobs": logprobs, **ending}


def _chat_logprobs(positions: list[Position]) -> Json:
    def entry(candidate: Candidate) -> Json:
        return {"token": _spell(candidate), "logprob": candidate.logprob, "bytes": list(candidate.token)}

    # Encoded one by one: a million live dicts would keep the collector, and so every other request, waiting.
    entries = ({**entry(p.chosen), "top_logprobs": list(map(entry, p.top))} for p in positions)
    return {"content": [msgspec.Raw(msgspec.json.encode(position)) for position in entries]}


def _completion_logprobs(positions: list[Position], text_offset: int) -> Json:
    offsets = []
    for position in positions:
        offsets.append(text_offset)
        text_offset += _characters(position)
    return {
        "tokens": [_spell(p.chosen) for p in positions],
        "token_logprobs": [p.chosen.logprob for p in positions],
        "top_logprobs": [{_spell(c): c.logprob for c in (*p.top, p.chosen)} for p in positions],
        "text_offset": offsets,
    }


def _spell(candidate: Candidate) -> str:
    """A token that is only part of a character is spelled by its bytes, so that two of them never look alike."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token)


def _characters(position: Position) -> int:
    """How many characters begin in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in position.chosen.token)


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _seconds(moment: datetime | None) -> float | None:
    return round(moment.timestamp(), 3) if moment else None
