"""OpenAI's Batches API. Every query starts from the caller's key, so another's id is simply not found."""

import re
from datetime import timedelta
from typing import Annotated, Literal

from django.http import HttpResponse
from msgspec import Meta
from rest_framework.request import Request
from rest_framework.views import APIView

from engine.types import InvalidRequest
from inference_site.api.files import ExpiresAfter
from inference_site.api.http.auth import caller
from inference_site.api.http.json_responses import json_response
from inference_site.api.http.pages import after_cursor, page_limit, page_response
from inference_site.batches.lines import Problem, find_endpoint
from inference_site.batches.models import Batch, BatchStatus
from inference_site.common.errors import ApiError, Failure
from inference_site.protocols.fields import Body, about, read_fields
from inference_site.protocols.reading.body import read_body
from inference_site.protocols.rendering import ApiObject, CachedTokens, Count, ReasoningTokens, Response, UnixTime
from inference_site.protocols.table import ENDPOINTS, POST_ROUTES

WINDOW = re.compile(r"([1-9][0-9]{0,6})([smhd])")
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
LONGEST_WINDOW = timedelta(days=30)
A_WINDOW = f'a time such as "90m", "24h" or "7d", up to {LONGEST_WINDOW.days} days'
ENDINGS = (BatchStatus.COMPLETED, BatchStatus.FAILED, BatchStatus.CANCELLED, BatchStatus.EXPIRED)
NO_SUCH_BATCH = Failure(404, "batch_not_found", "This key has no batch with that id.")

SPELLINGS = tuple(sorted({*POST_ROUTES, *(path.removeprefix("/v1") for path in ENDPOINTS)}))  # Azure's have no /v1

Window = Annotated[str, about(f"It is {A_WINDOW}.", extra_json_schema={"pattern": f"^{WINDOW.pattern}$"})]
Labels = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class BatchRequest(Body):
    """An uploaded file of requests to run, and by when."""

    input_file_id: str
    endpoint: Literal[SPELLINGS]  # type: ignore[valid-type]
    completion_window: Window = "24h"
    metadata: Annotated[Labels, Meta(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None


class BatchErrors(ApiObject, tag="list"):
    data: list[Problem]


class RequestCounts(Response):
    total: Count
    completed: Count
    failed: Count


class BatchUsage(Response):
    input_tokens: Count
    input_tokens_details: CachedTokens
    output_tokens: Count
    output_tokens_details: ReasoningTokens
    total_tokens: Count


class BatchObject(ApiObject, tag="batch"):
    """A batch, with its progress and its result files."""

    id: str
    status: BatchStatus
    endpoint: Literal[tuple(ENDPOINTS)]  # type: ignore[valid-type]
    model: str | None
    completion_window: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchErrors | None
    request_counts: RequestCounts
    usage: BatchUsage | None
    metadata: Labels | None
    created_at: UnixTime
    expires_at: UnixTime
    in_progress_at: UnixTime | None
    finalizing_at: UnixTime | None
    cancelling_at: UnixTime | None
    completed_at: UnixTime | None
    failed_at: UnixTime | None
    cancelled_at: UnixTime | None
    expired_at: UnixTime | None


class BatchList(APIView):
    """Lists the caller's batches, and creates one."""

    def get(self, request: Request) -> HttpResponse:
        limit = page_limit(request)
        page = list(after_cursor(request, caller(request).batches.all(), "batches")[: limit + 1])
        Batch.tally(page[:limit])
        return page_response([batch_object(batch) for batch in page[:limit]], has_more=len(page) > limit)

    def post(self, request: Request) -> HttpResponse:
        body = read_fields(BatchRequest, read_body(request.body))
        batch = Batch(
            key=caller(request),
            input_file_id=body.input_file_id,
            endpoint=find_endpoint(body.endpoint, ENDPOINTS) or body.endpoint,
            completion_window=body.completion_window,
            metadata=body.metadata or None,
            output_life_seconds=body.output_expires_after.seconds if body.output_expires_after else None,
        )
        batch.submit(_window(batch.completion_window))
        return json_response(batch_object(batch))


class BatchDetail(APIView):
    """Returns one batch."""

    def get(self, request: Request, batch_id: str) -> HttpResponse:
        return json_response(batch_object(_find(request, batch_id)))


class BatchCancel(APIView):
    """Cancels a batch. Its finished rows are kept."""

    def post(self, request: Request, batch_id: str) -> HttpResponse:
        _find(request, batch_id).cancel()
        if (batch := _find(request, batch_id)).cancelling_at is None:
            raise ApiError(Failure(409, "batch_finished", f"The batch is {batch.status}, and can't be cancelled."))
        return json_response(batch_object(batch))


def batch_object(batch: Batch) -> BatchObject:
    usage = BatchUsage(
        input_tokens=batch.prompt_tokens,
        input_tokens_details=CachedTokens(batch.cached_tokens),
        output_tokens=batch.completion_tokens,
        output_tokens_details=ReasoningTokens(batch.reasoning_tokens),
        total_tokens=batch.prompt_tokens + batch.completion_tokens,
    )
    return BatchObject.from_row(
        batch,
        model=batch.model_name or None,
        errors=batch.errors and BatchErrors(batch.errors),
        request_counts=RequestCounts(batch.total, batch.completed, batch.unanswered),
        usage=usage if batch.finished else None,
        **{f"{end}_at": batch.finished_at if batch.status == end else None for end in ENDINGS},
    )


def _find(request: Request, batch_id: str) -> Batch:
    if batch := caller(request).batches.filter(pk=batch_id).first():
        Batch.tally([batch])
        return batch
    raise ApiError(NO_SUCH_BATCH)


def _window(given: str) -> timedelta:
    found = WINDOW.fullmatch(given)
    if not found or (window := timedelta(seconds=int(found[1]) * UNIT_SECONDS[found[2]])) > LONGEST_WINDOW:
        raise InvalidRequest(f"completion_window must be {A_WINDOW}.", "completion_window")
    return window
