"""Fills a prompt's `{Column}` places from a row. It is split once, so nothing in a cell is ever read as a place."""

import re
from difflib import get_close_matches

from inference_site.tables.layout import Layout, fold
from inference_site.tables.values import Row, TableError

MAX_PROMPT = 100_000  # characters
MAX_PLACES = 1000
PLACE = re.compile(r"(\{\{[^{}]*\}\}|\{[^{}]*\})")
NO_NAME = re.compile(r"""\s*(\Z|["'])""")  # how the inside of a JSON example begins
LISTED = 30  # columns, in an error


class PromptTemplate:
    """A prompt, with the header that has its columns. Raises `TableError` for a place that names no one column."""

    def __init__(self, text: str, layout: Layout) -> None:
        if len(text) > MAX_PROMPT or len(pieces := PLACE.split(text)) > 2 * MAX_PLACES + 1:
            raise TableError(f"A prompt has at most {MAX_PROMPT:,} characters and {MAX_PLACES:,} places.")
        insides = [place[1:-1] for place in pieces[1::2]]
        self.header = layout.header([name for name in insides if not (name[:1] == "{" or NO_NAME.match(name))])
        self._sheets = [name for name in layout.sheets if name != layout.sheet]
        self._names = [(cell or "").strip() for cell in self.header.cells]
        self._folded = list(map(fold, self._names))
        self._pieces = [self._read(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
        if not any(isinstance(piece, int) for piece in self._pieces):
            example = "{" + next(filter(None, self._names), "Column") + "}"
            raise TableError(f"The prompt uses no column. Write one's name in single braces, as in {example}.")

    def fill(self, row: Row) -> str:
        return "".join(piece if isinstance(piece, str) else self._cell(row, piece) for piece in self._pieces)

    def length(self, row: Row) -> int:
        """Returns how long `fill`'s result would be."""
        return sum(len(piece if isinstance(piece, str) else self._cell(row, piece)) for piece in self._pieces)

    def _cell(self, row: Row, column: int) -> str:
        if (cell := row.cells[column] if column < len(row.cells) else "") is None:
            raise TableError(
                f"“{self._names[column]}” in row {row.number:,} is a formula that was saved without its value. "
                "Open the workbook in a spreadsheet program, and save it again."
            )
        return cell.strip(" ").replace("\r\n", "\n").replace("\r", "\n")

    def _read(self, place: str) -> str | int:
        """Returns the column that a pair of braces names, or the text that it stands for."""
        if (name := place[1:-1]).startswith("{"):
            return name
        for names, wanted in ((self._names, name.strip()), (self._folded, fold(name))):
            if wanted and names.count(wanted) > 1:
                raise TableError(f"The table has {names.count(wanted)} columns named “{name}”. Rename all but one.")
            if wanted and wanted in names:
                return names.index(wanted)
        if NO_NAME.match(name):
            return place
        close = get_close_matches(fold(name[:200]), self._folded, 1)
        hint = f" Did you mean {{{self._names[self._folded.index(close[0])]}}}?" if close else ""
        listed = ", ".join(" ".join(one.split())[:60] for one in self._names[:LISTED] if one)
        others = f"The workbook's other sheets are: {', '.join(self._sheets[:LISTED])}. " if self._sheets else ""
        raise TableError(
            f"The table has no column “{name[:200]}”.{hint} Its header, in row {self.header.number}, has: {listed}. "
            f"{others}To keep braces as text, double them."
        )
