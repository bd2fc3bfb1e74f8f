"""Retries a batch, as a new batch of the rows that got no answer, and puts the results of its tries together.

A batch is retried at most once, and it is the retry that can be retried again. A row has one line number in all tries.
"""

import heapq
import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from tempfile import TemporaryFile
from typing import IO

import msgspec
from django.db import IntegrityError, transaction

from inference_site.batches.models import Batch
from inference_site.batches.results import line_number
from inference_site.common.errors import ApiError, Failure
from inference_site.files import store
from inference_site.files.models import File, Purpose
from inference_site.jobs.limits import check_budget
from inference_site.jobs.models import Status
from inference_site.storage.blobs import storage_errors

NOTHING = Failure(409, "nothing_to_retry", "This batch has no unanswered row whose body is still stored.")
RETRIED = Failure(409, "already_retried", "This batch has been retried already, so nothing was run again.")
A_TRIAL = Failure(409, "nothing_to_retry", "A trial can't be retried. Start another.")
GONE = Failure(404, "file_not_found", "That file has expired, or was deleted.")


def written_lines(file: File) -> Iterator[tuple[int, str]]:
    """Yields each line of an input file as it was written, with the number that its row has."""
    with file.open() as stream:
        yield from enumerate(io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace"), start=1)


def tries(batch: Batch) -> list[Batch]:
    """Returns the batch that was first submitted and each of its retries, in order. `batch` is any of them."""
    while batch.retry_of:
        batch = batch.retry_of
    found = [batch]
    while later := Batch.objects.filter(retry_of=found[-1]).first():
        found.append(later)
    return found


def retry(batch: Batch) -> tuple[Batch, int]:
    """Submits a batch of the unanswered rows, and returns it with their number. Raises `ApiError`."""
    if batch.trial:
        raise ApiError(A_TRIAL)
    if (chain := tries(batch))[-1] != batch:
        raise ApiError(RETRIED)
    batch.key.require_inference()
    check_budget(batch.key)
    last_run = next((one for one in reversed(chain) if not one.errors), chain[0])  # a refused file ran no row
    with storage_errors(), TemporaryFile() as content:
        count = written = 0
        for number, line in _unanswered(last_run):
            content.write(b"\n" * (number - written - 1) + line + b"\n")  # blank lines keep its number
            count, written = count + 1, number
        if not count:
            raise ApiError(NOTHING)
        first = batch.kept_file(chain[0].input_file_id)
        stem = first.filename.removesuffix(".jsonl")[:200] if first else chain[0].pk
        file = store.draft(content, batch.key_id, Purpose.BATCH, f"{stem}_retry_{len(chain)}.jsonl")
    same = {name: getattr(batch, name) for name in ("key", "endpoint", "completion_window", "output_life_seconds")}
    again = Batch(input_file_id=file.pk, retry_of_id=batch.pk, metadata={"retry_of": batch.pk}, **same)
    try:
        with transaction.atomic():
            file.publish(None)
            again.submit(batch.expires_at - batch.created_at)
    except IntegrityError:
        raise ApiError(RETRIED) from None
    return again, count


def merged_results(chain: Sequence[Batch], *, with_errors: bool = False) -> Iterator[bytes]:
    """Returns each row's last result over a batch's `tries`, in the order of the input, as lines of a result file.

    Raises `ApiError` if a file is gone. Reading the lines makes no query, and holds one line of each file.
    """
    ids = [pk for one in chain for pk in (one.output_file_id, with_errors and one.error_file_id) if pk]
    with ExitStack() as opened:
        streams = []
        for pk in ids:
            if (file := chain[0].kept_file(pk)) is None:
                raise ApiError(GONE)
            streams.append(opened.enter_context(file.open()))
        return _merge(streams, opened.pop_all())


def latest_results(streams: Sequence[IO[bytes]]) -> Iterator[bytes]:
    """Yields each row's last result, in the order of the input, from result files in the order of their tries."""
    for _, results in groupby(heapq.merge(*streams, key=line_number), line_number):
        yield list(results)[-1]  # the merge is stable, so this is the latest try's


def _merge(streams: list[IO[bytes]], opened: ExitStack) -> Iterator[bytes]:
    with opened:
        yield from latest_results(streams)


def _unanswered(batch: Batch) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the line of each unanswered row.

    They come from the input file while it is kept, since a row that was refused or wasn't to be stored has no body.
    """
    rows = batch.requests.exclude(status=Status.COMPLETED)
    if file := batch.kept_file(batch.input_file_id):
        wanted = set(rows.values_list("line", flat=True))
        yield from ((number, text.rstrip("\n").encode()) for number, text in written_lines(file) if number in wanted)
        return
    last, route = 0, {"method": "POST", "url": batch.endpoint}
    while page := list(rows.filter(line__gt=last).order_by("line").values_list("line", "custom_id", "body")[:50]):
        for number, custom_id, body in page:
            if body is not None:
                yield number or 0, msgspec.json.encode({"custom_id": custom_id, **route, "body": body})
        last = page[-1][0] or 0
