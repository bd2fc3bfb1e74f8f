"""Renders a stored request of any protocol, for `/v1/requests` and the console's export."""

from typing import Annotated, Any

from msgspec import Meta

from inference_site.jobs.models import Request, Status
from inference_site.protocols.base import Json
from inference_site.protocols.rendering import ApiObject, Count, ErrorDetail, Usage, render_error, usage
from inference_site.protocols.table import PROTOCOLS

ANSWERS = [{"$ref": f"#/components/schemas/{protocol.response_type.__name__}"} for protocol in PROTOCOLS.values()]


class RequestObject(ApiObject, tag="request"):
    """A stored request, with its answer once it has ended."""

    id: str
    model: str
    alias: str | None
    status: Status
    batch_id: str | None
    custom_id: str | None
    request: Json | None
    response: Annotated[Any, Meta(extra_json_schema={"anyOf": [*ANSWERS, {"type": "null"}]})]
    error: ErrorDetail | None
    usage: Usage
    ignored_fields: list[str]
    seeds: list[int]
    attempts: Count
    created_at: float
    started_at: float | None
    first_token_at: float | None
    finished_at: float | None


def request_object(request: Request) -> RequestObject:
    moments = {name: getattr(request, name) for name in ("created_at", "started_at", "first_token_at", "finished_at")}
    answered = request.finished and (request.output or request.pooled)
    return RequestObject.from_row(
        request,
        model=request.model_name,
        request=request.body,
        response=PROTOCOLS[request.kind].render(request) if answered else None,
        error=request.error and render_error(request.error).error,
        usage=usage(request),
        ignored_fields=request.ignored_fields or [],
        seeds=[seed for seed in request.inputs.seeds if seed is not None] if request.inputs else [],
        attempts=request.attempt,
        **{name: moment and round(moment.timestamp(), 3) for name, moment in moments.items()},
    )
