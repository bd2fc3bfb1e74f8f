"""What OpenAI's responses share: usage, errors, the fields around a choice, and the framing of a stream."""

from abc import ABC, abstractmethod
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType

from engine.types import SamplingParams
from inference_site.common.errors import NO_QUOTA, Failure
from inference_site.jobs.models import Request
from inference_site.jobs.spec import RequestSpec
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput
from inference_site.protocols.fields import about
from inference_site.protocols.timing import Metrics, StreamMetrics, metrics

END_MARKER = "[DONE]"  # the data of a stream's last event

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

Count = Annotated[int, msgspec.Meta(ge=0)]
UnixTime = Annotated[Count, about("Unix time.")]
Reason = Literal["stop", "length", "tool_calls", "abort", "error"]  # the last two are only in stored requests


class Response(Struct, forbid_unknown_fields=True):
    """The base of the objects that we send. A field that is `UNSET` is left out."""


class ApiObject(Response, tag_field="object"):
    """The base of those that name their type, their `tag`, in the field `object`."""

    @classmethod
    def from_row(cls, row: object, **given: Any) -> Self:
        """Builds one whose other fields are the row's attributes of the same names. Times become whole Unix times."""
        fields = {name: given[name] if name in given else getattr(row, name) for name in cls.__struct_fields__}
        return cls(**{name: int(one.timestamp()) if isinstance(one, datetime) else one for name, one in fields.items()})


class ErrorDetail(Response):
    message: str
    type: str
    param: Annotated[str | None, about("The field to change.")]
    code: str


class Error(Response):
    """The body of every failure, and the last event of a stream that fails."""

    error: ErrorDetail


class CachedTokens(Response):
    cached_tokens: Count


class PromptTokens(CachedTokens):
    created_cache_tokens: Annotated[Count, about("What the prompts added to the prefix cache.")]


class ReasoningTokens(Response):
    reasoning_tokens: Count


class Usage(Response):
    """A request's tokens. The details come only with its final counts."""

    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count
    prompt_tokens_details: PromptTokens | UnsetType = UNSET
    completion_tokens_details: ReasoningTokens | UnsetType = UNSET


class Envelope(ApiObject):
    """The fields that begin every answer and every chunk."""

    id: str
    created: UnixTime
    model: str


class Answer(Envelope, kw_only=True):
    """The base of a whole answer. The fields that are always null are there because vLLM's clients read them."""

    usage: Usage
    system_fingerprint: Annotated[str | None, about("A digest of the model's files and settings.")]
    service_tier: None = None
    kv_transfer_params: None = None
    ec_transfer_params: None = None
    metrics: Metrics | None = None

    @classmethod
    def of(cls, request: Request, choices: list[Any]) -> Self:
        facts: dict[str, Any] = {"choices": choices, "usage": usage(request), "metrics": metrics(request)}
        fingerprint = request.fingerprint or None
        return cls(request.id, created(request), request.model_name, system_fingerprint=fingerprint, **facts)


class Chunk(Envelope, kw_only=True):
    """The base of a stream's events. Only the one with the final usage has the fingerprint and the metrics."""

    usage: Usage | UnsetType | None = UNSET
    system_fingerprint: str | UnsetType = UNSET
    metrics: StreamMetrics | UnsetType = UNSET


class ChoiceFields(Response):
    """The fields that every choice has, in an answer or in a chunk."""

    index: Count
    finish_reason: Reason | None
    stop_reason: str | Count | None
    token_ids: Annotated[list[Count] | None, about("With return_token_ids.")]


class ChunkStream(ABC):
    """The base of a chat's and a completion's `EventStream`, which differ in `_encode` and in their chunks' type."""

    chunk_type: Any

    def __init__(self, request: Request) -> None:
        self._spec = request.spec
        self._new_chunk = partial(self.chunk_type, request.id, created(request), request.model_name)
        self._prompt_tokens = self._completion_tokens = 0

    def start(self, prompt_tokens: int) -> bytes:
        return b""

    def add(self, delta: ChoiceDelta, prompt_tokens: int) -> bytes:
        added = delta.added
        self._prompt_tokens = prompt_tokens
        self._completion_tokens += len(added.token_ids)
        return self._encode(delta.index, added) if self._has_news(added) else b""

    def end(self, result: Request) -> bytes:
        last = self._new_chunk([], usage=usage(result), system_fingerprint=result.fingerprint or UNSET)
        last.metrics = metrics(result, streamed=True) or UNSET
        return (event(last) if self._spec.include_usage else b"") + f"data: {END_MARKER}\n\n".encode()

    def fail(self, failure: Failure) -> bytes:
        return event(render_error(failure))

    @abstractmethod
    def _encode(self, index: int, added: ChoiceOutput) -> bytes:
        """Returns the events for a delta that isn't empty."""

    def _has_news(self, added: ChoiceOutput) -> bool:
        """Returns whether a delta has anything that the client is sent."""
        parts = added.text, added.logprobs, added.finish_reason, added.reasoning, added.calls, added.echoed
        return any(parts) or bool(token_ids(added, self._spec))

    def _usage(self, unsent: int = 0) -> Usage | UnsetType | None:
        """Returns the `usage` of a chunk that isn't the last. `unsent` tokens are for the chunk after it."""
        if self._spec.continuous_usage:
            sent = self._completion_tokens - unsent
            return Usage(self._prompt_tokens, sent, self._prompt_tokens + sent)
        return None if self._spec.include_usage else UNSET


def render_error(failure: Failure) -> Error:
    """Returns a failure as OpenAI's error object."""
    kind = "server_error" if failure.status >= 500 else ERROR_TYPES.get(failure.status, "invalid_request_error")
    kind = NO_QUOTA if failure.code == NO_QUOTA else kind
    return Error(ErrorDetail(failure.message, kind, failure.param, failure.code))


def created(request: Request) -> int:
    return int(request.created_at.timestamp())


def spec_of(request: Request) -> RequestSpec:
    """Returns the spec by which an answer is rendered. An upgrade leaves none in a row whose body was damaged."""
    return request.spec or RequestSpec(sources=[], params=SamplingParams())


def token_ids(choice: ChoiceOutput, spec: RequestSpec) -> list[int] | None:
    return choice.token_ids if spec.return_token_ids else None


def usage(request: Request) -> Usage:
    firsts = request.output[:: spec_of(request).params.n] if request.output else ()  # a prompt's choices share blocks
    cacheable = sum(choice.cacheable_tokens for choice in firsts)
    return Usage(
        prompt_tokens=request.prompt_tokens,
        completion_tokens=request.completion_tokens,
        total_tokens=request.prompt_tokens + request.completion_tokens,
        prompt_tokens_details=PromptTokens(request.cached_tokens, max(cacheable - request.cached_tokens, 0)),
        completion_tokens_details=ReasoningTokens(request.reasoning_tokens),
    )


def event(content: Any) -> bytes:
    return b"data: " + json_line(content) + b"\n\n"


def named_event(name: str, content: Any) -> bytes:
    return f"event: {name}\n".encode() + event(content)


def json_line(content: Any) -> bytes:
    """Encodes JSON as one line. Some clients split at every Unicode line break, so those are escaped too."""
    data = msgspec.json.encode(content)
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data
