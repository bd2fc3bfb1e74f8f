"""Finds the stored requests that a body carries on from, and gives each as chat messages. A key finds only its own."""

import hashlib
from copy import deepcopy
from typing import Any

from engine.validation import MODALITIES
from inference_site.accounts.models import digest
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput


class History:
    """One key's stored requests. Without a key, there are none."""

    def __init__(self, key_id: int | None = None) -> None:
        self._key_id = key_id

    def find(self, request_id: str, kind: str, field: str) -> Request:
        """Returns a completed request of this protocol, or raises `ApiError`. `field` is where the body named it."""
        return self._load(request_id, kind, field, "spec", "has_media")

    def find_answer(self, request_id: str, kind: str, field: str) -> ChoiceOutput:
        """Returns only the answer of such a request, whose spec may repeat a long conversation."""
        return self._load(request_id, kind, field).output[0]

    def _load(self, request_id: str, kind: str, field: str, *columns: str) -> Request:
        row = None
        if self._key_id is not None and request_id.isprintable():
            rows = Request.objects.filter(pk=request_id, key=self._key_id, kind=kind, store=True, erased=False)
            row = rows.only("status", "output", *columns).first()
        if row is None:
            message = f"{field} names {request_id[:100]!a}, and this key has nothing stored under that id."
            raise ApiError(Failure(404, "request_not_found", message, field))
        if row.status != Status.COMPLETED:
            message = f"{field} names a request that is {row.status}, so it has no answer to carry on from."
            raise ApiError(Failure(400, "invalid_value", message, field))
        return row


NO_HISTORY = History()


def call_id(prefix: str, request_id: str, choice: int, call: int) -> str:
    """Returns a tool call's id, which is the same whichever attempt made it and whenever it is fetched."""
    return prefix + hashlib.sha256(f"{request_id}/{choice}/{call}".encode()).hexdigest()[:24]


def earlier_messages(row: Request, call_prefix: str) -> list[dict[str, Any]]:
    """Returns a completed chat's messages and then its answer. Media that it fetched are given as references."""
    chat, choice = row.spec.conversation, row.output[0]
    messages = deepcopy(chat.messages)
    if row.has_media:
        _pin_media(messages, {source: file.reference for source, file in row.links.by_source().items()})
    answer: dict[str, Any] = {"role": "assistant", "content": choice.text}
    if chat.continue_final_message and messages[-1]["role"] == "assistant":
        answer = messages.pop() | {"content": chat.prefilled_answer + choice.text}
    if choice.reasoning:
        answer["reasoning"] = choice.reasoning
    if choice.calls:
        answer["tool_calls"] = [
            {
                "id": call_id(call_prefix, row.id, 0, call.index),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in choice.calls
        ]
    return [*messages, answer]


def _pin_media(messages: list[dict[str, Any]], references: dict[str, str]) -> None:
    """Points each media part at the stored file, since a URL may have expired or may now give other bytes."""
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if (kind := part["type"]) in MODALITIES:
                given = part[kind] if isinstance(part[kind], dict) else {"url": part[kind]}
                part[kind] = given | {"url": references.get(digest(given["url"]), given["url"])}
