"""Keeps a state for each sequence in recurrent layers, such as linear attention.

A state covers all of a sequence's tokens at once, so none can be shared or taken back. Preemption discards it.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from engine.scheduling.sequence import Chunk, Sequence

LAYER_NAMES = ("linear_attn", "mamba", "conv")
STATE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


class RecurrentStates:
    """Holds each sequence's state, and makes a model's recurrent layers run sequence by sequence."""

    def __init__(self, body: Any) -> None:
        self._config = body.config
        self._chunks: list[Chunk] = []
        self.by_sequence: dict[Sequence, DynamicCache] = {}
        self.layers = list(_recurrent_layers(body))
        for layer, state_argument in self.layers:
            self._patch_forward(layer, state_argument)

    @contextmanager
    def of(self, chunks: list[Chunk]) -> Iterator[None]:
        """Gives the layers the states of these chunks' sequences. Outside this, they are as transformers made them."""
        # A sequence with nothing computed has been preempted. Memory is set aside only for running sequences' states.
        self.by_sequence = {sequence: state for sequence, state in self.by_sequence.items() if sequence.computed}
        for chunk in chunks if self.layers else ():
            if chunk.start == 0:
                self.by_sequence[chunk.sequence] = DynamicCache(config=self._config)
        self._chunks = chunks
        try:
            yield
        finally:
            self._chunks = []

    def _patch_forward(self, layer: nn.Module, state_argument: str) -> None:
        """Makes a layer run each chunk with its own sequence's state."""
        original, shared = layer.forward, SharedProjections(layer)

        def forward(hidden_states: Tensor, *positional: Any, **options: Any) -> Tensor:
            if not self._chunks:
                return original(hidden_states, *positional, **options)
            outputs = []
            with shared.over(hidden_states):
                for chunk in self._chunks:
                    rows = shared.take(chunk.rows)
                    outputs.append(original(rows, **{state_argument: self.by_sequence[chunk.sequence]}))
            return shared.finish(torch.cat(outputs, dim=1))

        layer.forward = forward


class SharedProjections:
    """Lets a layer run sequence by sequence, while its first and last matrices are read only once for the step."""

    def __init__(self, layer: nn.Module) -> None:
        self._whole: Tensor | None = None
        self._part, self._rows = torch.empty(0), slice(0, 0)
        self._results: dict[nn.Module, Tensor] = {}
        self._last = getattr(layer, "out_proj", None)
        for child in layer.children():
            if isinstance(child, nn.Linear):
                self._patch_forward(child)

    @contextmanager
    def over(self, whole: Tensor) -> Iterator[None]:
        """Shares the projections of a step's rows, `whole`, within this context."""
        self._whole, self._rows = whole, slice(0, 0)
        try:
            yield
        finally:
            self._whole, self._part, self._results = None, torch.empty(0), {}

    def take(self, count: int) -> Tensor:
        """Returns the next sequence's rows."""
        assert self._whole is not None
        self._rows = slice(self._rows.stop, self._rows.stop + count)
        self._part = self._whole[:, self._rows]
        return self._part

    def finish(self, outputs: Tensor) -> Tensor:
        """Applies the last projection, which each sequence's run has skipped, to all their outputs."""
        return self._last(outputs) if isinstance(self._last, nn.Linear) else outputs

    def _patch_forward(self, child: nn.Linear) -> None:
        """Makes a projection of the layer's input run once for the step, and the last projection wait for `finish`."""
        original = child.forward

        def forward(x: Tensor) -> Tensor:
            if self._whole is not None and child is self._last:
                return x
            if self._whole is None or x is not self._part:
                return original(x)
            if child not in self._results:
                self._results[child] = original(self._whole)
            return self._results[child][:, self._rows]

        child.forward = forward  # type: ignore[method-assign, assignment]


def estimate_state_bytes(body: Any, width: int) -> int:
    """Measures one sequence's state on a model without weights, by running one recurrent layer of each shape."""
    total, sizes = 0, dict[str, int]()
    for layer, state_argument in _recurrent_layers(body):
        if (shape := repr(layer)) not in sizes:
            state = DynamicCache(config=body.config)
            rows = torch.empty(1, 2, width, dtype=next(layer.parameters()).dtype, device="meta")
            with suppress(Exception), torch.no_grad():  # if it needs values, the probe measures it once it has them
                layer(rows, **{state_argument: state})
            sizes[shape] = state_bytes(state)
        total += sizes[shape]
    return total


def _recurrent_layers(body: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields each recurrent layer, with the name of the argument by which it takes its state."""
    for path, module in body.named_modules():
        if path.rpartition(".")[2] in LAYER_NAMES or type(module).__name__.endswith("Mixer"):
            arguments = inspect.signature(module.forward).parameters
            if taken := [name for name in STATE_ARGUMENTS if name in arguments]:
                yield module, taken[0]


def state_bytes(state: Any) -> int:
    """Returns the bytes of the tensors in transformers' cache, however a version lays them out."""
    if isinstance(state, Tensor):
        return state.untyped_storage().nbytes()
    if isinstance(state, dict | list | tuple):
        return sum(map(state_bytes, state.values() if isinstance(state, dict) else state))
    return state_bytes(vars(state)) if type(state).__module__ == DynamicCache.__module__ else 0
