"""The block tables that stay on the device, so that a step sends only their new entries.

A sequence's tables only grow, until it is preempted and gets other lists. The entries that a sliding window has left
behind stay as they were, since nothing reads them.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kernels.interface import BLOCK_SIZE
from engine.scheduling.sequence import Chunk, Sequence
from engine.scheduling.slots import SequenceSlots


class BlockTables:
    """Room for so many `sequences`, each with so many `tables` of so many `blocks`, and the host's copy of it."""

    def __init__(self, device: torch.device, *, sequences: int, tables: int, blocks: int) -> None:
        self.on_device = torch.zeros(sequences * tables * blocks, dtype=torch.int32, device=device)
        self.on_host = np.zeros(len(self.on_device), np.int32)
        self.blocks = blocks  # also how far each of a sequence's tables lies from the one before
        self._stride = tables * blocks
        self._slots = SequenceSlots(sequences)
        self._sources: list[object] = [None] * sequences  # by slot: the `Sequence.tables` that it has entries of
        self._covered = [0] * sequences  # and the tokens that those are for

    def extend(self, chunks: list[Chunk]) -> tuple[list[int], NDArray[np.int32]]:
        """Adds the entries that a step needs to the host's copy.

        Returns where each chunk's first table starts, and for the device, the new entries' places and blocks: [2, new].
        """
        held, sources, covered = self._slots.held, self._sources, self._covered
        starts: list[int] = []
        places: list[int] = []
        blocks: list[int] = []
        in_step: set[Sequence] = set()
        for chunk in chunks:
            sequence = chunk.sequence
            if (slot := held.get(sequence)) is None:
                in_step = in_step or {one.sequence for one in chunks}
                slot = self._slots.take(sequence, in_step)
                covered[slot] = 0
            if sources[slot] is not sequence.tables:
                sources[slot], covered[slot] = sequence.tables, 0
            starts.append(start := slot * self._stride)
            if chunk.end > covered[slot]:
                first, end = covered[slot] // BLOCK_SIZE, -(-chunk.end // BLOCK_SIZE)
                assert end <= self.blocks
                for table in sequence.tables:
                    places += range(start + first, start + end)
                    blocks += table[first:end]
                    start += self.blocks
                covered[slot] = end * BLOCK_SIZE
        entries = np.array([places, blocks], np.int32)
        self.on_host[entries[0]] = entries[1]
        return starts, entries

    def free(self, sequence: Sequence) -> None:
        self._slots.free(sequence)
