"""Runs packed steps of an encoder. On a CPU a step is captured once for each shape, and then replayed."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import Kernels
from engine.kernels.transfer import stage
from engine.models.encoders.parts import PackedBatch, PackedModel
from engine.models.layers.parts import Activations
from engine.pooling.pooler import Pooler

RECENT_CAPTURES = 256
ALIGNMENT = 4  # of each array among a step's integers, since Triton compiles again for a pointer that is less aligned
INTEGERS_A_ROW, INTEGERS_AN_INPUT = 8, 24  # more than any model describes


class Workspace:
    """The buffers for steps of at most so many rows and inputs."""

    def __init__(self, kernels: Kernels, model: PackedModel, pooler: Pooler, rows: int, inputs: int) -> None:
        self._kernels, self._model, self._pooler = kernels, model, pooler
        new = partial(torch.empty, device=kernels.device)
        self._activations = Activations(
            **{
                name: new(rows, width, dtype=torch.float32 if name.endswith("rotations") else kernels.dtype)
                for name, width in model.buffers.items()
            }
        )
        self._pooled = new(len(pooler.spec.modes), inputs, pooler.spec.encoder.width, dtype=torch.float32)
        self._host = np.zeros(INTEGERS_A_ROW * (rows + 2 * ALIGNMENT) + INTEGERS_AN_INPUT * inputs, np.int32)
        self._is_cpu = kernels.device.type == "cpu"
        self._integers = torch.from_numpy(self._host).to(kernels.device)  # on a CPU, the same memory
        self._recent: OrderedDict[tuple, Callable[[], None]] = OrderedDict()

    def run(self, batch: PackedBatch, stages: range) -> np.ndarray | None:
        """Runs these stages of the model. After the last, it returns each input's row from the pooler's head."""
        places = self._fill(self._model.describe(batch) | {"ranges": self._pooler.ranges(batch)})
        rows, inputs = len(batch.token_ids), len(batch.lengths)
        work: Callable[[], None] = partial(self._forward, places, rows, inputs, stages)
        (self._captured((places, stages), work) if self._is_cpu else work)()
        if stages.stop < len(self._model.stages):
            return None
        return self._pooler.project(batch, self._activations.normed[:rows], self._pooled[:, :inputs])

    def _fill(self, arrays: dict[str, np.ndarray]) -> tuple[tuple[str, int, int], ...]:
        """Puts a step's integers on the device with one copy, and returns each array's name, start and end."""
        places, start = [], 0
        for name, values in arrays.items():
            self._host[start : (end := start + len(values))] = values
            places.append((name, start, end))
            start = end + -end % ALIGNMENT
        if not self._is_cpu:
            staged = stage(self._host[:start], torch.int32, self._kernels.device)
            self._integers[:start].copy_(staged, non_blocking=True)
        return tuple(places)

    def _forward(self, places: tuple[tuple[str, int, int], ...], rows: int, inputs: int, stages: range) -> None:
        step: dict[str, Tensor] = {name: self._integers[start:end] for name, start, end in places}
        x = self._activations.first(rows)
        for index in stages:
            self._model.stages[index](step, x)
        if stages.stop == len(self._model.stages):
            self._pooler.pool(x.normed, step["ranges"], self._pooled[:, :inputs])

    def _captured(self, shape: tuple, work: Callable[[], None]) -> Callable[[], None]:
        """Returns the capture of a step of this shape, and makes it unless it is among the recent ones."""
        if shape not in self._recent:
            self._recent[shape] = self._kernels.capture(work)
            if len(self._recent) > RECENT_CAPTURES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(shape)
        return self._recent[shape]


class PoolingRunner:
    """Runs whole steps in one workspace, and keeps a long input's activations in another between its steps."""

    def __init__(
        self, kernels: Kernels, model: PackedModel, pooler: Pooler, *, window: int, token_budget: int, max_inputs: int
    ) -> None:
        self.pooler, self.token_budget, self.stages = pooler, token_budget, len(model.stages)
        model.prepare(window, max(window, token_budget), max_inputs)
        self._packed = Workspace(kernels, model, pooler, token_budget, max_inputs)
        self._long = Workspace(kernels, model, pooler, window, 1) if window > token_budget else self._packed

    def run(self, batch: PackedBatch, stages: range | None = None) -> np.ndarray | None:
        """Returns float32 [inputs, outputs], or None if these `stages` of a long input are not its last."""
        return self._long.run(batch, stages) if stages else self._packed.run(batch, range(self.stages))
