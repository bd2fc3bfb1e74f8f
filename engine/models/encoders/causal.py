"""Our decoder as an encoder, for the embedders and rerankers that were made from language models.

Its attention reads keys and values from blocks. Each input is computed whole, so those are only scratch space: one
layer's worth, which every layer overwrites.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from engine.kernels.interface import BLOCK_SIZE, LayerCache, Span, Step
from engine.models.decoder import Decoder
from engine.models.encoders.parts import PackedBatch, Stage
from engine.models.layers.loader import Loader
from engine.models.layers.parts import Activations
from engine.models.spec import DecoderSpec

if TYPE_CHECKING:
    from torch import Tensor


class CausalEncoder:
    """A `PackedModel`."""

    def __init__(self, load: Loader, spec: DecoderSpec) -> None:
        self._decoder = decoder = Decoder(load, replace(spec, tied_head=True))  # which loads no head
        self._heads, self._rope, self._angles = spec.layers[0].heads, spec.layers[0].rope, spec.layers[0].rotations
        self.stages: list[Stage] = [self._embed, *(partial(self._layer, i) for i in range(len(spec.layers)))]
        self.buffers = decoder.buffers | {self._angles: self._heads.size}

    def prepare(self, window: int, rows: int, inputs: int) -> None:
        from engine.models.rotations import rotation_table  # a model is sized without torch

        kernels = self._decoder.kernels
        self._rotations = rotation_table(self._rope, window).to(kernels.device)
        self._scratch: LayerCache = kernels.new_cache(1, self._heads, rows // BLOCK_SIZE + inputs)[0]

    def describe(self, batch: PackedBatch) -> dict[str, np.ndarray]:
        blocks, most = -(-batch.lengths // BLOCK_SIZE), self._decoder.kernels.span_rows(self._heads)
        first_blocks, positions = blocks.cumsum() - blocks, batch.positions()
        first_block = first_blocks.repeat(batch.lengths)  # of each row's input
        starts = np.flatnonzero(positions % most == 0)
        spans = [starts, np.diff(starts, append=len(positions)), positions[starts], first_block[starts]]
        short = self._rope.short_context or 0  # the rotations of longer inputs come after so many
        return {
            "token_ids": batch.token_ids,
            "positions": positions + (short * (batch.lengths > short)).repeat(batch.lengths),
            "slots": first_block * BLOCK_SIZE + positions,
            "spans": np.stack(spans, axis=1).ravel(),
            "block_tables": np.arange(blocks.sum()),
        }

    def _embed(self, given: Mapping[str, Tensor], x: Activations) -> None:
        self._decoder.embed(_step(given), x)
        self._decoder.kernels.gather(self._rotations, given["positions"], x[self._angles])

    def _layer(self, index: int, given: Mapping[str, Tensor], x: Activations) -> None:
        self._decoder.layers[index].run(x, _step(given), self._scratch, is_first=index == 0)
        if index == len(self._decoder.layers) - 1:
            self._decoder.norm(x.residual, x.update, out=x.normed)


def _step(given: Mapping[str, Tensor]) -> Step:
    return Step(
        token_ids=given["token_ids"],
        positions=given["positions"],
        slots=given["slots"],
        sample_rows=given["slots"][:0],
        spans=given["spans"].view(-1, len(Span._fields)),
        block_tables=given["block_tables"],
    )
