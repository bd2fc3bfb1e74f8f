"""Cuts a picture as every MiniCPM-V does: into an overview and a grid of slices, which all keep their shape."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from engine.multimodal.processor import Size, Slots, check_aspect
from engine.multimodal.resizing import Array

MAX_SLICES = 36

Pieces = list[str | Slots]


class Slicing(NamedTuple):
    """The size of a picture's overview, and the grid and size of its slices, if it has any."""

    overview: Size
    columns: int = 0
    rows: int = 0
    slice: Size = (0, 0)

    @classmethod
    def of(cls, size: Size, most: int, resolution: int, unit: int) -> "Slicing":
        """Returns a picture's slicing, with at most `most` slices.

        Each part has about the area of a square of `resolution`, and sides that are multiples of `unit`.
        """

        def fitted(width: float, height: float) -> Size:
            aspect = width / height
            tall = int(resolution / math.sqrt(aspect))
            return multiple(int(tall * aspect), unit), multiple(tall, unit)

        check_aspect(size)
        wanted = min(math.ceil(size[0] * size[1] / resolution**2), most)
        if wanted <= 1:
            return cls(fitted(*size))
        counts = [count for count in (wanted - 1, wanted, wanted + 1) if 1 < count <= most]
        grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
        columns, rows = min(grids, key=lambda grid: abs(math.log(size[0] / size[1]) - math.log(grid[0] / grid[1])))
        part = fitted(multiple(size[0], columns) / columns, multiple(size[1], rows) / rows)
        return cls(fitted(*size), columns, rows, part)

    def cut(self, resize: Callable[[Size], Any]) -> list[Array]:
        """Returns the overview, and then the slices in reading order. `resize` gives the picture at a size."""
        parts = [np.asarray(resize(self.overview))]
        if self.rows:
            whole = np.asarray(resize((self.columns * self.slice[0], self.rows * self.slice[1])))
            parts += [part for band in np.vsplit(whole, self.rows) for part in np.hsplit(band, self.columns)]
        return parts

    def grid_of(self, part: Pieces) -> Pieces:
        """Returns `part` once for each slice, with newlines between the rows."""
        return [piece for _ in range(self.rows) for piece in ("\n", *part * self.columns)][1:]


def multiple(length: float, unit: int) -> int:
    """Rounds a length to the nearest positive multiple of `unit`."""
    return max(round(length / unit), 1) * unit
