"""Opens a table of either format, reads it through once, and finds its header."""

import unicodedata
from collections.abc import Collection
from statistics import multimode
from typing import IO

from django.conf import settings
from msgspec import Struct

from inference_site.tables.delimited import DelimitedFile
from inference_site.tables.values import TOP_ROWS, Row, TableError, TableFile

KEPT_CHARACTERS = 500  # of each of their cells
TITLE_ROWS = 3  # at most, above a table of one column
ZIP, OLD_EXCEL = b"PK", b"\xd0\xcf\x11\xe0"


class Layout(Struct, frozen=True, kw_only=True):
    """What one reading of a whole table found."""

    description: str
    sheets: list[str]
    sheet: str
    top: list[Row]
    rows: int  # that aren't empty, with the header and any title
    width: int

    def header(self, names: Collection[str] = ()) -> Row:
        """Returns the first row that is as wide as most, unless only another that can be a header has these names."""
        extents = [row.extent for row in self.top]
        usual = max(*multimode(extents), min(2, max(extents)))
        likely = next((row for row in self.top if row.extent >= usual and 2 * row.filled >= usual), self.top[0])
        possible = [likely, *(row for index, row in enumerate(self.top) if self._may_be_header(index))]
        wanted = set(map(fold, names))
        return next((row for row in possible if wanted <= {fold(cell or "") for cell in row.cells}), likely)

    def rows_under(self, header: Row) -> int:
        return self.rows - self.top.index(header) - 1

    def require_rows(self, header: Row) -> None:
        """Raises `TableError` unless the rows under this header make a batch."""
        if not self.rows_under(header):
            raise TableError("The table has a header, and no rows under it.")
        if self.rows_under(header) > settings.MAX_BATCH_ROWS:
            raise _too_long()

    def _may_be_header(self, index: int) -> bool:
        """Tells whether all the rows above this one can be a title: they are sparser, or a gap sets them apart."""
        row, above = self.top[index], self.top[:index]
        if all(one.filled < row.filled for one in above):
            return True
        return index <= TITLE_ROWS and (above[-1].number + 1 < row.number or self.width == 1)


def open_table(file: IO[bytes], sheet: str = "") -> TableFile:
    """Returns the reader for a file, by its content and not by its name. Raises `TableError`."""
    file.seek(0)
    start = file.read(4)
    if start == OLD_EXCEL:
        raise TableError("The file is an old .xls workbook, or has a password. Save it as .xlsx with none, or as CSV.")
    if start.startswith(ZIP) and start[2:] in (b"\3\4", b"\5\6"):
        from inference_site.tables.workbook import WorkbookFile  # openpyxl is slow to import, and few processes need it

        return WorkbookFile(file, sheet)
    if sheet:
        raise TableError("The file isn't a workbook, so it has no sheets to choose from.")
    return DelimitedFile(file)


def survey(table: TableFile) -> Layout:
    """Reads every row, so that a fault is named before anything runs. Raises `TableError`."""
    top: list[Row] = []
    count = width = 0
    for count, row in enumerate(table.rows(), start=1):
        width = max(width, len(row.cells))
        if count <= TOP_ROWS:
            top.append(Row(row.number, [cell and cell[:KEPT_CHARACTERS] for cell in row.cells]))
        elif count > settings.MAX_BATCH_ROWS + TOP_ROWS:
            raise _too_long()
    if not top:
        raise TableError("The table is empty.")
    found = {"description": table.description, "sheet": table.sheet}
    return Layout(**found, sheets=table.sheets, top=top, rows=count, width=width)


def fold(name: str) -> str:
    """Returns a column's name without what people type differently: its case, its spacing and its underscores."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("\u2019", "'")
    return " ".join("".join(letter for letter in plain if unicodedata.category(letter) != "Cf").split())


def _too_long() -> TableError:
    return TableError(f"The table has more than the limit of {settings.MAX_BATCH_ROWS:,} rows. Split it.")
