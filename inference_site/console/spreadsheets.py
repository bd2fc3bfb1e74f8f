"""Runs a spreadsheet's question as a batch, and puts the results back into its table."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import PurePath
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import IO, Any

from django import forms
from django.db import transaction

from inference_site.batches.models import Batch
from inference_site.batches.results import first_results
from inference_site.batches.retry import GONE, merged_results, tries
from inference_site.common.errors import ApiError, Failure
from inference_site.console.models import Spreadsheet
from inference_site.console.transcript import visible
from inference_site.files import store
from inference_site.files.models import File, Purpose
from inference_site.jobs.dispatch import BROKEN, choose_target, find_name
from inference_site.registry.names import served_names
from inference_site.storage.blobs import storage_errors
from inference_site.tables import outputs, prompts
from inference_site.tables.job import ENDPOINT, Question, TableJob
from inference_site.tables.layout import Layout, open_table, survey
from inference_site.tables.values import Row, TableError, TableFile, Value

PREVIEWED = 5
SHOWN_COLUMNS = 30
WINDOW = timedelta(days=7)
AFTER_WINDOW = timedelta(days=1)  # for which the table is kept at least, so that its answers can be put into it
NO_CONTENT = Failure(
    409,
    "not_stored",
    "Your key stores no content, and the console would have to keep the table. The batch command needs no such copy.",
)
STARTED = Failure(409, "already_started", "All its rows have been started already, so nothing was run again.")
OUTPUTS_EXAMPLE = "Mood: happy, neutral, angry\nUrgent: yes/no\nSummary: text"


class QuestionForm(forms.Form):
    """What to ask about each row of a table, and of which model."""

    model = forms.ChoiceField()
    max_tokens = forms.IntegerField(label="Most tokens in an answer", required=False, min_value=1, max_value=2**24)
    prompt = forms.CharField(max_length=prompts.MAX_PROMPT, strip=False, widget=forms.Textarea({"rows": 5}))
    outputs = forms.CharField(
        label="Output columns",
        required=False,
        max_length=outputs.MAX_CHARACTERS,
        widget=forms.Textarea({"rows": 4, "placeholder": OUTPUTS_EXAMPLE}),
    )

    def __init__(self, sheet: Spreadsheet, data: Any = None) -> None:
        asked = sheet.question
        super().__init__(data, initial=asked and {name: getattr(asked, name) for name in asked.__struct_fields__})
        self.fields["model"].choices = [(name, name) for name in _chat_names()]  # type: ignore[attr-defined]

    @property
    def question(self) -> Question:
        return Question(**self.cleaned_data | {"prompt": self.cleaned_data["prompt"].replace("\r\n", "\n")})


def read_layout(file: File, sheet: str = "") -> Layout:
    """Reads an uploaded table through. Raises `ApiError`."""
    if not (file.store and file.key.stores_content):
        raise ApiError(NO_CONTENT)
    with _opened(file, sheet) as table:
        layout = survey(table)
    if len(layout.sheets) < 2:  # otherwise another sheet may be the one that is meant
        layout.require_rows(layout.header())
    return layout


def run(sheet: Spreadsheet, question: Question, *, preview: bool) -> None:
    """Submits a batch of the first few rows, or of all. Raises `ApiError`."""
    key, job = sheet.key, TableJob(sheet.layout, question)
    key.require_inference()
    if not key.stores_content:
        raise ApiError(NO_CONTENT)
    if choose_target(find_name(question.model, key)).is_broken:
        raise ApiError(BROKEN)
    with _opened(sheet.file, sheet.layout.sheet) as table, TemporaryFile() as content:
        job.write_requests(table, content, PREVIEWED if preview else None)
        file = store.draft(content, key.pk, Purpose.BATCH, f"{sheet.file.filename[:200]}{' (preview)' * preview}.jsonl")
    batch = Batch(key=key, input_file_id=file.pk, endpoint=ENDPOINT, completion_window=f"{WINDOW.days}d")
    with transaction.atomic():
        file.publish(None)
        batch.submit(WINDOW)
        draft = Spreadsheet.objects.filter(pk=sheet.pk, batch=None)
        if not draft.update(question=question, layout=sheet.layout, **{"preview" if preview else "batch": batch}):
            raise ApiError(STARTED)
        if not preview:
            keep_for(sheet, batch)
    if sheet.preview:
        sheet.preview.cancel()


def keep_for(sheet: Spreadsheet, batch: Batch) -> None:
    """Keeps the table for as long as this batch of it may run."""
    if sheet.file.kept_until < (until := batch.expires_at + AFTER_WINDOW):
        File.objects.filter(pk=sheet.file_id, listed=True).update(expires_at=until)


def write_answered(sheet: Spreadsheet, target: IO[bytes]) -> str:
    """Writes the table with the answers of its batch and its retries, and returns a name for it. Raises `ApiError`."""
    assert sheet.batch is not None
    with _opened(sheet.file, sheet.layout.sheet) as table:
        results = merged_results(tries(sheet.batch), with_errors=True)
        TableJob(sheet.layout, sheet.question).write_table(table, results, target)
    name = PurePath(sheet.file.filename)
    return f"{name.stem}-answers{name.suffix}"


def sample(sheet: Spreadsheet, chain: list[Batch]) -> dict[str, Any]:
    """Returns the first rows for a page, each with the cells that these batches have added to it."""
    layout, job = sheet.layout, TableJob(sheet.layout, sheet.question) if sheet.question else None
    header = job.header if job else layout.header()
    rows = [row for row in layout.top if row.number > header.number][:PREVIEWED]
    width = min(header.extent, SHOWN_COLUMNS)
    added = _first_answers(job, chain, len(rows)) if job and chain and chain[-1].finished else {}
    return {
        "header": header,
        "count": layout.rows_under(header),
        "places": [f"{{{' '.join(cell.split())}}}" for cell in header.cells if cell and cell.strip()],
        "names": _cells(header, width),
        "headings": job.headings if job and added else [],
        "rows": [(row.number, _cells(row, width), added.get(row.number, [])) for row in rows],
        "message": _message(job, rows[0]) if job and rows else "",
    }


def _first_answers(job: TableJob, chain: list[Batch], count: int) -> dict[int, list[str]]:
    """Reads them from the rows, since a result file is checked whole before its first line can be read."""
    added = {}
    for batch in chain:
        for line in first_results(batch, count):
            number, values = job.new_cells(line)
            added[number] = list(map(_as_text, values))
    return added


def _message(job: TableJob, row: Row) -> str:
    try:
        return visible(job.message(row))
    except TableError as error:
        return str(error)


def _cells(row: Row, width: int) -> list[str]:
    return [_as_text(row.cells[column] if column < len(row.cells) else None) for column in range(width)]


def _as_text(value: Value) -> str:
    return "" if value is None else str(value).upper() if isinstance(value, bool) else visible(str(value))


def _chat_names() -> list[str]:
    """Returns the names of models and aliases, but for those that are known not to generate text."""
    infos = {one.name: one.target and one.target.model.known_info() for one in served_names().values()}
    return [name for name, info in infos.items() if not info or info.task == "generate"]


@contextmanager
def _opened(file: File, sheet: str) -> Iterator[TableFile]:
    """Opens a local copy of a stored table, since its readers go back and forth."""
    if not File.objects.owned_by(file.key_id).filter(pk=file.pk).exists():
        raise ApiError(GONE)
    with storage_errors(), TemporaryFile() as copy:
        with file.open() as stream:
            copyfileobj(stream, copy)
        yield open_table(copy, sheet)
