"""What OpenAI's responses share: usage, errors, the fields around a choice, and the framing of a stream."""

from abc import ABC, abstractmethod
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType

from inference_site.common.errors import NO_QUOTA, Failure
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput
from inference_site.protocols.fields import about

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


class ReasoningTokens(Response):
    reasoning_tokens: Count


class Usage(Response):
    """A request's tokens. The details come only with its final counts."""

    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count
    prompt_tokens_details: CachedTokens | UnsetType = UNSET
    completion_tokens_details: ReasoningTokens | UnsetType = UNSET


class Envelope(ApiObject):
    """The fields that begin every answer and every chunk."""

    id: str
    created: UnixTime
    model: str


class ChoiceFields(Response):
    """The fields that every choice has, in an answer or in a chunk."""

    index: Count
    finish_reason: Reason | None
    stop_reason: str | Count | None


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
        if added.text or added.logprobs or added.finish_reason or added.reasoning or added.calls or added.echoed:
            return self._encode(delta.index, added)
        return b""

    def end(self, result: Request) -> bytes:
        last = self._new_chunk([], usage(result))
        return (event(last) if self._spec.include_usage else b"") + f"data: {END_MARKER}\n\n".encode()

    def fail(self, failure: Failure) -> bytes:
        return event(render_error(failure))

    @abstractmethod
    def _encode(self, index: int, added: ChoiceOutput) -> bytes:
        """Returns the events for a delta that isn't empty."""

    def _usage(self) -> Usage | UnsetType | None:
        """Returns the `usage` of a chunk that isn't the last."""
        if self._spec.continuous_usage:
            return Usage(self._prompt_tokens, self._completion_tokens, self._prompt_tokens + self._completion_tokens)
        return None if self._spec.include_usage else UNSET


def render_error(failure: Failure) -> Error:
    """Returns a failure as OpenAI's error object."""
    kind = "server_error" if failure.status >= 500 else ERROR_TYPES.get(failure.status, "invalid_request_error")
    kind = NO_QUOTA if failure.code == NO_QUOTA else kind
    return Error(ErrorDetail(failure.message, kind, failure.param, failure.code))


def created(request: Request) -> int:
    return int(request.created_at.timestamp())


def usage(request: Request) -> Usage:
    return Usage(
        prompt_tokens=request.prompt_tokens,
        completion_tokens=request.completion_tokens,
        total_tokens=request.prompt_tokens + request.completion_tokens,
        prompt_tokens_details=CachedTokens(request.cached_tokens),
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
