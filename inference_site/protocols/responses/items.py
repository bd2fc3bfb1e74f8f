"""The items that a response is made of, and how a segment of an answer becomes one."""

from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from inference_site.jobs.models import Request
from inference_site.protocols.history import call_id
from inference_site.protocols.openai.logprobs import ChosenLogprob
from inference_site.protocols.rendering import Response
from inference_site.protocols.responses.segments import CALL_PREFIX, Segment
from inference_site.protocols.responses.tools import SEARCH, Target, custom_input

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class Typed(Response, tag_field="type"):
    """The base of the objects that name their type, their `tag`, in the field `type`."""


class OutputText(Typed, tag="output_text"):
    text: str
    logprobs: list[ChosenLogprob] = []
    annotations: list[Any] = []


class ReasoningText(Typed, tag="reasoning_text"):
    text: str


class Item(Typed):
    id: str
    status: ItemStatus


class MessageItem(Item, tag="message"):
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Item, tag="reasoning"):
    content: list[ReasoningText]
    summary: list[Any] = []


class FunctionCallItem(Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | UnsetType = UNSET


class CustomCallItem(Item, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | UnsetType = UNSET


class SearchCallItem(Item, tag="tool_search_call"):
    call_id: str
    arguments: Any
    execution: Literal["client"] = "client"


CallItem = FunctionCallItem | CustomCallItem | SearchCallItem
OutputItem = MessageItem | ReasoningItem | CallItem


def output_item(request: Request, segment: Segment, status: ItemStatus) -> OutputItem:
    """Renders a segment. One that is in progress is rendered as it began, with no content."""
    item_id, begun = segment.item_id(request.id), status != "in_progress"
    if call := segment.call:
        own_id = call_id(CALL_PREFIX, request.id, 0, call.index)
        return call_item(request, item_id, status, own_id, call.name or "", segment.text if begun else "")
    if segment.kind == "reasoning":
        return ReasoningItem(item_id, status, [ReasoningText(segment.text)] if begun else [])
    return MessageItem(item_id, status, [OutputText(segment.text, segment.logprobs)] if begun else [])


def call_item(request: Request, item_id: str, status: ItemStatus, own_id: str, name: str, arguments: str) -> CallItem:
    """Renders a function's call as a call of the tool that the function stands for."""
    target = msgspec.convert(request.spec.reply_fields["targets"].get(name, ("function", name)), Target)
    if target.type == SEARCH:
        with suppress(ValueError, RecursionError):
            return SearchCallItem(item_id, status, own_id, msgspec.json.decode(arguments or "{}"))
        return SearchCallItem(item_id, status, own_id, arguments)
    if target.type == "custom":
        return CustomCallItem(item_id, status, own_id, target.name, custom_input(arguments), target.namespace or UNSET)
    return FunctionCallItem(item_id, status, own_id, target.name, arguments, target.namespace or UNSET)
