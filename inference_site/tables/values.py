"""What the readers and writers of both formats share."""

from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

from msgspec import Struct

from inference_site.common.errors import ApiError, Failure

MAX_COLUMNS = 1000
TOP_ROWS = 30  # the header is among these
LAST_ROW = 2**20  # Excel's. Empty rows count

Value = str | int | float | bool | None


class TableError(ApiError):
    """A table, its prompt or its output columns can't be used. The message says why."""

    def __init__(self, message: str) -> None:
        super().__init__(Failure(400, "invalid_table", message))


class Row(Struct, frozen=True, array_like=True):
    """A row that isn't empty. A cell is None if it has a formula that was saved without its value."""

    number: int  # as a spreadsheet counts
    cells: list[str | None]

    @property
    def filled(self) -> int:
        return sum(map(_is_filled, self.cells))

    @property
    def extent(self) -> int:
        """The number of its last column that isn't empty, or 0."""
        return next((number for number in range(len(self.cells), 0, -1) if _is_filled(self.cells[number - 1])), 0)


class NewCells(NamedTuple):
    """What is added to the right of one row."""

    number: int
    values: list[Value]


class TableFile(Protocol):
    """A table in one format, over a file that can be read any number of times. Its methods raise `TableError`."""

    description: str  # how it is being read
    sheets: list[str]  # of a workbook
    sheet: str

    def rows(self) -> Iterator[Row]: ...

    def write(self, target: IO[bytes], width: int, additions: Iterator[NewCells]) -> None:
        """Copies the file, and adds cells after column `width`. `additions` come in the order of their rows."""


def check_size(number: int, columns: int) -> None:
    """Refuses a row that lies too far down, or is too wide."""
    if number > LAST_ROW:
        raise TableError(f"The table goes on past row {LAST_ROW:,}, which is the last that a spreadsheet can have.")
    if columns > MAX_COLUMNS:
        raise TableError(f"Row {number:,} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _is_filled(cell: str | None) -> bool:
    return cell is None or bool(cell.strip())
