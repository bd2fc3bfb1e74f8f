"""Makes the modules of decoders and towers from named tensors. Every read states the shape that it expects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from engine.checkpoints.weights import Shapes
from engine.kernels.interface import Gelu, Norm
from engine.models.layers.lora import LoraLayers
from engine.models.layers.modules import Linear, Mlp, NormLayer
from engine.models.layers.rounding import Role
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.layers.device_source import DeviceSource, Projections

GELUS: dict[str, Gelu] = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "quick_gelu": "quick"}

_check = Validator(InvalidValue)


class ShapeSource:
    """Stands in for a `DeviceSource`: it notes in `shapes` what is asked for, and reads nothing.

    What is built from it holds None for each tensor, so it can be measured but not run.
    """

    kernels: Any = None

    def __init__(self, stored: Shapes | None = None) -> None:
        self.stored = stored or {}  # the checkpoint's own shapes, if its weights are at hand
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.roles: dict[str, Role] = {}  # of the matrices among them

    def read(self, name: str, shape: tuple[int, ...]) -> Any:
        self.shapes[name] = shape

    def read_weight(self, name: str, shape: tuple[int, ...], role: Role) -> Any:
        self.shapes[name], self.roles[name] = shape, role

    def read_joined(self, shapes: Shapes, role: Role) -> Any:
        self.shapes |= shapes
        self.roles |= dict.fromkeys(shapes, role)

    def place(self, tensor: Any) -> Any:
        return tensor

    def place_float32(self, make: Callable[[], Any]) -> Any:
        return None

    def pack(self, weights: list[Any], biases: Sequence[Any], role: Role, order: list[int] | None = None) -> Any:
        return None

    def pack_experts(self, name: str, experts: Iterable[Any], count: int, role: Role) -> Any:
        list(experts)


@dataclass(frozen=True)
class Loader:
    """Loads modules by the names that they have under `prefix`."""

    source: DeviceSource | ShapeSource
    prefix: str = ""
    role: Role = "ordinary"
    lora: LoraLayers | None = None  # which lists its linear layers, if they take adapters

    def under(self, name: str) -> Loader:
        """Returns a loader for what lies inside the module of this name."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def as_role(self, role: Role) -> Loader:
        """Returns a loader whose matrices are rounded as those of this role are."""
        return replace(self, role=role)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Returns a tensor's shape in the checkpoint, or None if it isn't there or the weights aren't at hand."""
        return self.source.stored.get(self.prefix + name)

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor as floats. It may be backed by the file, so keep only a copy."""
        return self.source.read(self.prefix + name, shape)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a copy of a tensor on the device, in the activations' dtype."""
        return self.source.place(self.read(name, *shape))

    def floats(self, name: str, *shape: int, change: Callable[[Tensor], Tensor] = lambda same: same) -> Tensor:
        """Returns a tensor on the device in float32, as `change` makes it."""
        stored = self.read(name, *shape)
        return self.source.place_float32(lambda: change(stored.float()))

    def ones(self, width: int) -> Tensor:
        """Returns the weight of a norm that has none."""
        return self.source.place_float32(lambda: [1.0] * width)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Makes a linear layer of tensors that the caller has read and rearranged."""
        matrices = self.source.pack([weight], () if bias is None else [bias], self.role)
        return Linear(self.source.kernels, matrices, len(weight), math.prod(weight.shape[1:]))

    def fused(
        self, modules: str, outputs: list[int], *inputs: int, bias: bool, order: list[int] | None = None
    ) -> Linear:
        """Loads projections that share an input as one linear layer. A convolution is flattened.

        `modules` has a name for each of `outputs`, with spaces between, or one name if they are stored as one. `order`
        lists the stored outputs that are wanted, where a family's order is not the one that the kernels know.
        """
        sizes = dict(zip(modules.split(), outputs if " " in modules else [sum(outputs)], strict=True))
        matrices = self.source.pack(*self._projections(sizes, inputs, bias=bias), self.role, order)
        linear = Linear(self.source.kernels, matrices, len(order) if order else sum(outputs), math.prod(inputs))
        named = {self.prefix + module: size for module, size in sizes.items()}
        return self.lora.adapt(linear, named, order) if self.lora else linear

    def linear(self, modules: str, outputs: int, *inputs: int, bias: bool = True) -> Linear:
        """Loads one linear layer, or several of one shape as `fused` does."""
        return self.fused(modules, [outputs] * len(modules.split()), *inputs, bias=bias)

    def experts(self, modules: str, count: int, outputs: int, inputs: int, *, bias: bool) -> Any:
        """Loads these projections of each numbered expert, fused, for `Experts`. It reads one expert at a time."""
        sizes = dict.fromkeys(modules.split(), outputs)
        each = (self.under(str(index))._projections(sizes, (inputs,), bias=bias) for index in range(count))
        return self.source.pack_experts(f"{self.prefix}*.{modules}", each, count, self.role)

    def embedding(self, tables: dict[str, int], width: int) -> Linear:
        """Loads tables of embeddings, given by name and length, end to end as one matrix.

        They may be stored in other lengths with the same sum: transformers joins them, and cuts them in half to save.
        """
        stored = {name: (self.stored_shape(name) or (0,))[0] for name in tables}
        tables = stored if sum(stored.values()) == sum(tables.values()) else tables
        shapes = {self.prefix + name: (rows, width) for name, rows in tables.items()}
        matrices = self.source.pack([self.source.read_joined(shapes, "vocabulary")], (), "vocabulary")
        return Linear(self.source.kernels, matrices, sum(tables.values()), width)

    def rms_norm(self, module: str, width: int, eps: float, *, offset: float = 0) -> NormLayer:
        """Loads an RMS norm. Some families store its weight less an `offset`, and the sum is kept in float32."""
        name = f"{module}.weight"
        weight = self.floats(name, width, change=lambda stored: stored + offset) if offset else self.tensor(name, width)
        return NormLayer(self.source.kernels, Norm(weight, float(eps)))

    def layer_norm(self, module: str, width: int, eps: float, *, bias: bool = True) -> NormLayer:
        weight = self.tensor(f"{module}.weight", width)
        shift = self.tensor(f"{module}.bias", width) if bias else None if weight is None else weight.new_zeros(width)
        return NormLayer(self.source.kernels, Norm(weight, float(eps), shift))

    def mlp(self, modules: str, sizes: tuple[int, int, int], activation: str, *, bias: bool = True) -> Mlp:
        """Loads a tower's MLP.

        The modules are up and down, or gate, up and down. The sizes are of the input, the middle and the output.
        """
        (up, down), (inputs, middle, outputs) = modules.rsplit(maxsplit=1), sizes
        _check.choice("hidden_act", activation, ("silu", "swish", *GELUS) if " " in up else GELUS)
        first, second = self.linear(up, middle, inputs, bias=bias), self.linear(down, outputs, middle, bias=bias)
        return Mlp(first, second, GELUS.get(activation))

    def _projections(self, sizes: dict[str, int], inputs: tuple[int, ...], *, bias: bool) -> Projections:
        """Reads the weights and the biases of modules, which are given with their numbers of outputs."""
        read, prefix = self.source.read_weight, self.prefix
        weights = [read(f"{prefix}{module}.weight", (size, *inputs), self.role) for module, size in sizes.items()]
        return weights, [self.read(f"{module}.bias", size) for module, size in sizes.items() if bias]
