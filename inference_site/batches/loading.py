"""Turns a batch's file into its rows: one pass checks every line, and a second stores them a few at a time.

A batch processor that takes over from another carries on after the rows that are stored.
"""

import time
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from itertools import islice

import msgspec
from django.utils import timezone

from engine.types import InvalidRequest
from inference_site.batches.lines import Line, Problem, read_lines
from inference_site.batches.models import Batch
from inference_site.batches.trial import DELETED, TOKEN_IDS
from inference_site.common.errors import NO_STORAGE, ApiError, Failure
from inference_site.files.models import File
from inference_site.jobs.dispatch import choose_target, find_name
from inference_site.jobs.models import Request, Status
from inference_site.jobs.replay import copy_of, lend_media, obstacle
from inference_site.media.models import Link
from inference_site.protocols.base import ParsedRequest
from inference_site.protocols.reading.intake import Intake
from inference_site.protocols.table import ENDPOINTS, PROTOCOLS

MAX_PROBLEMS = 100
STEP_ROWS = 250
STEP_BYTES = 4 * 2**20
STEP_SECONDS = 0.25
MODEL_NAMES = 64  # how many lookups are cached


def load(batch: Batch) -> Iterator[None]:
    """Checks a batch's file and stores its rows, yielding between steps.

    A failure that may pass is raised, and so is tried again, until the batch is cancelled or expires.
    """
    try:
        yield from _check_and_store(batch)
    except Exception as error:
        if isinstance(error, ApiError) and error.failure.code == File.LOST_CODE:
            batch.reject([Problem(File.LOST_CODE, error.failure.message, param="input_file_id")])
            return
        if batch.cancelling_at or batch.expires_at <= timezone.now():
            message = f"The file {batch.input_file_id} couldn't be read before the batch ended. The log says why."
            batch.reject([Problem("file_unreadable", message, param="input_file_id")])
        raise


def _check_and_store(batch: Batch) -> Iterator[None]:
    problems: list[Problem] = []
    for count, item in enumerate(_lines(batch), start=1):
        if isinstance(item, Problem):
            problems.append(item)
        if len(problems) == MAX_PROBLEMS:
            break
        if count % STEP_ROWS == 0:
            yield
    if problems:
        _source(batch).open().close()  # the lines aren't to blame if the file changed while it was read
        batch.reject(problems)
    else:
        yield from (_TrialLoader if batch.trial else _Loader)(batch).run()


def _source(batch: Batch) -> File:
    assert batch.source is not None
    return batch.source


def _lines(batch: Batch) -> Iterator[Line | Problem]:
    with _source(batch).open() as stream:
        yield from read_lines(stream, (batch.endpoint,))


class _Loader:
    """Parses the lines of a checked file, stores them as requests, and then starts the batch."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._protocol = ENDPOINTS[batch.endpoint]
        self._find_name = lru_cache(MODEL_NAMES)(find_name)

    def run(self) -> Iterator[None]:
        lines = islice(_lines(self._batch), self._batch.total, None)
        while True:
            links: dict[str, list[Link]] = {}
            try:
                if not (rows := self._next_rows(lines, links)):
                    break
                if not self._batch.add(rows, {row.id: links[row.id] for row in rows if row.has_media}):
                    return
            finally:
                Link.objects.held([link for some in links.values() for link in some]).release()
            yield
        self._batch.start()

    def _next_rows(self, lines: Iterator[Line | Problem], links: dict[str, list[Link]]) -> list[Request]:
        """Returns the unsaved rows of one step, and adds the held links to their media to `links`, by row."""
        rows, size, deadline = [], 0, time.monotonic() + STEP_SECONDS
        for line in islice(lines, STEP_ROWS):
            if isinstance(line, Problem):  # the storage gave other bytes than in the first pass
                raise ApiError(_source(self._batch).lost)
            rows.append(row := self._make_row(line, links))
            if row.error:
                row.status, row.finished_at = Status.FAILED, timezone.now()
            if (size := size + self._size(line, row)) > STEP_BYTES or time.monotonic() > deadline:
                break
        return rows

    def _make_row(self, line: Line, links: dict[str, list[Link]]) -> Request:
        intake, row = Intake(self._batch.key_id, self._find_name), self._new_row(line)
        links[row.id] = intake.links
        self._fill(row, line, intake)
        return row

    def _size(self, line: Line, row: Request) -> int:
        return len(line.body)

    def _new_row(self, line: Line) -> Request:
        protocol = self._protocol
        row = Request(id=protocol.new_id(), kind=protocol.kind, key_id=self._batch.key_id, background=True)
        return self._placed(row, line)

    def _placed(self, row: Request, line: Line) -> Request:
        """Gives a row its place in the batch. Rows start in the file's order."""
        row.batch_id, row.line, row.custom_id = self._batch.pk, line.number, line.custom_id
        row.queued_at = self._batch.created_at + timedelta(microseconds=line.number)
        return row

    def _fill(self, row: Request, line: Line, intake: Intake) -> None:
        """Parses a line's body into its row. A body that would be refused as a single request fails the row."""
        try:
            self._accept(row, intake.read(line.body, self._protocol))
        except InvalidRequest as error:
            row.error = Failure.of(error)
        except ApiError as error:
            if error.failure == NO_STORAGE:
                raise
            row.error = error.failure

    def _accept(self, row: Request, parsed: ParsedRequest) -> None:
        row.body, row.spec, row.store = parsed.body, parsed.spec, parsed.store
        row.ignored_fields, row.priority = parsed.ignored_fields, parsed.priority
        if parsed.stream:
            raise InvalidRequest("A row of a batch can't be streamed. Leave stream out.", "stream")
        served = self._find_name(parsed.model_name)
        row.route(served, choose_target(served, parsed.spec))
        row.has_media = bool(parsed.spec.media)


class _TrialLoader(_Loader):
    """Stores, for each line, a copy of the request that its `custom_id` names, for the trial's candidate."""

    def _make_row(self, line: Line, links: dict[str, list[Link]]) -> Request:
        try:
            return self._placed(self._copy(line.custom_id, links), line)
        except ApiError as error:
            row = self._new_row(line)
            row.error = error.failure
            return row

    def _size(self, line: Line, row: Request) -> int:
        return len(msgspec.json.encode(row.body))

    def _copy(self, request_id: str, links: dict[str, list[Link]]) -> Request:
        key, candidate = self._batch.key, self._batch.trial.candidate
        original = Request.objects.filter(pk=request_id, store=True).defer("output", "pooled").first()
        if original is None or obstacle(original):
            raise ApiError(DELETED)
        target = choose_target(served := self._find_name(candidate), original.spec)
        is_same_checkpoint = original.model and original.model.source == target.model.source
        if original.spec.depends_on_tokenizer and not is_same_checkpoint:
            raise ApiError(TOKEN_IDS)
        row = copy_of(original, PROTOCOLS[original.kind].new_id(), candidate, key)
        row.route(served, target)
        links[row.id] = lend_media(original, key)
        return row
