"""Ends a batch: stops the rows that are left, and writes one line for every row, in the order of the input."""

import re
from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate
from tempfile import TemporaryFile
from typing import IO, Any

from django.db.models import F
from django.db.models.functions import Coalesce, Length

from inference_site.batches.models import Batch, BatchStatus
from inference_site.files import store
from inference_site.files.models import File, Purpose
from inference_site.jobs.models import Request, Status
from inference_site.protocols.rendering import json_line
from inference_site.protocols.table import PROTOCOLS
from inference_site.storage.blobs import storage_errors

STEP_ROWS = 500
STEP_TOKENS = 20_000  # with their logprobs, a few tens of megabytes
POOLED_BYTES_PER_TOKEN = 256  # so that a page has about 5 MB of vectors
SIZE = F("prompt_tokens") + F("completion_tokens") + Coalesce(Length("pooled"), 0) / POOLED_BYTES_PER_TOKEN
LINE_IN_ID = re.compile(rb'{"id": ?"\w+_(\d{10})"')
NEVER_RAN = {
    BatchStatus.CANCELLED: ("batch_cancelled", "The batch was cancelled before this request was answered."),
    BatchStatus.EXPIRED: ("batch_expired", "The batch's completion window ended before this request was answered."),
    BatchStatus.FAILED: ("batch_failed", "The batch failed before this request was answered."),
    BatchStatus.COMPLETED: ("request_cancelled", "This request was cancelled before it was answered."),
}


def stop_rows(batch: Batch) -> None:
    """Cancels the queued rows, and asks workers to stop the running ones, which they see at their next heartbeat."""
    batch.requests.queued().end(Status.CANCELLED)
    batch.requests.running().filter(cancel_requested=False).update(cancel_requested=True)


def write_results(batch: Batch) -> Iterator[None]:
    """Writes the output and error files and ends the batch, yielding between steps. Every row must have ended."""
    outcome = batch.outcome()
    with storage_errors(), TemporaryFile() as output, TemporaryFile() as errors:
        for page in row_pages(batch):
            for row in page:
                line = json_line(_result(batch, row, outcome))
                (output if row.status == Status.COMPLETED else errors).write(line + b"\n")
            yield
        drafts = _draft(batch, output, "output"), _draft(batch, errors, "error")
    if not batch.finish(outcome, *drafts):
        File.objects.filter(pk__in=[file.pk for file in drafts if file]).discard()


def row_pages(batch: Batch) -> Iterator[list[Request]]:
    """Yields the rows in the order of the input, in pages that are bounded in rows and in tokens."""
    last = 0
    while True:
        rest = batch.requests.filter(line__gt=last).order_by("line")
        if not (sizes := list(rest.values_list("line", SIZE)[:STEP_ROWS])):
            return
        fitting = bisect(list(accumulate(tokens for _, tokens in sizes)), STEP_TOKENS)
        last = sizes[max(fitting - 1, 0)][0] or 0
        yield list(rest.filter(line__lte=last).defer("body", "inputs", "ignored_fields"))


def _result(batch: Batch, row: Request, outcome: BatchStatus) -> dict[str, Any]:
    """Returns a row's line of a result file. Its id sorts as the input does, so a client can merge the two files."""
    response = error = None
    if row.status == Status.COMPLETED:
        response = {"status_code": 200, "request_id": row.id, "body": PROTOCOLS[row.kind].render(row)}
    elif row.error:
        response = {"status_code": row.error.status, "request_id": row.id, "body": PROTOCOLS[row.kind].error(row.error)}
    else:
        error = dict(zip(("code", "message"), NEVER_RAN[outcome], strict=True))
    result_id = f"batch_req_{batch.id.removeprefix('batch_')}_{row.line:010}"
    return {"id": result_id, "custom_id": row.custom_id, "response": response, "error": error}


def first_results(batch: Batch, count: int) -> list[bytes]:
    """Returns the lines of results of an ended batch's first rows, without opening its files."""
    rows = batch.requests.filter(erased=False).order_by("line").defer("body", "inputs")[:count]
    return [json_line(_result(batch, row, BatchStatus(batch.status))) for row in rows]


def line_number(result: bytes) -> int:
    """Returns the line of the input that a line of a result file answers."""
    found = LINE_IN_ID.match(result)
    assert found
    return int(found[1])


def _draft(batch: Batch, content: IO[bytes], role: str) -> File | None:
    """Stores a result file as a draft, unless it is empty."""
    if not content.tell():
        return None
    return store.draft(content, batch.key_id, Purpose.BATCH_OUTPUT, f"{batch.id}_{role}.jsonl")
