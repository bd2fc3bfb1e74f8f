"""Finds a sheet's merged cells. A sheet lists them after its rows, so they take a pass of their own."""

import re
from typing import IO, NamedTuple

from openpyxl.utils import coordinate_to_tuple

from inference_site.tables.values import MAX_COLUMNS, TableError

MAX_MERGES = 250_000
MERGE = re.compile(rb"""[<:]mergeCell\s+ref=["']([A-Z]{1,3}\d{1,7}):([A-Z]{1,3}\d{1,7})["']""")
LONGEST_TAG = 200
READ_BYTES = 2**20


class Merge(NamedTuple):
    """Cells that show as one, with the value of the first."""

    top: int
    left: int
    bottom: int
    right: int


def read_merges(source: IO[bytes]) -> list[Merge]:
    """Returns the merges in a sheet's XML, but for any that is wider than a table can be."""
    merges: set[Merge] = set()
    text = b""
    while chunk := source.read(READ_BYTES):
        if b"mergeCell" in (text := text[-LONGEST_TAG:] + chunk):
            for first, last in MERGE.findall(text):
                merges.add(Merge(*coordinate_to_tuple(first.decode()), *coordinate_to_tuple(last.decode())))
        if len(merges) > MAX_MERGES:
            raise TableError(f"The sheet has over {MAX_MERGES:,} merged cells. Unmerge them, or save it as CSV.")
    return [merge for merge in merges if merge.right <= MAX_COLUMNS]


class MergedValues:
    """Gives the value of a cell that is merged downwards to each row that shows it. Rows must come in order."""

    def __init__(self, merges: list[Merge]) -> None:
        self._bottoms = {(one.top, one.left): one.bottom for one in merges if one.bottom > one.top}
        self._open: dict[int, tuple[str | None, int]] = {}  # by column: the value, and the last row that has it

    def fill(self, number: int, texts: dict[int, str | None]) -> dict[int, str | None]:
        """Returns a row's texts by column, with those from above. A row that has none of its own stays empty."""
        if not (self._bottoms and any(text != "" for text in texts.values())):
            return texts
        self._open = {column: held for column, held in self._open.items() if held[1] >= number}
        for column, text in texts.items():
            if bottom := self._bottoms.get((number, column)):
                self._open[column] = text, bottom
        return texts | {column: text for column, (text, _) in self._open.items()}
