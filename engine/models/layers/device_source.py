"""Carries a checkpoint's tensors to a device, for a `Loader`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.weights import Shapes, Weights
from engine.host.machine import release_freed_memory
from engine.kernels.interface import Kernels, Matrix
from engine.kernels.quantization import BLOCK
from engine.kernels.rounding import linear_weight
from engine.kernels.weights import (
    SMALLEST_GROUP,
    GroupedWeight,
    LinearWeight,
    QuantizedWeight,
    join,
    join_rows,
    packing,
)
from engine.models.layers.rounding import NO_ROUNDING, Role, Rounding
from engine.models.layers.shard import UNCUT, Cut, Split, UncuttableInputs
from engine.types.errors import UnsupportedModel

Projections = tuple[list[Tensor | QuantizedWeight], list[Tensor]]  # the weights and any biases, to be fused


@dataclass(frozen=True)
class DeviceSource:
    """Reads real tensors, converts them to `narrow_to`, and rounds the matrices as `rounding` says."""

    weights: Weights
    kernels: Kernels
    narrow_to: torch.dtype | None
    rounding: Rounding = NO_ROUNDING

    @property
    def stored(self) -> Shapes:
        return self.weights.shapes

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor on the host. Its shape was checked with all the others, before any was read."""
        stored = self.read_weight(name, shape, "exact")
        return stored if isinstance(stored, Tensor) else stored.dequantize()

    def read_as_stored(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor as `read` does, in the dtype that it has in the checkpoint."""
        return replace(self, narrow_to=None).read(name, shape)

    def read_weight(self, name: str, shape: tuple[int, ...], role: Role, cut: Cut = UNCUT) -> Tensor | QuantizedWeight:
        """Returns a part of a linear layer's weights as `read` does, but leaves quantized ones as they are.

        Floats are cut before they are converted, so no more of the file is touched. Raises `UncuttableInputs`.
        """
        stored = self.weights.read(name)
        if cut.rows is not None:
            stored = stored[cut.rows] if isinstance(stored, Tensor) else stored.rows(cut.rows)
        if cut.columns:
            stored = self._own_columns(name, stored, role, cut.columns, as_stored=cut.as_stored)
        return stored.to(dtype=self.narrow_to) if isinstance(stored, Tensor) else stored

    def read_joined(self, shapes: Shapes, role: Role, cut: Cut) -> Tensor | QuantizedWeight:
        """Returns some rows of weights that lie end to end, as one that is rounded in one way. Several are floats."""
        if len(shapes) == 1:
            return self.read_weight(*next(iter(shapes.items())), role, cut)
        joined = torch.cat([self.read(name, shape) for name, shape in shapes.items()])
        return joined if cut.rows is None else joined[cut.rows]

    def input_order(self, name: str) -> np.ndarray | None:
        """Returns the input that each column of a matrix multiplies, if it is stored with act-order."""
        order = getattr(self.weights.read(name), "input_order", None)
        return None if order is None else order.long().numpy()

    def place(self, tensor: Tensor) -> Tensor:
        """Returns a copy on the device, in the activations' dtype."""
        return tensor.to(self.kernels.device, self.kernels.dtype, copy=True)

    def place_float32(self, make: Callable[[], Tensor | list[float]]) -> Tensor:
        """Returns a contiguous float32 copy on the device, of values that a `ShapeSource` would never make."""
        return torch.as_tensor(make()).to(self.kernels.device, torch.float32, copy=True).contiguous()

    def pack(self, weights: Sequence[Tensor | QuantizedWeight], biases: Sequence[Tensor], role: Role) -> list[Matrix]:
        """Joins weights along their outputs, and packs them for the kernels. Only floats are rounded."""
        release_freed_memory()  # or what reading earlier weights left behind would add to the peak
        parts = self._join(weights, role)
        shares = join_rows(biases).split([part.shape[0] for part in parts]) if biases else [None] * len(parts)
        return [self.kernels.pack(part, bias) for part, bias in zip(parts, shares, strict=True)]

    def pack_experts(self, name: str, experts: Iterable[Projections], count: int, role: Role) -> Any:
        """Packs each expert as it is read. Raises `UnsupportedModel` unless all are stored in one way."""

        def joined() -> Iterator[tuple[LinearWeight, Tensor | None]]:
            first = None
            for index, (weights, biases) in enumerate(experts):
                weight, *others = self._join(weights, role)
                if others or packing(weight) != (first := first or packing(weight)):
                    raise UnsupportedModel(
                        f"{name.replace(' ', ' and ')} must be stored in one way for all experts, with one order of "
                        f"inputs within an expert. Expert {index} differs."
                    )
                yield weight, join_rows(biases) if biases else None

        release_freed_memory()
        return self.kernels.pack_experts(joined(), count)

    def _own_columns(
        self, name: str, stored: Tensor | QuantizedWeight, role: Role, split: Split, *, as_stored: bool
    ) -> Tensor | QuantizedWeight:
        """Returns this rank's inputs. Floats are rounded in the blocks that they have in the whole matrix."""
        own = split.own
        if isinstance(stored, Tensor) and not self.rounding.scheme(role):
            return stored[:, own]
        is_reordered = getattr(stored, "input_order", None) is not None and not as_stored
        if is_reordered or any(part.start % SMALLEST_GROUP for part in split.parts):
            raise UncuttableInputs(
                f"tensor_parallel_size is {len(split.parts)}, and the {split.whole} inputs of {name} can't be divided "
                f"so: a quantized expert needs at least {SMALLEST_GROUP} on each rank, and all one kind of order."
            )
        if not isinstance(stored, Tensor):
            return stored.columns(own)
        first = own.start // BLOCK * BLOCK
        rounded = self._typed(stored[:, first : own.stop + -own.stop % BLOCK].to(dtype=self.narrow_to), role)
        assert isinstance(rounded, GroupedWeight)
        return rounded.columns(slice(own.start - first, own.stop - first))

    def _join(self, weights: Sequence[Tensor | QuantizedWeight], role: Role) -> list[LinearWeight]:
        floats = [one.dtype for one in weights if isinstance(one, Tensor)]
        dtype = floats[0] if len(set(floats)) == 1 else torch.float32
        return join([self._typed(one.to(dtype), role) if isinstance(one, Tensor) else one for one in weights])

    def _typed(self, values: Tensor, role: Role) -> LinearWeight:
        return linear_weight(values.flatten(1).contiguous(), self.rounding.scheme(role), self.kernels.device)
