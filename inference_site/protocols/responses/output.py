"""Renders a request as a response object, in any state."""

from typing import Any, Literal

from inference_site.common.errors import Failure
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput
from inference_site.protocols import rendering
from inference_site.protocols.base import Json
from inference_site.protocols.rendering import ApiObject, Count, ReasoningTokens, Response, UnixTime
from inference_site.protocols.responses.items import OutputItem, output_item
from inference_site.protocols.responses.segments import Segment, ends_inside_call, segments_of
from inference_site.protocols.timing import Metrics, metrics

ResponseStatus = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]


class InputTokens(Response):
    cached_tokens: Count
    cache_write_tokens: Count = 0  # what OpenAI charges more for. Here every prompt is cached, at no cost


class ResponseUsage(Response):
    input_tokens: Count
    input_tokens_details: InputTokens
    output_tokens: Count
    output_tokens_details: ReasoningTokens
    total_tokens: Count


class ResponseError(Response):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class IncompleteDetails(Response):
    reason: Literal["max_output_tokens"]


class RepeatedFields(ApiObject, kw_only=True):
    """The fields of a request that its response repeats."""

    background: bool = False
    instructions: str | None = None
    max_output_tokens: Count | None = None
    metadata: Json = {}
    parallel_tool_calls: bool = True
    previous_response_id: str | None = None
    reasoning: Json | None = None
    store: bool = True
    temperature: float | None = None
    text: Json = {}
    tool_choice: str | Json = "auto"
    tools: list[Json] = []
    top_logprobs: int = 0
    top_p: float | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    # These are only labels, so any value is repeated.
    max_tool_calls: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    user: Any = None


class ResponseObject(RepeatedFields, tag="response", kw_only=True):
    """A response, with its output once it has ended."""

    id: str
    created_at: UnixTime
    model: str
    status: ResponseStatus
    output: list[OutputItem] = []
    completed_at: UnixTime | None = None
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    usage: ResponseUsage | None = None
    service_tier: Literal["default"] = "default"
    metrics: Metrics | None = None


def render(request: Request) -> ResponseObject:
    """Renders a stored request. A call that was cut short is left out, unless a stream has already begun it."""
    if not request.finished:
        return bare_response(request, "in_progress" if request.attempt else "queued")
    answer = request.output[0] if request.output else ChoiceOutput()
    segments = [segment for segment in segments_of(answer) if is_shown(request, segment)]
    if ends_inside_call(answer) and not request.stream:
        segments.pop()
    if request.status == Status.COMPLETED and lacks_message(segments, answer):
        segments.append(empty_message(answer))
    return ended_response(request, segments)


def bare_response(request: Request, status: ResponseStatus) -> ResponseObject:
    repeated = {
        name: one for name, one in request.spec.reply_fields.items() if name in RepeatedFields.__struct_fields__
    }
    repeated["store"] = request.store  # which its key may have overruled
    created = rendering.created(request)
    return ResponseObject(id=request.id, created_at=created, model=request.model_name, status=status, **repeated)


def ended_response(request: Request, segments: list[Segment]) -> ResponseObject:
    is_cut = request.status == Status.COMPLETED and request.finish_reason == "length"
    status: Any = "incomplete" if is_cut else str(request.status)
    response = bare_response(request, status)
    response.output = output_items(request, segments, is_whole=status == "completed")
    response.error = request.error and response_error(request.error)
    response.incomplete_details = IncompleteDetails("max_output_tokens") if is_cut else None
    if status == "completed" and request.finished_at:
        response.completed_at = int(request.finished_at.timestamp())
    read, written = request.prompt_tokens, request.completion_tokens
    cached, thought = InputTokens(request.cached_tokens), ReasoningTokens(request.reasoning_tokens)
    response.usage = ResponseUsage(read, cached, written, thought, read + written)
    response.metrics = metrics(request)
    return response


def output_items(request: Request, segments: list[Segment], *, is_whole: bool) -> list[OutputItem]:
    """Renders the segments. Unless the answer is whole, the last one is incomplete."""
    return [
        output_item(request, segment, "completed" if is_whole or segment is not segments[-1] else "incomplete")
        for segment in segments
    ]


def response_error(failure: Failure) -> ResponseError:
    if failure.status == 429:
        return ResponseError("rate_limit_exceeded", failure.message)
    return ResponseError("server_error" if failure.status >= 500 else "invalid_prompt", failure.message)


def is_shown(request: Request, segment: Segment) -> bool:
    return segment.kind != "reasoning" or request.spec.include_reasoning


def lacks_message(segments: list[Segment], answer: ChoiceOutput) -> bool:
    """Returns whether an answer needs an empty message, since clients read the last item as the answer."""
    return not segments or (answer.finish_reason == "stop" and segments[-1].kind == "reasoning")


def empty_message(answer: ChoiceOutput) -> Segment:
    return Segment("text", len(segments_of(answer)))
