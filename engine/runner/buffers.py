"""A step's inputs as one array of int32, copied to one reusable buffer on the device.

Where each input lies depends only on the step's shape, so a captured step finds the next one's inputs in place.
"""

import struct
from array import array
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.interface import BLOCK_SIZE, NO_SLOT, Span, Step
from engine.kernels.operands import StateSpan
from engine.kernels.transfer import stage
from engine.runner.tables import BlockTables
from engine.scheduling.sequence import Chunk, Sequence, with_first_rows

ALIGNMENT = 4  # in values: 16 bytes
KNOWN = -1  # a row whose token id the host already has
# Of a chunk: its first row, its start and end, what its positions are shifted by, how many of its last rows sample, the
# source of its last token, and where its first block table starts.
RECORD = struct.Struct("=7q")

Values = NDArray[np.integer]


class StepShape(NamedTuple):
    """The counts that decide where each of a step's inputs lies."""

    rows: int
    samples: int
    spans: int
    states: int = 0


class StepBuffer:
    """The device's buffer for the inputs of any step up to `largest`.

    A step has at most so many `sequences`, each with a `context` and so many block `tables`. The buffer holds the token
    ids, their sources, the positions, the sample rows and the states. Then come the slots and the spans of each table,
    and last the tables' new entries.
    """

    def __init__(
        self, device: torch.device, *, largest: StepShape, sequences: int, context: int, span_rows: int, tables: int = 1
    ) -> None:
        self.block_tables = BlockTables(device, sequences=sequences, tables=tables, blocks=-(-context // BLOCK_SIZE))
        self._span_rows = span_rows
        self._has_states = bool(largest.states)
        self._tables = tables
        most_values = _starts(largest, self._tables)[-1] + 2 * len(self.block_tables.on_device)
        self._values = torch.empty(most_values, dtype=torch.int32, device=device)
        self.filled = self.first(0)  # all of the last step's inputs

    def first(self, values: int) -> Tensor:
        return self._values[:values]

    def shape_of(self, chunks: list[Chunk]) -> StepShape:
        lengths = [chunk.end - chunk.start for chunk in chunks]
        rows, samples = sum(lengths), sum([chunk.samples + len(chunk.drafts) for chunk in chunks])
        spans = rows if rows == len(chunks) else sum([-(-length // self._span_rows) for length in lengths])
        return StepShape(rows, samples, spans, len(chunks) * self._has_states)

    def view(self, shape: StepShape) -> Step:
        """Returns the inputs of a step of this shape, as views that `fill` writes through."""
        starts, sizes = _starts(shape, self._tables), _sizes(shape, self._tables)
        sections = [self._values[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        token_ids, _, positions, sample_rows, states, *rest = sections
        (slots, spans), *others = zip(rest[::2], (one.view(-1, len(Span._fields)) for one in rest[1::2]), strict=True)
        return Step(
            token_ids=token_ids,
            positions=positions,
            slots=slots,
            sample_rows=sample_rows,
            spans=spans,
            block_tables=self.block_tables.on_device,
            states=states.view(-1, len(StateSpan._fields)) if shape.states else None,
            other_tables=tuple(others),
        )

    def fill(
        self, chunks: list[Chunk], shape: StepShape, sampled: Tensor, sampled_rows: Mapping[Sequence, int]
    ) -> None:
        """Copies a step's inputs to the device, padded to `shape`.

        A token still in flight is taken from `sampled`, without leaving the device.
        """
        table_starts, entries = self.block_tables.extend(chunks)
        token_ids, records, in_flight = array("i"), bytearray(), False
        for chunk, table_start in zip(chunks, table_starts, strict=True):
            sequence, start, end, row, source = chunk.sequence, chunk.start, chunk.end, len(token_ids), KNOWN
            tokens = (chunk.drafts[-1] if chunk.drafts else sequence).tokens
            if start < len(tokens):
                token_ids += tokens[start:end]
            if end > len(tokens):
                token_ids.append(0)
                source, in_flight = sampled_rows[sequence], True
            # The runner corrects the positions among the media.
            shift = sequence.rope_offset + (max(sequence.position_shift, -start) if sequence.position_shift else 0)
            records += RECORD.pack(row, start, end, shift, chunk.samples + len(chunk.drafts), source, table_start)
        sources, positions, sample_rows, addresses = self._rows(records)
        sections = [token_ids, sources, positions, sample_rows, self._states(chunks), *addresses]
        self._copy(sections, entries, shape)
        if in_flight:
            ids, origins = (self._values[start : start + shape.rows] for start in _starts(shape, self._tables)[:2])
            fed = sampled.index_select(0, origins.clamp(min=0)).clamp_(min=0)  # a failed sample is no valid id
            torch.where(origins == KNOWN, ids, fed, out=ids)

    def update_tables(self, shape: StepShape, values: int) -> None:
        """Adds to the device's block tables the entries of the step that is in the buffer's first `values`."""
        if values > (start := _starts(shape, self._tables)[-1]):
            places, blocks = self._values[start:values].chunk(2)
            self.block_tables.on_device.index_copy_(0, places.long(), blocks)

    def _copy(self, sections: list[Any], entries: Values, shape: StepShape) -> None:
        """Pads each input to its place in the buffer, and copies them all with the tables' new entries."""
        starts, fillers = _starts(shape, self._tables), (0, KNOWN, 0, 0, 0, *(NO_SLOT, 0) * self._tables)
        packed = np.zeros(starts[-1] + entries.size, np.int32)
        for section, start, end, filler in zip(sections, starts, starts[1:], fillers, strict=False):
            if filler:
                packed[start:end] = filler
            packed[start : start + len(section)] = section
        packed[starts[-1] :] = entries.ravel()
        self.filled = self.first(len(packed))
        self.filled.copy_(stage(packed, torch.int32, self._values.device), non_blocking=True)
        self.update_tables(shape, len(packed))

    def _rows(self, records: bytearray) -> tuple[Values, Values, Values, list[Values]]:
        """Spreads chunks' records over their rows.

        Returns the sources, the positions, the sample rows, and the slots and the spans for each table.
        """
        by_chunk = np.frombuffer(records, np.int64).reshape(-1, RECORD.size // 8).T
        first_rows, starts, ends, shifts, samples, sources, tables = by_chunk.repeat(by_chunk[2] - by_chunk[1], axis=1)
        rows = np.arange(len(starts))
        indices = starts + (in_chunk := rows - first_rows)  # of each row's token in its sequence
        left = ends - indices
        spans = np.array([rows, np.minimum(left, self._span_rows), indices, tables])
        spans = spans.T.compress(in_chunk % self._span_rows == 0, axis=0)
        (blocks, offsets), addresses = np.divmod(indices, BLOCK_SIZE), []
        for table in range(self._tables):
            if table:
                tables += self.block_tables.blocks
                spans = spans + Span(0, 0, 0, table_start=self.block_tables.blocks)
            addresses += [self.block_tables.on_host.take(tables + blocks) * BLOCK_SIZE + offsets, spans.ravel()]
        return np.where(left == 1, sources, KNOWN), indices + shifts, (left <= samples).nonzero()[0], addresses

    def _states(self, chunks: list[Chunk]) -> "array[int]":
        """Returns a `StateSpan` for each chunk, end to end, if the model has recurrent layers."""
        spans: list[int] = []
        for row, chunk in with_first_rows(chunks if self._has_states else ()):
            if state := chunk.sequence.state:
                copied = (chunk.end if state.checkpoint == NO_SLOT else state.checkpoint_at) - chunk.start
                spans += StateSpan(row, chunk.rows, state.source, state.own, state.checkpoint, copied)
        return array("i", spans)


def _sizes(shape: StepShape, tables: int) -> list[int]:
    of_a_table = [shape.rows, shape.spans * len(Span._fields)]
    return [*[shape.rows] * 3, shape.samples, shape.states * len(StateSpan._fields), *of_a_table * tables]


@lru_cache(128)
def _starts(shape: StepShape, tables: int) -> tuple[int, ...]:
    """Returns where each input begins, and then where the block tables' new entries do."""
    return 0, *accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in _sizes(shape, tables))
