"""Retries a batch: makes a new batch of the rows that got no answer."""

import io
from collections.abc import Iterator
from tempfile import TemporaryFile

import msgspec

from inference_site.batches.models import Batch
from inference_site.common.errors import ApiError, Failure
from inference_site.files import store
from inference_site.files.models import File, Purpose
from inference_site.jobs.limits import check_budget
from inference_site.jobs.models import Status
from inference_site.storage.blobs import storage_errors

NOTHING = Failure(409, "nothing_to_retry", "This batch has no failed row whose body is still stored.")


def written_lines(file: File) -> Iterator[tuple[int, str]]:
    """Yields each line of an input file as it was written, with the number that its row has."""
    with file.open() as stream:
        yield from enumerate(io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace"), start=1)


def retry(batch: Batch) -> tuple[Batch, int]:
    """Submits a batch of the unanswered rows, and returns it with their number. Raises `ApiError`."""
    batch.key.require_inference()
    check_budget(batch.key)
    with storage_errors(), TemporaryFile() as content:
        if not (count := sum(bool(content.write(line + b"\n")) for line in _unanswered(batch))):
            raise ApiError(NOTHING)
        file = store.draft(content, batch.key_id, Purpose.BATCH, f"{batch.id}_retry.jsonl")
    file.publish(None)
    same = {name: getattr(batch, name) for name in ("key", "endpoint", "completion_window", "output_life_seconds")}
    again = Batch(input_file_id=file.pk, metadata={"retry_of": batch.pk}, **same)
    again.submit(batch.expires_at - batch.created_at)
    return again, count


def _unanswered(batch: Batch) -> Iterator[bytes]:
    """Yields a line for each unanswered row.

    They come from the input file while it is kept, since a row that was refused or wasn't to be stored has no body.
    """
    rows = batch.requests.exclude(status=Status.COMPLETED)
    if file := batch.kept_file(batch.input_file_id):
        wanted = set(rows.values_list("line", flat=True))
        yield from (text.rstrip("\n").encode() for number, text in written_lines(file) if number in wanted)
        return
    last, route = 0, {"method": "POST", "url": batch.endpoint}
    while page := list(rows.filter(line__gt=last).order_by("line").values_list("line", "custom_id", "body")[:50]):
        for _, custom_id, body in page:
            if body is not None:
                yield msgspec.json.encode({"custom_id": custom_id, **route, "body": body})
        last = page[-1][0] or 0
