"""A table's job: a batch's line for each row, and the table again with each row's result beside it.

A row's line in the batch's file has the row's own number, so results find their rows in any retry.
"""

import json
from collections.abc import Iterable
from itertools import chain, count, islice
from typing import IO, Any

from django.conf import settings
from msgspec import Struct

from inference_site.tables.layout import Layout, fold
from inference_site.tables.outputs import Outputs
from inference_site.tables.prompts import PromptTemplate
from inference_site.tables.values import NewCells, Row, TableError, TableFile, Value

ENDPOINT = "/v1/chat/completions"
ERROR = "Error"
MAX_CELL = 32_767  # Excel's, in UTF-16 units
CUT_OFF = "The answer was cut off at its limit of tokens."
MALFORMED = "The answer doesn't fit the output columns."
SHORTENED = f"The answer was shortened to the {MAX_CELL:,} characters that a cell holds."


class Question(Struct, frozen=True, kw_only=True):
    """What is asked about each row, and of which model."""

    model: str
    prompt: str
    outputs: str = ""  # a list of columns, or a JSON schema
    max_tokens: int | None = None


class TableJob:
    """A question about a table. Raises `TableError` if they don't fit each other."""

    def __init__(self, layout: Layout, question: Question) -> None:
        self._layout, self._question = layout, question
        self._prompt, self._outputs = PromptTemplate(question.prompt, layout), Outputs(question.outputs)
        self.header = self._prompt.header
        self.rows = layout.rows_under(self.header)
        self.headings = _unused([*self._outputs.names, ERROR], self.header)
        self.incomplete = 0  # how many rows `write_table` has given an error

    def message(self, row: Row) -> str:
        """Returns all that the model is told about a row."""
        if self._prompt.length(row) > settings.MAX_TEXT_BYTES:
            raise TableError(
                f"The prompt of row {row.number:,} is over the limit of {settings.MAX_TEXT_BYTES:,} bytes."
            )
        return self._prompt.fill(row) + self._outputs.instruction

    def write_requests(self, table: TableFile, target: IO[bytes], most: int | None = None) -> None:
        """Writes the batch's file, for every row or for the first few. Raises `TableError`."""
        self._layout.require_rows(self.header)
        shared: dict[str, Any] = {"model": self._question.model, "temperature": 0}
        if self._question.max_tokens:
            shared["max_tokens"] = self._question.max_tokens
        if self._outputs.schema:
            shared["structured_outputs"] = {"json": self._outputs.schema, "disable_any_whitespace": True}
        written = 0
        for row in islice((row for row in table.rows() if row.number > self.header.number), most):
            if not table.sheets and row.extent > len(self.header.cells):
                raise TableError(
                    f"Row {row.number:,} has {row.extent} cells, and the header has {len(self.header.cells)}. "
                    "Put quotes around a cell that has the separator in it."
                )
            body = shared | {"messages": [{"role": "user", "content": self.message(row)}]}
            line = {"custom_id": f"row-{row.number}", "method": "POST", "url": ENDPOINT, "body": body}
            text = json.dumps(line, ensure_ascii=False).encode(errors="replace")
            target.write(b"\n" * (row.number - written - 1) + text + b"\n")
            written = row.number
            if target.tell() > settings.MAX_FILE_BYTES:
                raise TableError(
                    f"By row {row.number:,}, the prompts pass a batch's limit of {settings.MAX_FILE_BYTES:,} bytes. "
                    "Split the table, or shorten the prompt."
                )

    def write_table(self, table: TableFile, results: Iterable[bytes], target: IO[bytes]) -> None:
        """Writes the table with its new columns. `results` are the lines of the batch's results, in order."""
        self.incomplete = 0
        heading = NewCells(self.header.number, list(self.headings))
        table.write(target, self._layout.width, chain([heading], map(self.new_cells, results)))

    def new_cells(self, line: bytes) -> NewCells:
        """Returns the cells that a line of results adds to its row. The last says what went wrong, if anything."""
        result = json.loads(line)
        values, error = self._read(result)
        fitted = [_fitted(value) if isinstance(value, str) else value for value in values]
        error = error or (SHORTENED if fitted != values else "")
        self.incomplete += bool(error)
        blanks = [None] * (len(self._outputs.names) - len(values))
        return NewCells(int(result["custom_id"].removeprefix("row-")), [*fitted, *blanks, _fitted(error)])

    def _read(self, result: dict[str, Any]) -> tuple[list[Value], str]:
        if error := result["error"] or result["response"]["body"].get("error"):
            return [], error["message"]
        choice = result["response"]["body"]["choices"][0]
        cut = CUT_OFF if choice["finish_reason"] == "length" else ""
        try:
            return self._outputs.cells(choice["message"]["content"] or ""), cut
        except (ValueError, RecursionError):
            return [], cut or MALFORMED


def _unused(names: list[str], header: Row) -> list[str]:
    """Returns the names, each with a number after it if the table already has such a column."""
    taken, found = {fold(cell or "") for cell in header.cells}, []
    for name in names:
        options = chain([name], (f"{name} ({number})" for number in count(2)))
        found.append(next(option for option in options if fold(option) not in taken))
        taken.add(fold(found[-1]))
    return found


def _fitted(text: str) -> str:
    if 2 * len(text) <= MAX_CELL:
        return text
    return text.encode("utf-16-le", "replace")[: 2 * MAX_CELL].decode("utf-16-le", "ignore")
