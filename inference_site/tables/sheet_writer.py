"""Copies a sheet's XML as a stream, and adds cells to its rows. A new cell is text, a number or a truth value.

A library that rewrites the whole workbook would hold it in memory, or drop its formats and its formulas' values.
"""

import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any
from xml.sax import parse
from xml.sax.saxutils import XMLGenerator

from openpyxl.utils import coordinate_to_tuple, get_column_letter

from inference_site.tables.values import NewCells, Value

ESCAPED = re.compile(r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")  # written as _x001F_
LAST_CELL = re.compile(r":([A-Z]+)(\d+)$")


def extend_sheet(source: IO[bytes], target: IO[bytes], width: int, additions: Iterator[NewCells]) -> None:
    """Writes the sheet with `additions` after column `width`, beyond which no cell may have a value."""
    header = next(additions)
    text = io.TextIOWrapper(target, "utf-8", newline="")
    parse(source, _Extender(text, width, header, chain([header], additions)))
    text.detach()


class _Extender(XMLGenerator):
    """Writes what it is told of, and a row's new cells in place of the empty ones that it had beyond the table."""

    def __init__(self, out: Any, width: int, header: NewCells, additions: Iterator[NewCells]) -> None:
        super().__init__(out, "utf-8", short_empty_elements=True)
        self._width, self._header, self._additions = width, header, additions
        self._added: NewCells | None = next(additions)
        self._row = self._column = 0
        self._skipped = 0  # the depth inside a cell that is left out
        self._style: dict[str, str] = {}  # of the last cell, which the new headings take

    def startElement(self, name: str, attrs: Any) -> None:
        tag = name.rpartition(":")[2]
        if self._skipped:
            self._skipped += 1
            return
        if tag == "c":
            self._column = coordinate_to_tuple(attrs["r"])[1] if "r" in attrs else self._column + 1
            if self._column > self._width and self._added and self._added.number == self._row:
                self._skipped = 1
                return
            self._style = {"s": attrs["s"]} if "s" in attrs else {}
        elif tag == "row":
            self._row, self._column = int(float(attrs.get("r", self._row + 1))), 0
            attrs = {key: value for key, value in attrs.items() if key != "spans"}
        elif tag == "dimension" and "ref" in attrs:
            attrs = {"ref": LAST_CELL.sub(self._widened, attrs["ref"])}
        super().startElement(name, attrs)

    def endElement(self, name: str) -> None:
        if self._skipped:
            self._skipped -= 1
            return
        if self._added and self._added.number == self._row and name.rpartition(":")[2] == "row":
            for column, value in enumerate(self._added.values, start=self._width + 1):
                if value not in (None, ""):
                    self._cell(name.removesuffix("row"), f"{get_column_letter(column)}{self._row}", value)
            self._added = next(self._additions, None)
        super().endElement(name)

    def characters(self, content: str) -> None:
        if not self._skipped:
            first, *rest = content.split("\r")
            super().characters(first)
            for piece in rest:
                self.ignorableWhitespace("&#13;")  # which is written as it is. A bare one would be read as a line feed
                super().characters(piece)

    def _widened(self, last: re.Match[str]) -> str:
        column = max(coordinate_to_tuple(last[0][1:])[1], self._width + len(self._header.values))
        return f":{get_column_letter(column)}{last[2]}"

    def _cell(self, prefix: str, place: str, value: Value) -> None:
        style = self._style if self._row == self._header.number else {}
        elements: dict[str, Any]
        if isinstance(value, str):
            elements = {"c": {"r": place, "t": "inlineStr", **style}, "is": {}, "t": {"xml:space": "preserve"}}
            text = ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        else:
            elements = {"c": {"r": place, "t": "b" if isinstance(value, bool) else "n"}, "v": {}}
            text = str(int(value) if isinstance(value, bool) else value)
        for tag, attributes in elements.items():
            super().startElement(prefix + tag, attributes)
        super().characters(text)
        for tag in reversed(elements):
            super().endElement(prefix + tag)
