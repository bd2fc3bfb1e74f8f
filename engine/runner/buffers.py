"""A step's inputs as one array of int32, copied to one reusable buffer on the device.

Where each input lies depends only on the step's shape, so a captured step finds the next one's inputs in place.
"""

from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import BLOCK_SIZE, NO_SLOT, Span, Step
from engine.kernels.operands import StateSpan
from engine.kernels.transfer import stage
from engine.scheduling.sequence import Chunk, Sequence, with_first_rows

ALIGNMENT = 4  # in values: 16 bytes
KNOWN = -1  # a row whose token id the host already has


class StepShape(NamedTuple):
    """The counts that decide where each of a step's inputs lies."""

    rows: int
    samples: int
    spans: int
    states: int = 0


class StepBuffer:
    """The device's buffer for the inputs of any step up to `largest`, whose sequences have so many block `tables`.

    It holds the token ids, their sources, the positions, the sample rows and the states. Then come the slots and the
    spans of each table, and last the tables themselves.
    """

    def __init__(
        self, device: torch.device, *, largest: StepShape, max_blocks: int, span_rows: int, tables: int = 1
    ) -> None:
        self._span_rows = span_rows
        self._has_states = bool(largest.states)
        self._tables = tables
        self._values = torch.zeros(self._starts(largest)[-1] + tables * max_blocks, dtype=torch.int32, device=device)
        self.filled = self.first(0)  # all of the last step's inputs

    def first(self, values: int) -> Tensor:
        return self._values[:values]

    def shape_of(self, chunks: list[Chunk]) -> StepShape:
        lengths = [chunk.rows for chunk in chunks]
        spans = sum(-(-length // self._span_rows) for length in lengths)
        samples = sum(chunk.samples + len(chunk.drafts) for chunk in chunks)
        return StepShape(sum(lengths), samples, spans, len(chunks) * self._has_states)

    def decode_shape(self, size: int) -> StepShape:
        """Returns the shape of a step in which so many sequences have one row each."""
        return StepShape(size, size, size, size * self._has_states)

    def view(self, shape: StepShape) -> Step:
        """Returns the inputs of a step of this shape, as views that `fill` writes through."""
        starts, sizes = self._starts(shape), self._sizes(shape)
        sections = [self._values[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        token_ids, _, positions, sample_rows, states, *rest = sections
        (slots, spans), *others = zip(rest[::2], (one.view(-1, len(Span._fields)) for one in rest[1::2]), strict=True)
        return Step(
            token_ids=token_ids,
            positions=positions,
            slots=slots,
            sample_rows=sample_rows,
            spans=spans,
            block_tables=self._values[starts[-1] :],
            states=states.view(-1, len(StateSpan._fields)) if shape.states else None,
            other_tables=tuple(others),
        )

    def fill(
        self, chunks: list[Chunk], shape: StepShape, sampled: Tensor, sampled_rows: Mapping[Sequence, int]
    ) -> None:
        """Copies a step's inputs to the device, padded to `shape`.

        A token still in flight is taken from `sampled`, without leaving the device.
        """
        token_ids, sources, positions, sample_rows, states = sections = [array("i") for _ in range(5)]
        in_flight = False
        for row, chunk in with_first_rows(chunks):
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            tokens = (chunk.drafts[-1] if chunk.drafts else sequence).tokens
            token_ids += tokens[start:end]
            sources.extend([KNOWN] * (len(token_ids) - row))
            if end > len(tokens):
                token_ids.append(0)
                sources.append(sampled_rows[sequence])
                in_flight = True
            # The runner corrects the positions among the media.
            position = max(start + sequence.position_shift, 0) + sequence.rope_offset
            positions.extend(range(position, position + end - start))
            if chunk.samples:
                sample_rows.extend(range(len(token_ids) - 1 - len(chunk.drafts), len(token_ids)))
            if state := sequence.state:
                copied = end - start if state.checkpoint == NO_SLOT else state.checkpoint_at - start
                states.extend(StateSpan(row, end - start, state.source, state.own, state.checkpoint, copied))
        *addresses, tables = self._addresses(chunks)

        packed, starts = array("i"), self._starts(shape)
        fillers = (0, KNOWN, 0, 0, 0, *(NO_SLOT, 0) * self._tables)
        for section, end, filler in zip([*sections, *addresses], starts[1:], fillers, strict=True):
            packed += section
            packed.extend([filler] * (end - len(packed)))
        packed += tables
        self.filled = self.first(len(packed))
        self.filled.copy_(stage(packed, torch.int32, self._values.device), non_blocking=True)
        if in_flight:
            ids, origins = (self._values[start : start + shape.rows] for start in starts[:2])
            fed = sampled.index_select(0, origins.clamp(min=0)).clamp_(min=0)  # a failed sample is no valid id
            torch.where(origins == KNOWN, ids, fed, out=ids)

    def _addresses(self, chunks: list[Chunk]) -> list["array[int]"]:
        """Returns the slots and the spans for each table, and then all the tables, a kind at a time."""
        places, spans, tables = array("q"), array("i"), [array("i") for _ in range(self._tables)]
        for row, chunk in with_first_rows(chunks):
            start, end, table_start = chunk.start, chunk.end, len(tables[0])
            places.extend(range(table_start * BLOCK_SIZE + start, table_start * BLOCK_SIZE + end))
            for first in range(start, end, self._span_rows):
                spans.extend((row + first - start, min(self._span_rows, end - first), first, table_start))
            for table, blocks in zip(tables, chunk.sequence.tables, strict=True):
                table.fromlist(blocks[: -(-end // BLOCK_SIZE)])
        entries, offsets = np.divmod(places, BLOCK_SIZE)
        addresses, joined, moved = [], array("i"), np.array(spans).reshape(-1, len(Span._fields))
        for table in tables:
            slots = (np.asarray(table)[entries] * BLOCK_SIZE + offsets).astype(np.int32)
            addresses += [array("i", slots.tobytes()), array("i", moved.tobytes())]
            moved[:, Span._fields.index("table_start")] += len(table)
            joined += table
        return [*addresses, joined]

    def _sizes(self, shape: StepShape) -> list[int]:
        of_a_table = [shape.rows, shape.spans * len(Span._fields)]
        return [*[shape.rows] * 3, shape.samples, shape.states * len(StateSpan._fields), *of_a_table * self._tables]

    def _starts(self, shape: StepShape) -> list[int]:
        """Returns where each input begins, and then where the block tables do."""
        return [0, *accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in self._sizes(shape))]
