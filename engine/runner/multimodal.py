"""What a prompt's media put into a step: features at their placeholders, and positions on three axes.

Features stay on the host for the sequence's whole life, so a chunk may end anywhere, and preemption loses nothing.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.transfer import upload
from engine.scheduling.sequence import Chunk, Sequence, with_first_rows
from engine.types.messages import Prompt


class MultimodalEmbeddings:
    """A prompt's encoded pictures and clips, and where they stand in it.

    `features` has a tensor for each item, [slots, levels, width]. Levels past the first go to early layers.
    """

    def __init__(self, prompt: Prompt, features: list[Tensor], *, adds: bool) -> None:
        self.adds = adds  # to the placeholders' embeddings, instead of replacing them
        self.end = max(item.offset + item.length for item in prompt.media)
        self.grids = [placed for item in prompt.media for placed in item.grids]
        self._items = [(np.array(item.slots), rows) for item, rows in zip(prompt.media, features, strict=True)]

    def positions(self, start: int, end: int) -> NDArray[np.int64]:
        """Returns these tokens' positions, [tokens, 3]: a time, a row and a column, which are equal for text."""
        indices = np.arange(start, end)
        positions, shift = np.repeat(indices[:, None], 3, axis=1), 0
        for offset, grid in self.grids:
            inside = (offset <= indices) & (indices < offset + grid.tokens)
            time, row, column = np.unravel_index(indices[inside] - offset, (len(grid.times), grid.rows, grid.columns))
            positions[inside] = np.stack([np.array(grid.times)[time], row, column], axis=1) + offset + shift
            positions[indices >= offset + grid.tokens] += grid.extent - grid.tokens
            shift += grid.extent - grid.tokens
        return positions

    def features(self, start: int, end: int, device: torch.device) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Yields the tokens in this range that have features, counted from its start, with those on the device."""
        for slots, features in self._items:
            if len(wanted := np.flatnonzero((start <= slots) & (slots < end))):
                # The host must not read features that may still be on their way to it, so the device picks them out.
                part = features[wanted[0] : wanted[-1] + 1].to(device, non_blocking=True)
                yield slots[wanted] - start, part[upload(wanted - wanted[0], torch.int64, device)]


MediaChunk = tuple[int, Chunk, MultimodalEmbeddings]  # the number is the chunk's first row in the step


def media_chunks(chunks: list[Chunk], embeddings: Mapping[Sequence, MultimodalEmbeddings]) -> list[MediaChunk]:
    """Returns the chunks that start before the end of their sequence's media."""
    return [
        (row, chunk, media)
        for row, chunk in with_first_rows(chunks if embeddings else ())
        if (media := embeddings.get(chunk.sequence)) and chunk.start < media.end
    ]


def group_ends(chunks: list[MediaChunk], rows: int, device: torch.device) -> Tensor | None:
    """Returns `Step.group_ends` for a step of so many rows, or None if no token in it sees a later one."""
    ends = None
    for first, chunk, _ in chunks:
        shift = first - chunk.start
        for group in (one for one in chunk.sequence.bidirectional if chunk.start < one[-1][1] <= chunk.end):
            ends = np.arange(rows) if ends is None else ends
            for start, end in group:  # the first of them may have come from the prefix cache
                ends[shift + max(start, chunk.start) : shift + max(end, chunk.start)] = shift + group[-1][1] - 1
    return None if ends is None else upload(ends, torch.int32, device)


def merge_embeddings(chunks: list[MediaChunk], embedded: Tensor) -> list[Tensor]:
    """Puts features into an embedded step. Returns what is to be added after its first layers, with zeros for text."""
    extras: list[Tensor] = []
    for first, chunk, media in chunks:
        for tokens, features in media.features(chunk.start, chunk.end, embedded.device):
            rows, (embeddings, *deeper) = upload(first + tokens, torch.int64, embedded.device), features.unbind(1)
            (embedded.index_add_ if media.adds else embedded.index_copy_)(0, rows, embeddings)
            extras = extras or [torch.zeros_like(embedded) for _ in deeper]
            for extra, level in zip(extras, deeper, strict=True):
                extra.index_copy_(0, rows, level)
    return extras
