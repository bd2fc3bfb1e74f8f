"""A transformers model in two halves: its decoder on a step's rows, and all that it does from there to logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from engine.kernels.interface import Kernels, LayerCache, Step
from engine.models.cache_spec import CacheSpec
from engine.models.layers.spec import KvSpec
from engine.scheduling.sequence import Chunk
from engine.transformers_backend import attention
from engine.transformers_backend.states import RecurrentStates
from engine.types.errors import UnsupportedModel

RECORDED_ROWS = 5


class TransformersModel:
    """Runs a transformers model on packed rows. Making one runs a few, to record its attention layers."""

    def __init__(self, whole: Any, kernels: Kernels, context: int) -> None:
        self.kernels = kernels
        self._whole, self._body = whole, whole.get_decoder()
        self.states = RecurrentStates(self._body)
        self.is_recurrent = bool(self.states.layers)
        self._token = torch.ones(1, 1, dtype=torch.int64, device=kernels.device)
        attention.register()
        self._use(attention.NAME)
        rows = min(RECORDED_ROWS, context)
        recorder = attention.AttentionRecorder(rows, context)
        last = torch.arange(context - rows, context, device=kernels.device)
        with self._running(), attention.attending(recorder):
            output = self._body(input_ids=self._token.repeat(1, rows), position_ids=last[None], use_cache=False)
        if not recorder.layers:
            raise UnsupportedModel("None of this model's layers uses transformers' attention interface.")
        self.layers = recorder.layers
        self._output_type = type(output)
        self.cache = CacheSpec([KvSpec(layer.heads) for layer in self.layers])  # even a sliding layer keeps it all

    def run(self, step: Step, chunks: list[Chunk], cache: Sequence[LayerCache]) -> Tensor:
        """Runs the decoder on a step, and returns every row's last hidden state."""
        given = {"input_ids": step.token_ids.long()[None], "position_ids": step.positions.long()[None]}
        paged = attention.PagedAttention(self.kernels, self.layers, cache, step)
        with self._running(), attention.attending(paged), self.states.of(chunks):
            return self._body(**given, use_cache=False).last_hidden_state[0]

    def project(self, hidden: Tensor) -> Tensor:
        """Returns the logits of these hidden states.

        They go through the model's own forward pass with its decoder left out, so that no scale or cap is missed.
        """
        self._body.forward = lambda *given, **options: self._output_type(last_hidden_state=hidden[None])
        try:
            with self._running():
                return self._whole(input_ids=self._token.repeat(1, len(hidden)), use_cache=False).logits[0]
        finally:
            del self._body.forward

    def unpacked_logits(self, token_ids: Sequence[int], **given: Tensor) -> Tensor:
        """Returns one whole sequence's logits as transformers computes them, with its own attention and masks."""
        self._use("eager")
        try:
            with self._running():
                return self._whole(input_ids=self._token.new_tensor([token_ids]), **given, use_cache=False).logits[0]
        finally:
            self._use(attention.NAME)

    def _use(self, implementation: str) -> None:
        """Switches every layer of the decoder to this implementation of attention."""
        for module in self._body.modules():
            if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
                config._attn_implementation = implementation  # type: ignore[union-attr]

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Turns off gradients, and keeps torch to one thread: its idle ones would spin on our kernels' cores."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.no_grad():
                yield
        finally:
            torch.set_num_threads(threads)
