"""Reads and extends CSV and its relatives. A row is written back as the very text that it was read from."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import IO, Any

import charset_normalizer

from inference_site.tables.values import NewCells, Row, TableError, Value, check_size

SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}  # the first wins a tie
SAMPLE = 2**18  # characters, or bytes
SAMPLED_ROWS = 200
EVEN = 0.75  # of a table's rows, which have one width
MAX_ROW = 2**22  # characters
MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5"]
BOM = "\N{BYTE ORDER MARK}"
HINT = re.compile(r'"?sep=([\t;,|])"?(\r\n|\r|\n)', re.IGNORECASE)  # a first line that Excel understands
CONTROL = re.compile(r"[\0-\x08]")
UNDECODED = re.compile("[\udc80-\udcff]")
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20](?!\d+([.,]\d+)?\Z)|\s*[=@]|[\t\r]")
INNER_FORMULA = re.compile(r"[\t;,|] *[=+\-@]")  # for a program that splits at several separators
NOT_A_TABLE = "The file is neither text nor an Excel workbook. Save it as CSV or as .xlsx."


class DelimitedFile:
    """A text file of rows. Its encoding and its separator are found from its content."""

    sheet = ""

    def __init__(self, file: IO[bytes]) -> None:
        self.sheets: list[str] = []
        self._file, self._encoding = file, _encoding(file)
        self._preamble = ""
        sample = self._text().read(SAMPLE)
        if 50 * len(CONTROL.findall(sample)) > len(sample) or sample.startswith("%PDF"):
            raise TableError(NOT_A_TABLE)
        rest = sample.lstrip(BOM)
        hint = HINT.match(rest)
        self._preamble = sample[: len(sample) - len(rest) + (hint.end() if hint else 0)]
        self._separator = hint[1] if hint else _separator(rest)
        self.description = f"{self._encoding.upper()} text with {SEPARATORS[self._separator]}"

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in self._records() if row.extent)

    def write(self, target: IO[bytes], width: int, additions: Iterator[NewCells]) -> None:
        """Writes Unicode as it came. A code page becomes UTF-8 with a mark, since it can't hold every answer."""
        is_unicode = self._encoding.startswith("utf")
        out = codecs.getwriter(self._encoding if is_unicode else "utf-8-sig")(target, "replace")
        out.write(self._preamble)
        added = next(additions, None)
        for row, text in self._records():
            if added and added.number == row.number:
                body, gap = text.rstrip("\r\n"), self._separator * (width - len(row.cells) + 1)
                text = body + gap + self._joined(added.values) + text[len(body) :]
                added = next(additions, None)
            out.write(text)

    def _joined(self, values: list[Value]) -> str:
        texts = list(map(_as_text, values))
        quoting: Any = csv.QUOTE_ALL if any(map(INNER_FORMULA.search, texts)) else csv.QUOTE_MINIMAL
        csv.writer(line := io.StringIO(), delimiter=self._separator, quoting=quoting).writerow(texts)
        return line.getvalue().removesuffix("\r\n")

    def _text(self) -> IO[str]:
        """Returns the text after the preamble, through a reader of its own that leaves the file open."""
        self._file.seek(0)
        text = _BorrowedText(self._file, self._encoding, "surrogateescape", newline="")
        text.read(len(self._preamble))
        return text

    def _records(self) -> Iterator[tuple[Row, str]]:
        """Yields every row, empty or not, with the text that it was read from."""
        text, read, number = self._text(), io.StringIO(newline=""), 1

        def lines() -> Iterator[str]:
            while line := text.readline(MAX_ROW + 1):
                read.write(line)
                if read.tell() > MAX_ROW:
                    raise TableError(f"Row {number:,} is over the limit of {MAX_ROW:,} characters.")
                if UNDECODED.search(line):
                    raise TableError(f"Row {number:,} isn't {self._encoding.upper()} text. Save the file as UTF-8.")
                yield line

        try:
            for cells in csv.reader(lines(), delimiter=self._separator, skipinitialspace=True, strict=True):
                check_size(number, len(cells))
                yield Row(number, list(cells)), read.getvalue()
                read, number = io.StringIO(newline=""), number + 1
        except UnicodeError as error:
            raise TableError(f"The file isn't whole {self._encoding.upper()} text. Save it as UTF-8.") from error
        except csv.Error as error:
            raise TableError(f"Row {number:,} {_complaint(error)}") from error


class _BorrowedText(io.TextIOWrapper):
    """Decodes a file, and leaves it open."""

    def close(self) -> None:
        pass


def _encoding(file: IO[bytes]) -> str:
    """Returns the encoding that a file's mark names, or else the one that its lines outside ASCII are in."""
    file.seek(0)
    start = file.read(4)
    if marked := next((name for mark, name in MARKS.items() if start.startswith(mark)), None):
        return marked
    file.seek(0)
    sample = bytearray()
    while len(sample) < SAMPLE and (line := file.readline(SAMPLE)):
        sample += b"" if line.isascii() else line
    text = sample.decode(errors="surrogateescape")
    if 2 * len(UNDECODED.findall(text)) <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"  # perhaps damaged, which reading it will name
    matches = charset_normalizer.from_bytes(bytes(sample), cp_isolation=CODE_PAGES, threshold=0.5)
    if (best := matches.best()) is None:
        raise TableError("The file's encoding can't be told. Save it as CSV in UTF-8, or as .xlsx.")
    western = any("cp1252" in one.could_be_from_charset and one.chaos <= best.chaos for one in matches)
    return "cp1252" if western else best.encoding


def _separator(sample: str) -> str:
    """Returns the separator that gives most rows one width. A table of one column has commas, if its text has none."""
    widths = {separator: list(map(len, _sampled(sample, separator))) for separator in SEPARATORS}
    possible = [one for one in SEPARATORS if not _is_punctuation(sample, one, widths[one])]

    def fit(separator: str) -> tuple[int, int]:
        split = [(count, width) for width, count in Counter(widths[separator]).items() if width > 1]
        return max(split) if split and 2 * sum(count for count, _ in split) >= len(widths[separator]) else (0, 0)

    if any(fit(best := max(possible, key=fit, default=","))):
        return best
    return ";" if "," not in possible and set(widths[";"]) == {1} else ","


def _sampled(sample: str, separator: str, *, skip_spaces: bool = True) -> list[list[str]]:
    """Returns the cells that the first rows would have."""
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=skip_spaces)
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(islice(filter(any, reader), SAMPLED_ROWS))
    return rows


def _is_punctuation(sample: str, separator: str, widths: list[int]) -> bool:
    """Tells whether it belongs to one column's sentences: it skips the first row, and splits the rest unevenly."""
    split = list(dropwhile(lambda width: width == 1, widths))
    if not 0 < len(split) < len(widths) or max(Counter(split).values()) >= max(2, EVEN * len(split)):
        return False
    after = [cell for row in _sampled(sample, separator, skip_spaces=False) for cell in row[1:]]
    return 2 * sum(cell.startswith(" ") for cell in after) > len(after)


def _complaint(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"has a cell of over {csv.field_size_limit():,} characters, or a quote that is never closed."
    return "has a quote that is never closed, or text after one that is. Double the quotes that are inside a cell."


def _as_text(value: Value) -> str:
    """Returns a new cell's text. An apostrophe goes before text that a spreadsheet would run."""
    if isinstance(value, str):
        return f"'{value}" if FORMULA.match(value) else value
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)
