"""The linear layers that LoRA adapters may change, and where each stored module's outputs lie in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from engine.kernels.interface import Gelu
from engine.models.layers.modules import Linear

if TYPE_CHECKING:
    from torch import Tensor


class LoraSection(NamedTuple):
    """Consecutive outputs of a linear layer that come from one stored module."""

    module: str
    width: int
    rows: np.ndarray | None  # of the module's weight, unless they are all of them in order


@dataclass(eq=False)
class LoraLayer:
    """One linear layer as adapters see it."""

    inputs: int
    outputs: Mapping[str, int]  # of each of its modules, as stored
    sections: list[LoraSection]
    slots: Any = None  # from `Kernels.new_lora`


@dataclass(eq=False)
class LoraLayers:
    """All of a decoder's such layers. They add their updates only while `applying` a step that has adapters."""

    layers: list[LoraLayer] = field(default_factory=list)
    adapters: Tensor | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The shape of each module's weight."""
        return {name: (size, layer.inputs) for layer in self.layers for name, size in layer.outputs.items()}

    @property
    def rank_values(self) -> int:
        """The values that one slot takes for each unit of its rank."""
        return sum(layer.inputs + section.width for layer in self.layers for section in layer.sections)

    def adapt(self, linear: Linear, outputs: Mapping[str, int], order: Sequence[int] | None) -> Linear:
        """Returns a linear layer that takes adapters. `Loader.fused` explains the arguments."""
        self.layers.append(layer := LoraLayer(linear.inputs, outputs, list(_sections(outputs, order))))
        return LoraLinear(linear.kernels, linear.matrices, linear.outputs, linear.inputs, layer, self)

    @contextmanager
    def applying(self, adapters: Tensor | None) -> Iterator[None]:
        self.adapters = adapters
        try:
            yield
        finally:
            self.adapters = None


@dataclass(frozen=True)
class LoraLinear(Linear):
    """A linear layer that adds each row's adapter. In a step with none, it is a plain one."""

    layer: LoraLayer
    among: LoraLayers

    def __call__(self, x: Tensor, out: Tensor | None = None, gelu: Gelu | None = None) -> Tensor:
        if (adapters := self.among.adapters) is None:
            return super().__call__(x, out, gelu)
        assert len(x) == len(adapters)
        out = super().__call__(x := x.contiguous(), out)
        self.kernels.add_lora(x, self.layer.slots, adapters, out)
        if gelu:
            self.kernels.gelu(out, gelu)
        return out


def _sections(outputs: Mapping[str, int], order: Sequence[int] | None) -> Iterator[LoraSection]:
    if order is None:
        yield from (LoraSection(name, size, None) for name, size in outputs.items())
        return
    names, starts, wanted = list(outputs), np.cumsum([0, *outputs.values()]), np.array(order)
    for run in np.split(wanted, np.flatnonzero(np.diff(starts.searchsorted(wanted, "right"))) + 1):
        place = starts.searchsorted(run[0], "right") - 1
        name, rows = names[place], run - starts[place]
        yield LoraSection(name, len(rows), None if np.array_equal(rows, np.arange(outputs[name])) else rows)
