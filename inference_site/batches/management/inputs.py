"""The two inputs of the `batch` command: a file of requests, and a table that it makes one from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import IO, Any

from django.conf import settings
from django.core.management import CommandError, CommandParser

from inference_site.batches.lines import Line, main_endpoint, read_lines
from inference_site.protocols.table import ENDPOINTS
from inference_site.tables.job import Question, TableJob
from inference_site.tables.layout import open_table, survey
from inference_site.tables.outputs import MAX_CHARACTERS

WORKBOOKS = (".xlsx", ".xlsm")
TEXTS = (".csv", ".tsv")
TABLE_FLAGS = ("model", "prompt", "schema", "sheet", "max_tokens")


class Input:
    """A file of requests, whose results are saved as they are."""

    description = ""
    incomplete = 0  # how many rows `write_output` found to have no whole answer

    def __init__(self, requests: Path) -> None:
        self.requests = requests

    def check_model(self, served: Callable[[], list[str]]) -> None:
        """Does nothing, since each line names a model of its own."""

    def write_output(self, results: Iterable[bytes], target: IO[bytes]) -> None:
        target.writelines(results)


class TableInput(Input):
    """A table, whose requests it writes to a file, and whose results become new columns."""

    def __init__(self, file: IO[bytes], sheet: str, question: Question, requests: Path) -> None:
        super().__init__(requests)
        self._table, self._model = open_table(file, sheet), question.model
        self._job = job = TableJob(survey(self._table), question)
        self.description = (
            f"{job.rows} rows under the header in row {job.header.number}, read as {self._table.description}."
        )
        with requests.open("wb") as target:
            job.write_requests(self._table, target)

    @property
    def is_workbook(self) -> bool:
        return bool(self._table.sheets)

    def check_model(self, served: Callable[[], list[str]]) -> None:
        if self._model not in (names := served()):
            raise CommandError(
                f"This key can use no model named {self._model}. It can use: {', '.join(names) or 'none'}."
            )

    def write_output(self, results: Iterable[bytes], target: IO[bytes]) -> None:
        self._job.write_table(self._table, results, target)
        self.incomplete = self._job.incomplete


def add_table_arguments(parser: CommandParser) -> None:
    group = parser.add_argument_group("for a CSV file or an Excel workbook")
    group.add_argument("--model", help="the model or alias that answers")
    group.add_argument("--prompt", help="what to ask about each row, with a column's name in braces for its cell")
    group.add_argument("--schema", type=Path, help="a file with the output columns, as a JSON schema or one a line")
    group.add_argument("--sheet", help="of a workbook (default: its first that looks like a table)")
    group.add_argument("--max-tokens", type=int, help="of an answer (default: the model's)")


@contextmanager
def opened_input(path: Path, output: Path, folder: Path, options: dict[str, Any]) -> Iterator[Input]:
    """Checks the input, and gives it as what the flags say it is. It may keep files in `folder`."""
    if not path.is_file():
        raise CommandError(f"{path} isn't a file.")
    if path.stat().st_size > settings.MAX_FILE_BYTES:  # the service would hang up in the middle of the upload
        raise CommandError(f"{path} is over INFERENCE_MAX_FILE_BYTES, {settings.MAX_FILE_BYTES}. Split it.")
    if all(options[name] is None for name in TABLE_FLAGS) and path.suffix.lower() not in (*WORKBOOKS, *TEXTS, ".xls"):
        endpoint_of(path)
        yield Input(path)
        return
    with TemporaryFile() as copy:  # the table may be edited while its batch runs
        with path.open("rb") as file:
            copyfileobj(file, copy)
        table = TableInput(copy, options["sheet"] or "", _question(options), folder / f"{path.name[:200]}.jsonl")
        if output.suffix.lower() in (TEXTS if table.is_workbook else (*WORKBOOKS, ".xls")):
            kind = "a workbook" if table.is_workbook else "text, such as CSV"
            raise CommandError(f"The output has the input's format, which is {kind}, so it can't be {output.name}.")
        yield table


def endpoint_of(path: Path) -> str:
    """Returns a file's endpoint, or fails if its first line is bad. The service checks the other lines."""
    with path.open("rb") as file:
        first = next(read_lines(file, tuple(ENDPOINTS)))
    if not isinstance(first, Line):
        raise CommandError(first.message)
    with path.open("rb") as file:
        return main_endpoint(file, tuple(ENDPOINTS)) or first.url


def _question(options: dict[str, Any]) -> Question:
    if not (options["model"] and options["prompt"]):
        raise CommandError('A table needs --model and --prompt, as in --prompt "Is this urgent? {Text}".')
    if options["max_tokens"] is not None and options["max_tokens"] < 1:
        raise CommandError("--max-tokens must be at least 1.")
    outputs = _read_schema(options["schema"]) if options["schema"] else ""
    return Question(model=options["model"], prompt=options["prompt"], outputs=outputs, max_tokens=options["max_tokens"])


def _read_schema(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeError:
        raise CommandError(f"{path} isn't UTF-8 text. Save it as that.") from None
    if not text.strip():
        raise CommandError(f"{path} is empty. Leave --schema out for one column of free text.")
    return text
