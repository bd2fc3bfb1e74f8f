"""Encodes a response as numbered events. An event's number depends only on the answer, so a stream can be resumed."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, UnsetType

from inference_site.common.errors import NO_DATABASE, Failure
from inference_site.jobs.delivery.relay import STOPPING
from inference_site.jobs.delivery.waiter import CANCELLED
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceDelta
from inference_site.protocols import rendering
from inference_site.protocols.openai.logprobs import ChosenLogprob
from inference_site.protocols.rendering import Count, ErrorDetail, Response
from inference_site.protocols.responses import items, output
from inference_site.protocols.responses.items import ItemStatus, OutputItem, OutputText, ReasoningText, output_item
from inference_site.protocols.responses.output import ResponseObject
from inference_site.protocols.responses.segments import Segment, Segmenter

STILL_RUNNING = (STOPPING, NO_DATABASE.code)  # the codes of failures that end a stream, and not its response


class ResponseEvent(Response):
    """One event of a streamed response. Its type says which of the other fields it has."""

    type: str
    sequence_number: Count
    response: ResponseObject | UnsetType = UNSET
    item_id: str | UnsetType = UNSET
    output_index: Count | UnsetType = UNSET
    content_index: Count | UnsetType = UNSET
    item: OutputItem | UnsetType = UNSET
    part: OutputText | ReasoningText | UnsetType = UNSET
    delta: str | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: list[ChosenLogprob] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET
    code: str | UnsetType = UNSET
    message: str | UnsetType = UNSET
    param: str | UnsetType | None = UNSET
    error: ErrorDetail | UnsetType = UNSET


class ResponseStream:
    """Encodes a streamed response, leaving out the events up to the number `starting_after`."""

    def __init__(self, request: Request, starting_after: int = -1) -> None:
        self._request = request
        self._starting_after = starting_after
        self._count = 0
        self._segmenter = Segmenter()
        self._shown: list[Segment] = []  # the last of them is open
        self._begun: OutputItem | None = None  # that one, as it began
        self._is_queued = bool(request.spec.reply_fields.get("background"))

    def start(self, prompt_tokens: int) -> bytes:
        response = output.bare_response(self._request, "queued" if self._is_queued else "in_progress")
        return b"".join(self._event(name, response=response) for name in ("created", response.status))

    def add(self, delta: ChoiceDelta, prompt_tokens: int) -> bytes:
        events = [self._leave_queue()]
        for segment, text, logprobs in self._segmenter.add(delta.added):
            if output.is_shown(self._request, segment):
                events += self._open(segment)
                events += [self._delta(text, logprobs)] if text else []
        return b"".join(events)

    def end(self, result: Request) -> bytes:
        events, answer = [self._leave_queue()], result.output[0]
        if output.lacks_message(self._shown, answer):
            events += self._open(Segment("text", len(self._segmenter.segments)))
        response = output.ended_response(result, self._shown)
        events += self._close("completed" if response.status == "completed" else "incomplete")
        return b"".join([*events, self._event(response.status, response=response)])

    def fail(self, failure: Failure) -> bytes:
        """Returns an error, and then the failed response.

        If the response is still running the error comes alone, and repeats a number, so that a resume skips nothing.
        """
        is_final = failure.code not in STILL_RUNNING
        may_have_had_it = is_final and self._request.finished and self._starting_after <= self._count + 1
        if not may_have_had_it:  # the client may be further than what was stored, and must still hear of the end
            self._count = max(self._count, self._starting_after + 1)
        detail, number = rendering.render_error(failure).error, max(self._count - (not is_final), 0)
        error = ResponseEvent(
            "error", number, code=detail.code, message=detail.message, param=detail.param, error=detail
        )
        if not is_final:
            return rendering.named_event("error", error)
        self._count += 1
        first = rendering.named_event("error", error) if number > self._starting_after else b""
        response = output.bare_response(self._request, "cancelled" if failure == CANCELLED else "failed")
        response.output = output.output_items(self._request, self._shown, is_whole=False)
        response.error = None if failure == CANCELLED else output.response_error(failure)
        return first + self._event("failed", response=response)

    def _leave_queue(self) -> bytes:
        if not self._is_queued:
            return b""
        self._is_queued = False
        return self._event("in_progress", response=output.bare_response(self._request, "in_progress"))

    def _open(self, segment: Segment) -> Iterator[bytes]:
        """Yields the events that end the open item and begin this one, unless it has begun."""
        if self._shown and segment.position <= self._shown[-1].position:
            return
        yield from self._close("completed")
        self._shown.append(segment)
        self._begun = output_item(self._request, segment, "in_progress")
        yield self._event("output_item.added", output_index=len(self._shown) - 1, item=self._begun)
        if not segment.call:
            part = OutputText("") if segment.kind == "text" else ReasoningText("")
            yield self._item_event("content_part.added", content_index=0, part=part)

    def _delta(self, text: str, logprobs: list[Any]) -> bytes:
        match self._begun:
            case items.MessageItem():
                return self._item_event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)
            case items.ReasoningItem():
                return self._item_event("reasoning_text.delta", content_index=0, delta=text)
            case items.FunctionCallItem():
                return self._item_event("function_call_arguments.delta", delta=text)
        return b""  # the other calls' input is inside JSON, and is sent once that is whole

    def _close(self, status: ItemStatus) -> Iterator[bytes]:
        if not self._shown:
            return
        match item := output_item(self._request, self._shown[-1], status):
            case items.MessageItem(content=[part]):
                yield self._item_event("output_text.done", content_index=0, text=part.text, logprobs=part.logprobs)
                yield self._item_event("content_part.done", content_index=0, part=part)
            case items.ReasoningItem(content=[thought]):
                yield self._item_event("reasoning_text.done", content_index=0, text=thought.text)
                yield self._item_event("content_part.done", content_index=0, part=thought)
            case items.FunctionCallItem():
                yield self._item_event("function_call_arguments.done", name=item.name, arguments=item.arguments)
            case items.CustomCallItem():
                yield self._item_event("custom_tool_call_input.delta", delta=item.input)
                yield self._item_event("custom_tool_call_input.done", input=item.input)
        yield self._event("output_item.done", output_index=len(self._shown) - 1, item=item)

    def _item_event(self, kind: str, /, **fields: Any) -> bytes:
        assert self._begun is not None
        return self._event(kind, item_id=self._begun.id, output_index=len(self._shown) - 1, **fields)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        number, self._count = self._count, self._count + 1
        if number <= self._starting_after:
            return b""
        return rendering.named_event(f"response.{kind}", ResponseEvent(f"response.{kind}", number, **fields))
