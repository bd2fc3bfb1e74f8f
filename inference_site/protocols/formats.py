"""Answers in OpenAI's shapes. A whole answer and its chunks are built by the same code, so they agree."""

import hashlib
from collections import Counter
from datetime import datetime
from typing import Any

import msgspec

from engine.types import CallPiece
from inference_site.jobs.models import Kind, Request
from inference_site.jobs.values import Choice, Piece
from inference_site.protocols.logprobs import chat_logprobs, completion_logprobs, prompt_logprobs, text_length
from inference_site.protocols.parsing import Order

Json = dict[str, Any]


def response_object(request: Request) -> Json:
    chat = request.kind == Kind.CHAT
    choices = []
    for index, choice in enumerate(request.output):
        content = (
            {"message": _message(request.id, index, choice)} if chat else {"text": _text(choice), **_scores(choice)}
        )
        choices.append(_choice(index, choice, content, chat=chat, called=bool(choice.calls)))
    scores = _scores(request.output[0]) if chat else {}
    return {**_head(request, "chat.completion"), "choices": choices, **scores, "usage": usage_object(request)}


def usage_object(request: Request) -> Json:
    return {
        **_counts(request.prompt_tokens, request.completion_tokens),
        "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": request.reasoning_tokens},
    }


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
        self._called: set[int] = set()
        self._text_offsets: Counter[int] = Counter()
        self._completion_tokens = 0

    def of(self, piece: Piece, prompt_tokens: int) -> bytes:
        index, added = piece.index, piece.added
        self._completion_tokens += len(added.token_ids)
        if not (added.text or added.logprobs or added.finish_reason or added.reasoning or added.calls or added.preface):
            return b""
        opening = b""
        if self._chat and added.logprobs and index not in self._begun:
            # The stream helper of OpenAI's Node SDK counts twice the logprobs in a choice's first chunk.
            opening = self._chunk(index, Choice(preface=added.preface), prompt_tokens)
            added = msgspec.structs.replace(added, preface=None)
        if self._chat and added.finish_reason and (added.calls or index not in self._begun):
            # The Python SDK's helper misses an ending that shares a chunk with the start of a choice or a call.
            unfinished = msgspec.structs.replace(added, finish_reason=None, stop_reason=None)
            opening += self._chunk(index, unfinished, prompt_tokens)
            added = Choice(finish_reason=added.finish_reason, stop_reason=added.stop_reason)
        return opening + self._chunk(index, added, prompt_tokens)

    def end(self, result: Request) -> bytes:
        usage = {**self._head, "choices": [], "usage": usage_object(result)}
        return (event(usage) if self._order.include_usage else b"") + b"data: [DONE]\n\n"

    def _chunk(self, index: int, added: Choice, prompt_tokens: int) -> bytes:
        if added.calls:
            self._called.add(index)
        content = {"delta": self._delta(index, added)} if self._chat else {"text": _text(added), **_scores(added)}
        called, offset = index in self._called, self._text_offsets[index]
        chunk = {
            **self._head,
            "choices": [_choice(index, added, content, chat=self._chat, called=called, text_offset=offset)],
        }
        if added.logprobs:
            self._text_offsets[index] += text_length(added)
        if added.preface and self._chat and index == 0:
            chunk |= _scores(added)
        if self._order.continuous_usage:
            chunk["usage"] = _counts(prompt_tokens, self._completion_tokens)
        return event(chunk)

    def _delta(self, index: int, added: Choice) -> Json:
        """Empty content is left out beside thinking and calls, where clients take it for the start of an answer."""
        delta = _thinking(added)
        if index not in self._begun:
            self._begun.add(index)
            delta["role"] = "assistant"
        text = _text(added)
        if text or (index not in self._called and (added.finish_reason or not added.reasoning)):
            delta["content"] = text
        if added.calls:
            request_id = self._head["id"]
            delta["tool_calls"] = [{"index": call.index, **_call(request_id, index, call)} for call in added.calls]
        return delta


def _head(request: Request, chat_object: str) -> Json:
    return {
        "id": request.id,
        "object": chat_object if request.kind == Kind.CHAT else "text_completion",
        "created": int(request.created_at.timestamp()),
        "model": request.model_name,
    }


def _choice(index: int, choice: Choice, content: Json, *, chat: bool, called: bool, text_offset: int = 0) -> Json:
    """`called` is whether the whole answer has a call, of which `choice` may be only a stretch."""
    logprobs = None
    if choice.logprobs or (choice.preface and choice.preface.logprobs):
        logprobs = chat_logprobs(choice.logprobs) if chat else completion_logprobs(choice, text_offset)
    reason = "tool_calls" if called and choice.finish_reason == "stop" else choice.finish_reason
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason, "stop_reason": choice.stop_reason}


def _text(choice: Choice) -> str:
    return choice.preface.text + choice.text if choice.preface else choice.text


def _scores(choice: Choice) -> Json:
    """vLLM puts these in each choice of a completion, and beside the choices of a chat."""
    scored = choice.preface and choice.preface.prompt_logprobs
    return {"prompt_logprobs": prompt_logprobs(scored)} if scored else {}


def _thinking(choice: Choice) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning": choice.reasoning, "reasoning_content": choice.reasoning} if choice.reasoning else {}


def _message(request_id: str, index: int, choice: Choice) -> Json:
    message = {"role": "assistant", "content": _text(choice), "refusal": None, **_thinking(choice)}
    if choice.calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_call(request_id, index, call) for call in choice.calls]
    return message


def _call(request_id: str, index: int, call: CallPiece) -> Json:
    """Its id is the same whichever attempt made it, and whenever it is fetched."""
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    call_id = hashlib.sha256(f"{request_id}/{index}/{call.index}".encode()).hexdigest()[:24]
    return {"id": f"call_{call_id}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _seconds(moment: datetime | None) -> float | None:
    return round(moment.timestamp(), 3) if moment else None
