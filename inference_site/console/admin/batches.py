"""The console's pages for batches. A batch's file is uploaded through `/v1/files`, by the page's script."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from itertools import islice
from typing import Any

from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.defaultfilters import pluralize
from django.urls import URLPattern
from django.utils import timezone

from inference_site.accounts.console_keys import own_key
from inference_site.batches.lines import main_endpoint
from inference_site.batches.models import NO_INPUT, Batch, BatchStatus
from inference_site.batches.retry import GONE, merged_results, retry, tries
from inference_site.common.errors import ApiError
from inference_site.console.admin.base import ReadOnlyAdmin
from inference_site.console.pages import attachment, get_readable, may_read, page, paged, record
from inference_site.files.models import File
from inference_site.jobs.models import Status
from inference_site.protocols.openai import chat
from inference_site.protocols.table import ENDPOINTS
from inference_site.registry.models import ServedModel

WINDOW_DAYS = 7
FAILED_ROWS = 20
CHUNK_LINES = 20


@admin.register(Batch)
class BatchAdmin(ReadOnlyAdmin):
    """Lists, shows, starts, cancels and retries batches, and downloads their files."""

    def routes(self) -> list[URLPattern]:
        return [
            self.route("start/", self.start, "add", "POST"),
            self.route("<slug:pk>/cancel/", self.cancel, "change", "POST"),
            self.route("<slug:pk>/retry/", self.retry, "add", "POST"),
            self.route("<slug:pk>/<slug:role>.jsonl", self.download, "view"),
        ]

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def list_page(self, request: HttpRequest) -> HttpResponse:
        batches = paged(request, Batch.objects.select_related("key", "retry").order_by("-created_at"))
        Batch.tally(batches)
        names = dict(
            File.objects.filter(pk__in=[batch.input_file_id for batch in batches]).values_list("pk", "filename")
        )
        rows = [(batch, names.get(batch.input_file_id), seconds_left(batch)) for batch in batches]
        model = ServedModel.enabled_names().first() or "my-model"
        body = chat.PROTOCOL.example | {"model": model}
        example = json.dumps({"custom_id": "row-1", "method": "POST", "url": chat.PROTOCOL.path, "body": body})
        limits = {"most_bytes": settings.MAX_FILE_BYTES, "most_rows": settings.MAX_BATCH_ROWS}
        return page(request, "batches", "Batches", batches=batches, rows=rows, example=example, **limits)

    def detail_page(self, request: HttpRequest, batch: Batch) -> HttpResponse:
        if batch.trial:
            return redirect("admin:console_trialbatch_change", batch.pk)
        Batch.tally([batch, *(chain := tries(batch))])
        answered = sum(one.completed for one in chain)
        failed = batch.requests.filter(status=Status.FAILED).order_by("line").only("line", "custom_id", "error")
        context = {
            "batch": batch,
            "left": seconds_left(batch),
            "tries": chain if len(chain) > 1 else [],
            "answered": answered,
            "to_retry": chain[0].total - answered if batch == chain[-1] and batch.finished else 0,
            "is_live": not chain[-1].finished,
            "failed": failed[:FAILED_ROWS] if batch.failed else [],
            "file": File.objects.named(batch.input_file_id),
            "readable": (readable := may_read(request, batch)),
            "metadata": list((batch.metadata or {}).items()) if readable and not batch.retry_of_id else [],
        }
        return page(request, "batch", "Batch", opts=self.opts, original=batch, **context)

    def start(self, request: HttpRequest) -> HttpResponse:
        """Starts a batch of an uploaded file, on the endpoint that its lines name."""
        key = own_key(request.user)
        if (file := File.objects.owned_by(key.pk).named(request.POST.get("file_id", ""))) is None:
            raise ApiError(NO_INPUT)
        with file.open() as stream:
            endpoint = main_endpoint(stream, tuple(ENDPOINTS)) or next(iter(ENDPOINTS))
        batch = Batch(key=key, input_file_id=file.pk, endpoint=endpoint, completion_window=f"{WINDOW_DAYS}d")
        batch.submit(timedelta(days=WINDOW_DAYS))
        record(request.user, batch, "Uploaded.", ADDITION)
        return self.to_page(batch)

    def cancel(self, request: HttpRequest, pk: str) -> HttpResponse:
        if (batch := get_object_or_404(Batch, pk=pk)).cancellable:
            batch.cancel()
            record(request.user, batch, "Cancelled.")
        return self.to_page(batch)

    def retry(self, request: HttpRequest, pk: str) -> HttpResponse:
        """Starts a new batch of the rows that got no answer."""
        batch = get_object_or_404(Batch, pk=pk, finished_at__isnull=False)
        again, count = retry(batch)
        record(request.user, batch, f"Retried {count:,} row{pluralize(count)}, as {again.pk}.")
        if (missing := batch.unanswered - count) > 0:
            messages.warning(request, f"{missing:,} of the unanswered rows are left out: they are no longer stored.")
        return self.to_page(again)

    def download(self, request: HttpRequest, pk: str, role: str) -> HttpResponseBase:
        """Downloads a batch's "input", "output" or "errors" file, or "all" the answers of it and its retries."""
        batch = get_readable(request, Batch, pk)
        if role == "all" and batch.store:  # otherwise each file is handed over once, by itself
            chunks, name = _chunks(merged_results(chain := tries(batch))), f"{chain[0].pk}_all.jsonl"
            return StreamingHttpResponse(chunks, content_type="application/jsonl", headers=attachment(name))
        ids = {"input": batch.input_file_id, "output": batch.output_file_id, "errors": batch.error_file_id}
        if (file := batch.kept_file(ids.get(role))) is None:
            raise ApiError(GONE)
        response = file.download()
        response["Content-Disposition"] = attachment(f"{batch.pk}_{role}.jsonl")["Content-Disposition"]
        return response


async def _chunks(lines: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(b"".join, islice(lines, CHUNK_LINES)):
        yield chunk


def seconds_left(batch: Batch) -> float | None:
    """Estimates how long a batch still needs, from its pace so far. Returns None unless its rows are running."""
    if batch.status != BatchStatus.IN_PROGRESS or not (batch.completed and batch.running and batch.in_progress_at):
        return None
    pace = (timezone.now() - batch.in_progress_at).total_seconds() / batch.completed
    return max(pace * batch.left, 1)
