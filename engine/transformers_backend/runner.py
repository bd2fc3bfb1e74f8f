"""Steps on the Transformers backend. They run eagerly, since the layers are Python."""

from collections.abc import Collection

import torch
from torch import Tensor

from engine.kernels.interface import KvScales
from engine.models.model_config import ModelConfig
from engine.runner.limits import StepLimits
from engine.runner.runner import Runner
from engine.scheduling.sequence import Chunk, Sequence
from engine.transformers_backend.model import TransformersModel
from engine.types.errors import UnsupportedModel


class TransformersRunner(Runner):
    """Runs a model on the Transformers backend."""

    def __init__(
        self, model: TransformersModel, model_config: ModelConfig, limits: StepLimits, eos_token_ids: Collection[int]
    ) -> None:
        super().__init__(model.kernels, model_config, limits, eos_token_ids)
        self.keeps_own_states = model.is_recurrent
        self._model = model
        self._hidden = torch.empty(0)

    def use_kv_scales(self, scales: list[KvScales]) -> None:
        """Takes a checkpoint's scales in the order of its layers. Raises `UnsupportedModel` if only some have any."""
        if len(scales) not in (0, layers := len(self.cache_spec.table_of)):
            message = f"The checkpoint has KV cache scales for {len(scales)} layers, and {layers} attend."
            raise UnsupportedModel(f"{message} Unset kv_cache_dtype.")
        self.kv_scales = dict(enumerate(scales))

    def run(self, chunks: list[Chunk]) -> None:
        shape = self._buffer.shape_of(chunks)
        self._buffer.fill(chunks, shape, self.sampler.tokens, self.sampler.rows)
        step = self._buffer.view(shape)
        self._hidden = self._model.run(step, chunks, self._cache)
        if shape.samples:
            self.logits[: shape.samples] = self._model.project(self._hidden.index_select(0, step.sample_rows))

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        self._model.states.by_sequence.pop(sequence, None)

    def _project(self, rows: slice, logits: Tensor) -> None:
        logits.copy_(self._model.project(self._hidden[rows]))
