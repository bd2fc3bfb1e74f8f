"""A step's inputs as one array of int32, copied to one reusable buffer on the device.

Where each input lies depends only on the step's shape, so a captured step finds the next one's inputs in place.
"""

from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.interface import BLOCK_SIZE, NO_SLOT, Span, Step
from engine.kernels.operands import StateSpan
from engine.kernels.transfer import stage
from engine.scheduling.sequence import Chunk, Sequence

ALIGNMENT = 4  # in values: 16 bytes
KNOWN = -1  # a row whose token id the host already has


class StepShape(NamedTuple):
    """The counts that decide where each of a step's inputs lies."""

    rows: int
    samples: int
    spans: int
    states: int = 0

    @property
    def sizes(self) -> list[int]:
        """The lengths of the token ids, their sources, the positions, the slots, sample rows, spans and states."""
        return [self.rows] * 4 + [self.samples, self.spans * len(Span._fields), self.states * len(StateSpan._fields)]

    @property
    def starts(self) -> list[int]:
        """Where each of those begins, and then where the block tables do."""
        return [0, *accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in self.sizes)]


class StepBuffer:
    """The device's buffer for the inputs of any step up to `largest`."""

    def __init__(self, device: torch.device, *, largest: StepShape, max_blocks: int, span_rows: int) -> None:
        self._span_rows = span_rows
        self._has_states = bool(largest.states)
        self._state_slots: dict[Sequence, int] = {}
        self._most_states = largest.states
        self._values = torch.zeros(largest.starts[-1] + max_blocks, dtype=torch.int32, device=device)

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
        token_ids, _, positions, slots, sample_rows, spans, states = self._sections(shape)
        tables = self._values[shape.starts[-1] :]
        spans, states = spans.view(-1, len(Span._fields)), states.view(-1, len(StateSpan._fields))
        return Step(token_ids, positions, slots, sample_rows, spans, tables, states if shape.states else None)

    def fill(
        self, chunks: list[Chunk], shape: StepShape, sampled: Tensor, sampled_rows: Mapping[Sequence, int]
    ) -> None:
        """Copies a step's inputs to the device, padded to `shape`.

        A token still in flight is taken from `sampled`, without leaving the device.
        """
        token_ids, sources, positions, slots, sample_rows, spans, states, tables = sections = [
            array("i") for _ in range(8)
        ]
        in_flight = False
        for chunk in chunks:
            sequence, start, end, row = chunk.sequence, chunk.start, chunk.end, len(token_ids)
            tokens = (chunk.drafts[-1] if chunk.drafts else sequence).tokens
            token_ids += tokens[start:end]
            sources.extend([KNOWN] * (len(token_ids) - row))
            if end > len(tokens):
                token_ids.append(0)
                sources.append(sampled_rows[sequence])
                in_flight = True
            position = max(start + sequence.position_shift, 0)  # the runner corrects those among the media
            positions.extend(range(position, position + end - start))
            slots.extend([sequence.blocks[i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE for i in range(start, end)])
            if chunk.samples:
                sample_rows.extend(range(len(token_ids) - 1 - len(chunk.drafts), len(token_ids)))
            for first in range(start, end, self._span_rows):
                spans.extend(Span(row + first - start, min(self._span_rows, end - first), first, len(tables)))
            tables.fromlist(sequence.blocks)
            if self._has_states:
                slot = self._state_slot(sequence)
                states.extend(StateSpan(row, end - start, slot if start else NO_SLOT, slot, NO_SLOT, 0))

        packed = array("i")
        for section, end, filler in zip(sections, shape.starts[1:], (0, KNOWN, 0, NO_SLOT, 0, 0, 0), strict=False):
            packed += section
            packed.extend([filler] * (end - len(packed)))
        packed += tables
        self._values[: len(packed)].copy_(stage(packed, torch.int32, self._values.device), non_blocking=True)
        if in_flight:
            ids, origins = self._sections(shape)[:2]
            fed = sampled.index_select(0, origins.clamp(min=0)).clamp_(min=0)  # a failed sample is no valid id
            torch.where(origins == KNOWN, ids, fed, out=ids)

    def free(self, sequence: Sequence) -> None:
        self._state_slots.pop(sequence, None)

    def _state_slot(self, sequence: Sequence) -> int:
        """Returns the slot of a sequence's recurrent state. Those of preempted sequences are given away."""
        if sequence not in self._state_slots:
            slots = self._state_slots = {one: slot for one, slot in self._state_slots.items() if one.blocks}
            slots[sequence] = min(set(range(self._most_states)) - set(slots.values()))
        return self._state_slots[sequence]

    def _sections(self, shape: StepShape) -> list[Tensor]:
        return [self._values[start : start + size] for start, size in zip(shape.starts, shape.sizes, strict=False)]
