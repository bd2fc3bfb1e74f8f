"""Turns hidden states into results. A row's result never depends on the rows beside it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.models.encoders.head import ACTIVATIONS, normalize
from engine.models.encoders.parts import PackedBatch
from engine.models.layers.loader import Loader
from engine.pooling.spec import PoolingSpec
from engine.types.pooling import PoolingParams

COSINES_AT_ONCE = 256


class Pooler:
    """One model's pooling, head and activation."""

    def __init__(self, load: Loader, spec: PoolingSpec) -> None:
        self.spec, self._kernels = spec, load.source.kernels
        self._head = [layer.load(load) for layer in spec.head]

    def ranges(self, batch: PackedBatch) -> np.ndarray:
        """Returns [modes, inputs, 2], flattened: the first row and the end of those that each mode pools."""
        first, end = batch.bounds[:-1] + batch.skipped, batch.bounds[1:]
        one_row = {"cls": (first, first + 1), "lasttoken": (end - 1, end)}
        return np.array([one_row.get(mode, (first, end)) for mode in self.spec.modes]).transpose(0, 2, 1).ravel()

    def pool(self, hidden: Tensor, ranges: Tensor, out: Tensor) -> None:
        """Writes each mode's float32 [inputs, width] to `out`, only through the kernels."""
        for mode, own, pooled in zip(self.spec.modes, ranges.view(len(out), -1, 2), out, strict=True):
            self._kernels.pool(hidden, own, "max" if mode == "max" else "mean", pooled)

    def project(self, batch: PackedBatch, hidden: Tensor, pooled: Tensor) -> np.ndarray:
        """Joins what `pool` wrote, and returns it after the head, as float32 [inputs, outputs]."""
        parts = list(pooled.cpu().numpy())
        for index, mode in enumerate(self.spec.modes):
            if mode == "mean_sqrt_len_tokens":
                parts[index] = parts[index] * np.sqrt(batch.lengths - batch.skipped, dtype=np.float32)[:, None]
            elif mode == "weightedmean":
                inputs = zip(hidden.split(batch.lengths.tolist()), batch.skipped.tolist(), strict=True)
                parts[index] = torch.stack([_weighted_mean(*one) for one in inputs]).cpu().numpy()
        rows = np.concatenate(parts, axis=1)
        for layer in self._head:
            rows = layer(rows)
        return rows

    def finish(self, rows: np.ndarray, params: PoolingParams, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        """Applies a request's settings to all of its projected rows, and returns its result."""
        spec, overrides = self.spec, self.spec.overrides
        activates = spec.use_activation if params.use_activation is None else params.use_activation
        if spec.activation:
            logits = (rows - overrides.logit_mean) / overrides.logit_sigma
            return ACTIVATIONS[spec.activation](logits) if activates else logits
        rows = rows[:, : params.dimensions]
        rows = normalize(rows) if activates or pairs else rows
        if not pairs:
            return rows
        parts = np.array_split(np.array(pairs), -(-len(pairs) // COSINES_AT_ONCE))
        return np.concatenate([(rows[part[:, 0]] * rows[part[:, 1]]).sum(axis=1) for part in parts])


def _weighted_mean(hidden: Tensor, skipped: int) -> Tensor:
    """Returns the mean of one input's rows, each weighted by its position, counted from 1."""
    weights = torch.arange(skipped + 1, len(hidden) + 1, dtype=torch.float32, device=hidden.device)
    return (hidden[skipped:] * weights[:, None]).sum(dim=0) / weights.sum()
