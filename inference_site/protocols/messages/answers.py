"""Renders a message, a count of tokens and an error as Anthropic does."""

import json
from typing import Annotated, Any, Literal

import msgspec

from inference_site.common.errors import Failure
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceOutput
from inference_site.protocols.base import Json
from inference_site.protocols.fields import about
from inference_site.protocols.history import call_id
from inference_site.protocols.messages.signatures import sign
from inference_site.protocols.rendering import Count, Response

KIND = "message"
CALL_PREFIX = "toolu_"
LEAST_CACHE_WRITE = 1024  # tokens of prompt. As with Anthropic's models, a shorter one is not reported as a write
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(Response, tag="text"):
    text: str


class ThinkingBlock(Response, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Response, tag="tool_use"):
    id: str
    name: str
    input: Annotated[Json, about("Empty if the call was cut short.")]


Block = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Response):
    thinking_tokens: Count


class MessageUsage(Response):
    """A message's tokens. Those of its prompt are the sum of the first three counts."""

    input_tokens: Count
    cache_creation_input_tokens: Count
    cache_read_input_tokens: Count
    output_tokens: Count
    output_tokens_details: ThinkingTokens


class AnthropicMessage(Response, tag="message"):
    """A whole answer."""

    id: str
    role: Literal["assistant"]
    model: str
    content: list[Block]
    stop_reason: Annotated[StopReason | None, about("Null if the answer hasn't ended, or never did.")]
    stop_sequence: str | None
    usage: MessageUsage


class MessageTokensCount(Response):
    input_tokens: Count


class ErrorCode(Response):
    error_code: str


class AnthropicErrorDetail(Response):
    type: str
    message: str
    details: ErrorCode


class AnthropicError(Response, tag="error"):
    """The body of every failure on the Messages routes, and the last event of a stream that fails."""

    error: AnthropicErrorDetail


def render(request: Request) -> AnthropicMessage:
    choice = request.output[0]
    content: list[Block] = []
    if choice.reasoning:
        omitted = omits_thinking(request)
        content.append(ThinkingBlock("" if omitted else choice.reasoning, sign(choice.reasoning, omitted=omitted)))
    if choice.text or not (content or choice.calls):  # many programs read the first block unasked
        content.append(TextBlock(choice.text))
    for call in choice.calls:
        content.append(tool_use(request.id, call.index, call.name or "", _whole_input(call.arguments) or {}))
    return AnthropicMessage(request.id, "assistant", request.model_name, content, *ending(request), usage(request))


def render_count(request: Request) -> MessageTokensCount:
    return MessageTokensCount(request.prompt_tokens)


def render_error(failure: Failure) -> AnthropicError:
    kind = ERROR_TYPES.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
    return AnthropicError(AnthropicErrorDetail(kind, failure.message, ErrorCode(failure.code)))


def omits_thinking(request: Request) -> bool:
    return request.spec.reply_fields.get("omits_thinking", False)


def tool_use(request_id: str, index: int, name: str, given: Json) -> ToolUseBlock:
    return ToolUseBlock(call_id(CALL_PREFIX, request_id, 0, index), name, given)


def ending(request: Request) -> tuple[StopReason | None, str | None]:
    """Returns why the answer ended, and at which stop sequence. A call that was cut short is not one to run."""
    choice = request.output[0]
    if choice.finish_reason == "length":
        reached = choice.is_capped or len(choice.token_ids) >= (request.spec.params.max_tokens or 0)
        return "max_tokens" if reached else "model_context_window_exceeded", None
    if choice.finish_reason != "stop":
        return None, None
    if choice.calls and _whole_input(choice.calls[-1].arguments) is not None:
        return "tool_use", None
    return ("stop_sequence", choice.stop_reason) if isinstance(choice.stop_reason, str) else ("end_turn", None)


def usage(request: Request) -> MessageUsage:
    return count_usage(request.prompt_tokens, request.output[0], request.completion_tokens, request.reasoning_tokens)


def count_usage(prompt_tokens: int, choice: ChoiceOutput, output_tokens: int, thinking_tokens: int) -> MessageUsage:
    """Divides a prompt's tokens by what the prefix cache did with them. `choice` may be the answer's first delta."""
    read = min(choice.cached_tokens, prompt_tokens)
    written = max(choice.cacheable_tokens - read, 0) if prompt_tokens >= LEAST_CACHE_WRITE else 0
    return MessageUsage(prompt_tokens - written - read, written, read, output_tokens, ThinkingTokens(thinking_tokens))


def _whole_input(arguments: str) -> Any:
    """Returns a call's arguments as they were written, so that no number is rounded, or None if they aren't whole."""
    try:
        json.loads(arguments, parse_int=str, parse_constant=int)  # `int` refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return None
    return msgspec.Raw(arguments.replace("\n", " ").replace("\r", " "))  # a batch's result is one line
