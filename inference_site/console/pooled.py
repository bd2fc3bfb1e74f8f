"""Lays out a pooling request for a page: each input beside its vector, its score or its label."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, repeat

from inference_site.console.transcript import visible
from inference_site.jobs.models import Request
from inference_site.jobs.pooling import Pooled

SHOWN_INPUTS = 200
SHOWN_CHARACTERS = 2000  # of one text
SHOWN_VALUES = 3
HEADINGS = {"embed": "Vector", "score": "Score", "classify": "Label"}


@dataclass(frozen=True)
class InputLine:
    """One input with its result, which is empty until the request has completed."""

    index: int
    text: str
    query: str  # only if each document has its own
    result: str
    note: str


@dataclass(frozen=True)
class InputTable:
    """The first inputs of a request, or for a ranking the best."""

    heading: str
    lines: list[InputLine]
    count: int
    ranked: bool


def input_table(row: Request) -> InputTable | None:
    """Returns the table of a pooling request whose content is kept."""
    if not (pooling := row.spec and row.spec.pooling):
        return None
    vectors: Iterator[tuple[int, tuple[float, ...]]]
    vectors = enumerate(row.pooled.vectors() if row.pooled else repeat((), len(pooling.inputs)))
    ranked = row.kind == "rerank" and row.pooled is not None
    lines = [
        InputLine(
            index,
            _clipped(str(pooling.inputs[index])),
            _clipped(pooling.queries[index]) if len(pooling.queries) > 1 else "",
            *(_describe(pooling.task, vector, row.pooled) if vector else ("", "")),
        )
        for index, vector in islice(sorted(vectors, key=lambda one: -one[1][0]) if ranked else vectors, SHOWN_INPUTS)
    ]
    return InputTable(HEADINGS[pooling.task], lines, len(pooling.inputs), ranked)


def _describe(task: str, vector: tuple[float, ...], pooled: Pooled) -> tuple[str, str]:
    """Returns a result in brief, and a note on it."""
    if task == "score":
        return f"{vector[0]:.4g}", ""
    if task == "classify":
        best = vector.index(max(vector))
        return pooled.labels[best] if pooled.labels else str(best), f"{vector[best]:.4g}"
    values = ", ".join(f"{value:.3f}" for value in vector[:SHOWN_VALUES]) + ", …" * (len(vector) > SHOWN_VALUES)
    return values, f"{len(vector):,} dimensions, length {math.hypot(*vector):.3g}"


def _clipped(text: str) -> str:
    return visible(text[:SHOWN_CHARACTERS]) + "…" * (len(text) > SHOWN_CHARACTERS)
