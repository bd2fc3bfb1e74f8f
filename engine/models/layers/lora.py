"""The linear layers that LoRA adapters may change, and where each stored module's outputs lie in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from engine.kernels.interface import Gelu
from engine.models.layers.modules import Linear
from engine.models.layers.shard import Section

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class LoraLayer:
    """One linear layer as adapters see it."""

    inputs: int
    columns: slice  # of the stored weights, which are those inputs
    shapes: Mapping[str, tuple[int, int]]  # of each of its modules, whole
    sections: Sequence[Section]
    slots: Any = None  # from `Kernels.new_lora`


@dataclass(eq=False)
class LoraLayers:
    """All of a decoder's such layers. They add their updates only while `applying` a step that has adapters."""

    modules_of: Callable[[str], list[str]] = lambda module: [module]  # the names that adapters know a stored one by
    layers: list[LoraLayer] = field(default_factory=list)
    adapters: Tensor | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The shape of each module's weight."""
        return {name: shape for layer in self.layers for name, shape in layer.shapes.items()}

    @property
    def rank_values(self) -> int:
        """The values that one slot takes for each unit of its rank."""
        return sum(layer.inputs + section.width for layer in self.layers for section in layer.sections)

    def adapt(self, linear: Linear, layer: LoraLayer) -> Linear:
        """Returns a linear layer that takes adapters."""
        self.layers.append(layer)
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
