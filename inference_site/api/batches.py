"""OpenAI's Batches API. Every query starts from the caller's key, so another's id is simply not found."""

import re
from datetime import datetime, timedelta
from typing import Any

from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.views import APIView

from engine.types import InvalidRequest, Validator
from inference_site.api.files import life_seconds
from inference_site.api.http.auth import caller
from inference_site.api.http.pages import after_cursor, page_limit, page_response
from inference_site.api.http.wire import json_response
from inference_site.batches.models import ENDPOINTS, Batch, Stage
from inference_site.common.errors import ApiError, Failure
from inference_site.protocols.body import read_body
from inference_site.protocols.fields import Fields

WINDOW = re.compile(r"([1-9][0-9]{0,6})([smhd])")
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
LONGEST_WINDOW = timedelta(days=30)
MAX_PAIRS, MAX_NAME, MAX_VALUE = 16, 64, 512  # of metadata
ENDINGS = (Stage.COMPLETED, Stage.FAILED, Stage.CANCELLED, Stage.EXPIRED)
NO_SUCH_BATCH = Failure(404, "batch_not_found", "This key has no batch with that id.")

_check = Validator(InvalidRequest)


class BatchList(APIView):
    def get(self, request: Request) -> HttpResponse:
        limit = page_limit(request)
        page = list(after_cursor(request, caller(request).batches.all(), "batches")[: limit + 1])
        Batch.tally(page[:limit])
        return page_response([batch_object(batch) for batch in page[:limit]], has_more=len(page) > limit)

    def post(self, request: Request) -> HttpResponse:
        fields = Fields(read_body(request.body))
        if not isinstance(file_id := fields.take("input_file_id"), str):
            _check.refuse("input_file_id", file_id, "the id of an uploaded file")
        _check.choice("endpoint", endpoint := fields.take("endpoint"), tuple(ENDPOINTS))
        batch = Batch(
            key=caller(request),
            input_file_id=file_id,
            endpoint=endpoint,
            completion_window=fields.take("completion_window", "24h"),
            metadata=_metadata(fields.mapping("metadata")),
            output_life_seconds=life_seconds("output_expires_after", fields.mapping("output_expires_after")),
        )
        batch.expires_at = batch.created_at + _window(batch.completion_window)
        batch.submit()
        return json_response(batch_object(batch))


class BatchDetail(APIView):
    def get(self, request: Request, batch_id: str) -> HttpResponse:
        Batch.tally([batch := _find(request, batch_id)])
        return json_response(batch_object(batch))


class BatchCancel(APIView):
    def post(self, request: Request, batch_id: str) -> HttpResponse:
        _find(request, batch_id).cancel()
        if (batch := _find(request, batch_id)).cancelling_at is None:
            raise ApiError(Failure(409, "batch_finished", f"The batch is {batch.status}, and can't be cancelled."))
        Batch.tally([batch])
        return json_response(batch_object(batch))


def batch_object(batch: Batch) -> dict[str, Any]:
    moments = ("created_at", "expires_at", "in_progress_at", "finalizing_at", "cancelling_at")
    usage = {
        "input_tokens": batch.prompt_tokens,
        "input_tokens_details": {"cached_tokens": batch.cached_tokens},
        "output_tokens": batch.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
        "total_tokens": batch.prompt_tokens + batch.completion_tokens,
    }
    return {
        "id": batch.id,
        "object": "batch",
        "status": batch.status,
        "endpoint": batch.endpoint,
        "model": batch.model_name or None,
        "completion_window": batch.completion_window,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": usage if batch.finished else None,
        "metadata": batch.metadata,
        **{name: _seconds(getattr(batch, name)) for name in moments},
        **{f"{end}_at": _seconds(batch.finished_at) if batch.status == end else None for end in ENDINGS},
    }


def _find(request: Request, batch_id: str) -> Batch:
    if batch := caller(request).batches.filter(pk=batch_id).first():
        return batch
    raise ApiError(NO_SUCH_BATCH)


def _window(given: Any) -> timedelta:
    found = WINDOW.fullmatch(given) if isinstance(given, str) else None
    if not found or (window := timedelta(seconds=int(found[1]) * UNIT_SECONDS[found[2]])) > LONGEST_WINDOW:
        _check.refuse(
            "completion_window", given, f'a time such as "90m", "24h" or "7d", up to {LONGEST_WINDOW.days} days'
        )
    return window


def _metadata(given: dict[str, Any]) -> dict[str, str] | None:
    if len(given) > MAX_PAIRS or not all(
        len(name) <= MAX_NAME and isinstance(value, str) and len(value) <= MAX_VALUE for name, value in given.items()
    ):
        limits = f"{MAX_PAIRS} names of up to {MAX_NAME} characters, each with a string of up to {MAX_VALUE}"
        raise InvalidRequest(f"metadata has at most {limits}.", "metadata")
    return given or None


def _seconds(moment: datetime | None) -> int | None:
    return int(moment.timestamp()) if moment else None
