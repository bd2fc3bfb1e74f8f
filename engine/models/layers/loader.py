"""Makes the modules of decoders and towers from named tensors. Every read states the shape that it expects."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from engine.kernels.interface import Gelu, Norm
from engine.models.layers.lora import LoraLayer, LoraLayers
from engine.models.layers.modules import Linear, Mlp, NormLayer
from engine.models.layers.rounding import Role
from engine.models.layers.shape_source import ShapeSource
from engine.models.layers.shard import (
    WHOLE,
    Collectives,
    Cut,
    Shard,
    Split,
    UncuttableInputs,
    own_places,
    sections,
)
from engine.models.layers.split_modules import ColumnParallelLinear, RowParallelLinear, SplitNorm
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.layers.device_source import DeviceSource, Projections

GELUS: dict[str, Gelu] = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "quick_gelu": "quick"}

_check = Validator(InvalidValue)


@dataclass(frozen=True)
class Loader:
    """Loads modules by the names that they have under `prefix`."""

    source: DeviceSource | ShapeSource
    prefix: str = ""
    role: Role = "ordinary"
    lora: LoraLayers | None = None  # which lists its linear layers, if they take adapters
    shard: Shard = WHOLE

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
        """Returns a tensor on the device in float32, as `change` makes it. The model's dtype doesn't round it."""
        stored = self.source.read_as_stored(self.prefix + name, shape)
        return self.source.place_float32(lambda: change(stored.float()))

    def ones(self, width: int) -> Tensor:
        """Returns the weight of a norm that has none."""
        return self.source.place_float32(lambda: [1.0] * width)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Makes a linear layer of tensors that the caller has read and rearranged."""
        matrices = self.source.pack([weight], () if bias is None else [bias], self.role)
        return Linear(self.source.kernels, matrices, len(weight), math.prod(weight.shape[1:]))

    def fused(
        self,
        modules: str,
        outputs: list[int],
        *inputs: int,
        bias: bool,
        order: list[int] | None = None,
        splits: Sequence[Split] = (),
    ) -> Linear:
        """Loads projections that share an input as one linear layer. A convolution is flattened.

        `modules` has a name for each of `outputs`, with spaces between, or one name if they are stored as one. `order`
        lists the stored outputs that are wanted, where a family's order is not the one that the kernels know. Those
        are the axes of `splits` end to end, and the layer has only this rank's part of each.
        """
        if not splits or self.shard.ranks == 1:
            return self._linear(modules, outputs, inputs, order, bias=bias)
        places = own_places(splits)
        return self._linear(modules, outputs, inputs, np.array(order)[places] if order else places, bias=bias)

    def linear(self, modules: str, outputs: int, *inputs: int, bias: bool = True) -> Linear:
        """Loads one linear layer, or several of one shape as `fused` does."""
        return self.fused(modules, [outputs] * len(modules.split()), *inputs, bias=bias)

    def row_parallel(self, module: str, outputs: int, inputs: Split, *, bias: bool) -> Linear:
        """Loads a linear layer that takes this rank's inputs, and gives every rank the whole result.

        If its quantized inputs can't be divided, the ranks divide its outputs, which takes one more collective.
        """
        if self.shard.ranks == 1:
            return self.linear(module, outputs, inputs.whole, bias=bias)
        try:
            own = self._linear(module, [outputs], (inputs.whole,), None, bias=bias, columns=inputs)
        except UncuttableInputs:
            return self.column_parallel(module, outputs, inputs.whole, bias=bias, given=inputs)
        return RowParallelLinear(own.kernels, (), outputs, inputs.size, own, self._collectives)

    def column_parallel(
        self, module: str, outputs: int, inputs: int, *, bias: bool, given: Split | None = None
    ) -> Linear:
        """Loads a linear layer whose outputs the ranks divide, and which gives every rank the whole result."""
        split = self.shard.split(outputs)
        return self._gathering(self.fused(module, [outputs], inputs, bias=bias, splits=[split]), split, given)

    def experts(self, count: int, middle: Split, width: int, *, bias: bool) -> tuple[Any, Any]:
        """Loads this rank's part of each numbered expert, for `Experts`: the gates and ups, and the down projections.

        With act-order a rank takes consecutive columns of the codes, and the gates and ups that feed those.
        """
        source, split = self.source, middle if self.shard.ranks > 1 else None
        is_reordered = bool(split) and source.input_order(f"{self.prefix}0.down_proj.weight") is not None

        def gate_up(expert: Loader) -> Projections:
            order = source.input_order(f"{expert.prefix}down_proj.weight") if is_reordered else None
            rows = None if not split else np.r_[split.own] if order is None else order[split.own]
            sizes = dict.fromkeys(("gate_proj", "up_proj"), middle.whole)
            return expert._projections(sizes, (width,), [(name, Cut(rows)) for name in sizes], bias=bias)

        def down(expert: Loader) -> Projections:
            cuts = [("down_proj", Cut(columns=split, as_stored=is_reordered))]
            return expert._projections({"down_proj": width}, (middle.whole,), cuts, bias=bias)

        each = [self.under(str(index)) for index in range(count)]
        return (
            source.pack_experts(f"{self.prefix}*.gate_proj up_proj", map(gate_up, each), count, self.role),
            source.pack_experts(f"{self.prefix}*.down_proj", map(down, each), count, self.role),
        )

    def summing(self, write: Callable[..., None]) -> Callable[..., None]:
        """Returns an operation that also adds up, over the ranks, what this one writes to its last argument."""
        kernels, ranks = self.source.kernels, self._collectives

        def summed(*arguments: Any) -> None:
            write(*arguments)
            kernels.call(partial(ranks.sum, arguments[-1]))

        return write if self.shard.ranks == 1 else summed

    def embedding(self, tables: dict[str, int], width: int) -> Linear:
        """Loads tables of embeddings, given by name and length, end to end as one matrix.

        They may be stored in other lengths with the same sum: transformers joins them, and cuts them in half to save.
        """
        stored = {name: (self.stored_shape(name) or (0,))[0] for name in tables}
        tables = stored if sum(stored.values()) == sum(tables.values()) else tables
        shapes = {self.prefix + name: (rows, width) for name, rows in tables.items()}
        split = self.shard.split(sum(tables.values()))
        cut = Cut(np.r_[split.own] if self.shard.ranks > 1 else None)
        matrices = self.source.pack([self.source.read_joined(shapes, "vocabulary", cut)], (), "vocabulary")
        return self._gathering(Linear(self.source.kernels, matrices, split.size, width), split)

    def rms_norm(self, module: str, width: int, eps: float, *, offset: float = 0) -> NormLayer:
        """Loads an RMS norm. Some families store its weight less an `offset`, and the sum is kept in float32."""
        name = f"{module}.weight"
        weight = self.floats(name, width, change=lambda stored: stored + offset) if offset else self.tensor(name, width)
        return NormLayer(self.source.kernels, Norm(weight, float(eps)))

    def split_norm(self, module: str, split: Split, eps: float) -> NormLayer:
        """Loads an RMS norm over all ranks' columns, which is applied in place to this rank's."""
        whole = self.rms_norm(module, split.whole, eps)
        return whole if self.shard.ranks == 1 else SplitNorm(whole.kernels, whole.norm, split, self._collectives)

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

    @property
    def _collectives(self) -> Collectives:
        return cast(Collectives, self.shard.collectives)  # which is None only in what is never run

    def _gathering(self, own: Linear, split: Split, given: Split | None = None) -> Linear:
        if self.shard.ranks == 1:
            return own
        return ColumnParallelLinear(own.kernels, (), split.whole, own.inputs, own, self._collectives, split, given)

    def _linear(
        self,
        modules: str,
        outputs: list[int],
        inputs: tuple[int, ...],
        order: list[int] | np.ndarray | None,
        *,
        bias: bool,
        columns: Split | None = None,
    ) -> Linear:
        wanted = sections(sizes := _sizes(modules.split(), outputs), order)
        cuts, stored = [(one.module, Cut(one.rows, columns)) for one in wanted], math.prod(inputs)
        matrices = self.source.pack(*self._projections(sizes, inputs, cuts, bias=bias), self.role)
        own, width = (columns.own, columns.size) if columns else (slice(None), stored)
        linear = Linear(self.source.kernels, matrices, sum(one.width for one in wanted), width)
        if not self.lora:
            return linear
        adapted = _sizes([name for module in sizes for name in self.lora.modules_of(self.prefix + module)], outputs)
        shapes = {module: (size, stored) for module, size in adapted.items()}
        return self.lora.adapt(linear, LoraLayer(width, own, shapes, sections(adapted, order)))

    def _projections(
        self, sizes: dict[str, int], inputs: tuple[int, ...], cuts: list[tuple[str, Cut]], *, bias: bool
    ) -> Projections:
        """Reads parts of the weights and the biases of modules, which are given with their numbers of outputs."""
        weights, biases = [], []
        for module, cut in cuts:
            name, size = f"{self.prefix}{module}.weight", sizes[module]
            weights.append(self.source.read_weight(name, (size, *inputs), self.role, cut))
            stored = self.read(f"{module}.bias", size) if bias else None
            if stored is not None and not (cut.columns and cut.columns.rank):  # a sum must have it only once
                biases.append(stored if cut.rows is None else stored[cut.rows])
        return weights, biases


def _sizes(modules: list[str], outputs: list[int]) -> dict[str, int]:
    """Returns each module's number of outputs. A single module has them all."""
    return dict(zip(modules, outputs if len(modules) > 1 else [sum(outputs)], strict=True))
