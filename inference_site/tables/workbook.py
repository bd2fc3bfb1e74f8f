"""Reads one sheet of an Excel workbook a row at a time, and copies the workbook with cells added to that sheet.

openpyxl reads the parts and the cells. Its own loop over a sheet keeps something of every row, so the loop is ours.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from itertools import chain, islice
from types import SimpleNamespace
from typing import IO, Any
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZIP_DEFLATED, ZipFile

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import DATA_TAG, FORMULA_TAG, ROW_TAG, WorkSheetParser

from inference_site.tables.merges import Merge, MergedValues, read_merges
from inference_site.tables.sheet_writer import extend_sheet
from inference_site.tables.values import TOP_ROWS, NewCells, Row, TableError, check_size

MAX_UNPACKED = 256 * 2**20
MAX_PARTS = 10_000
MAX_TAGS = {
    "sharedStrings": 4_000_000,
    r"styles|workbook\.xml|Content_Types": 1_000_000,
}  # of parts that are held whole
MAX_ROW_ELEMENTS = 100_000
READ_BYTES = 2**20
LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')  # the parts of a number format that say nothing of its digits
UNREADABLE = "The file is damaged, or isn't an Excel workbook. Save it as .xlsx or as CSV."


class WorkbookFile:
    """The named sheet of a workbook, or else its first visible one that looks like a table."""

    def __init__(self, file: IO[bytes], sheet: str = "") -> None:
        with _reading():
            _check_unpacked(ZipFile(file))
            self._book: Any = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
            self._book.read_manifest()
            self._book.read_strings()
            self._book.read_workbook()
            apply_stylesheet(self._book.archive, self._book.wb)
            found = self._book.parser.find_sheets()
            shown = ((one, link) for one, link in found if one.state == "visible" and link.Type.endswith("/worksheet"))
            self._parts: dict[str, str] = {one.name: link.target for one, link in shown}
        self.sheets = list(self._parts)
        if not self.sheets:
            raise TableError(UNREADABLE)
        self.sheet = self._named(sheet) if sheet else max(self.sheets, key=self._likeness)
        with _reading(), self._book.archive.open(self._parts[self.sheet]) as source:
            self._merges = read_merges(source)
        self.description = f"the sheet “{self.sheet}” of a workbook"

    def rows(self) -> Iterator[Row]:
        return self._rows(self.sheet, self._merges)

    def write(self, target: IO[bytes], width: int, additions: Iterator[NewCells]) -> None:
        """Copies every other part byte for byte, so formats, formulas, charts and the other sheets stay.

        The new cells go beyond any merged ones in the header's row or below it, which would hide them.
        """
        archive, header = self._book.archive, next(additions)
        width = max([width, *(merge.right for merge in self._merges if merge.bottom >= header.number)])
        with ZipFile(target, "w", ZIP_DEFLATED) as copy:
            for name in dict.fromkeys(archive.namelist()):
                with archive.open(name) as old, copy.open(name, "w") as new:
                    if name == self._parts[self.sheet]:
                        extend_sheet(old, new, width, chain([header], additions))
                    else:
                        shutil.copyfileobj(old, new)

    def _named(self, sheet: str) -> str:
        for name in self.sheets:
            if name.strip().casefold() == sheet.strip().casefold():
                return name
        raise TableError(f"The workbook has no sheet “{sheet[:100]}”. It has {', '.join(self.sheets[:20])}.")

    def _likeness(self, sheet: str) -> tuple[bool, bool]:
        """Tells whether a sheet has several rows of several cells, and several rows at all. A cover's has fewer."""
        filled = [row.filled for row in islice(self._rows(sheet, []), TOP_ROWS)]
        return sum(count > 1 for count in filled) > 1, len(filled) > 1

    def _rows(self, sheet: str, merges: list[Merge]) -> Iterator[Row]:
        book, last, merged = self._book.wb, 0, MergedValues(merges)
        dates = {"epoch": book.epoch, "date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
        owner: Any = SimpleNamespace(parent=book)  # where a cell looks up its number format
        with _reading(), self._book.archive.open(self._parts[sheet]) as source:
            parser: Any = WorkSheetParser(source, self._book.shared_strings, data_only=True, **dates)
            for element in _row_elements(source):
                number, cells = parser.parse_row(element)
                parser.row_dimensions.clear()
                pairs = zip(cells, element, strict=True)
                texts = {cell["column"]: _text(ReadOnlyCell(owner, **cell), xml) for cell, xml in pairs if len(xml)}
                texts = merged.fill(number, texts)
                if number <= last:
                    raise TableError(UNREADABLE)
                check_size(last := number, width := max(texts, default=0))
                if (row := Row(number, [texts.get(column + 1, "") for column in range(width)])).extent:
                    yield row


@contextmanager
def _reading() -> Iterator[None]:
    """Turns whatever the parsers raise for a bad file, which may be any exception, into a `TableError`."""
    try:
        yield
    except (TableError, MemoryError):
        raise
    except Exception as error:
        raise TableError(UNREADABLE) from error


def _check_unpacked(archive: ZipFile) -> None:
    """Refuses a workbook that unpacks to too much. `zipfile` never gives more of a part than its stated size."""
    parts = archive.infolist()
    if (size := sum(part.file_size for part in parts)) > MAX_UNPACKED or len(parts) > MAX_PARTS:
        raise TableError(
            f"The workbook unpacks to {size / 2**20:,.0f} MiB in {len(parts):,} parts, and the limits are "
            f"{MAX_UNPACKED // 2**20} MiB and {MAX_PARTS:,}. Save the one sheet by itself, or as CSV."
        )
    for part in parts:
        most = next((most for names, most in MAX_TAGS.items() if re.search(names, part.filename)), None)
        with archive.open(part) as content:
            tags = sum(chunk.count(b"<") for chunk in iter(lambda: content.read(READ_BYTES), b""))  # and its checksum
        if most and tags > most:
            raise TableError("The workbook has too many different texts or styles. Save the sheet as CSV.")


def _row_elements(source: IO[bytes]) -> Iterator[Element]:
    """Yields each row of a sheet's XML, and forgets it afterwards."""
    rows, held = Element(DATA_TAG), 0
    for event, element in iterparse(source, ("start", "end")):
        if event == "start":
            rows = element if element.tag == DATA_TAG else rows
            if (held := held + 1) > MAX_ROW_ELEMENTS:
                raise TableError(UNREADABLE)
        elif element.tag == ROW_TAG:
            yield element
            rows.clear()
            held = 0


def _text(cell: Any, xml: Element) -> str | None:
    """Returns a cell's value for a prompt: with its leading zeros or per cent sign, and a date in ISO form."""
    match cell.value:
        case None:
            return None if xml.find(FORMULA_TAG) is not None and xml.get("t") != "str" else ""
        case str(text):
            return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case bool(truth):
            return str(truth).upper()
        case datetime() as moment if moment.time() == time():
            return moment.date().isoformat()
        case int(number) | float(number):
            return _number(number, cell.number_format)
    return str(cell.value)


def _number(number: float, form: str) -> str:
    form = LITERALS.sub("", form).partition(";")[0]
    if "%" in form:
        return f"{number * 100:.15g}%"
    if number % 1 == 0 and abs(number) < 1e21:
        return f"{int(number):0{len(form) if set(form) == {'0'} else 1}}"
    return f"{number:.15g}"
