"""Attention for bidirectional tokens, which see all earlier tokens and also the later bidirectional ones.

It overwrites what causal attention gave their rows, and needs no mask. With the bidirectional keys put first and
the text's after them, each run of bidirectional tokens sees a prefix of the keys.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import BLOCK_SIZE, AttentionOptions, Kernels, LayerCache, Span, Step
from engine.kernels.transfer import upload
from engine.scheduling.sequence import Chunk


class BidirectionalRows:
    """The bidirectional tokens of one chunk: all of its sequence's, or only their tail after a cached prefix."""

    def __init__(self, kernels: Kernels, step: Step, chunk: Chunk, first_row: int) -> None:
        sequence, device = chunk.sequence, kernels.device
        tail, end, shift = sequence.bidirectional_tail(BLOCK_SIZE), sequence.unsplit, first_row - chunk.start
        assert chunk.start in (0, tail) and chunk.end >= end
        self._kernels = kernels

        marked = np.zeros(end, bool)
        for start, stop in sequence.bidirectional:
            marked[start:stop] = True
        seen = marked.sum() + np.cumsum(~marked)
        runs = [(start, min(stop, tail)) for start, stop in sequence.bidirectional if chunk.start <= start < tail]
        self._runs = [(slice(shift + start, shift + stop), int(seen[start])) for start, stop in runs]
        self._key_rows = upload(shift + np.argsort(~marked, kind="stable"), torch.int64, device)

        # The tail sees every token, so each of its rows can read the cache as if it were the last of them.
        self._tail = slice(shift + tail, shift + end)
        spans = upload([Span(row, 1, end - 1, 0) for row in range(end - tail)], torch.int32, device)
        self._tail_step = replace(step, spans=spans, block_tables=upload(sequence.blocks, torch.int32, device))

    def attend(self, qkv: Tensor, cache: LayerCache, out: Tensor) -> None:
        """Overwrites these tokens' rows of `out`, which is [rows, heads, size].

        The step's keys must be stored by now.
        """
        heads, kernels = cache.heads, self._kernels
        if len(tail := qkv[self._tail]):
            kernels.paged_attention(tail, self._tail_step, cache, AttentionOptions(), out[self._tail].flatten(1))
        if not self._runs:
            return
        width = heads.queries * heads.size
        keys, values = qkv[:, width:].index_select(0, self._key_rows).chunk(2, dim=1)
        for rows, seen in self._runs:
            # The heads of a group share their keys, so each token gives `group` rows of queries.
            queries = qkv[rows, :width].unflatten(1, (heads.kv, heads.group, -1)).transpose(1, 2)
            flat = queries.reshape(-1, heads.kv * heads.size)
            kernels.dense_attention(
                flat, keys[:seen], values[:seen], heads.size, 1, attended := flat.new_empty(flat.shape)
            )
            out[rows] = attended.view(queries.shape).transpose(1, 2).flatten(1, 2)
