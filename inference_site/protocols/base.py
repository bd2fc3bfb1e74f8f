"""What a protocol must provide. The views, batches and the OpenAPI schema know a protocol only by this."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import UnionType
from typing import Any, Protocol

from msgspec import Struct

from engine.validation import MediaPart
from inference_site.common.errors import Failure
from inference_site.jobs.models import Request
from inference_site.jobs.spec import RequestSpec
from inference_site.jobs.values import ChoiceDelta
from inference_site.protocols.history import History

Json = dict[str, Any]


class ParsedRequest(Struct, frozen=True, kw_only=True):
    """A body that has been accepted: what to generate, with which model, and how to deliver it.

    Each field is stored in the `Request` column of the same name.
    """

    body: Json
    spec: RequestSpec
    model_name: str  # empty if the body names none, until `parse_body` has found the key's only one
    stream: bool
    store: bool
    background: bool
    ignored_fields: list[str]
    priority: int = 0


class EventStream(Protocol):
    """Encodes one streamed answer as server-sent events. Each method returns the bytes to send, perhaps none."""

    def start(self, prompt_tokens: int) -> bytes: ...
    def add(self, delta: ChoiceDelta, prompt_tokens: int) -> bytes: ...
    def end(self, result: Request) -> bytes: ...
    def fail(self, failure: Failure) -> bytes: ...


@dataclass(frozen=True, kw_only=True)
class MediaFields:
    """How to find and replace a body's pictures and clips. A part's `field` is the client's name for it."""

    file_ids: Callable[[Json], dict[str, Any]]  # of the parts that name an uploaded file, in an unchecked body
    replace: Callable[[Json, Iterable[MediaPart]], None]  # points those that the body has at their `source`


@dataclass(frozen=True, kw_only=True)
class ApiProtocol:
    """One route's wire format."""

    kind: str  # stored as `Request.kind`, so at most 16 characters
    path: str
    other_paths: tuple[str, ...] = ()
    id_prefix: str  # at most 16 letters, digits, "-" and "_"
    parse: Callable[[Json, History], ParsedRequest]  # raises `InvalidRequest`, naming the field as the client did
    render: Callable[[Request], Struct]
    stream: Callable[[Request], EventStream] | None = None  # None if `parse` accepts no stream
    error: Callable[[Failure], Struct]
    media: MediaFields | None = None  # None if a body can't have any
    has_status: bool = False  # whether `render` can describe a request that hasn't ended
    # The rest is for the OpenAPI schema.
    summary: str
    operation_id: str = ""  # needed only where two protocols have one type of response
    example: Json
    body_type: type[Struct]
    response_type: type[Struct]
    event_type: type[Struct] | UnionType | None = None
    error_type: type[Struct]
    end_marker: str = ""  # the data of a stream's last event, if that is no JSON

    def new_id(self) -> str:
        return self.id_prefix + secrets.token_hex(16)
