"""The types of linear weights that `Kernels.pack` takes. A reader of a file format converts into one of them.

The first axis of each tensor is the outputs, so all types are joined and split along it in one way, with no rounding.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

SMALLEST_GROUP = 16  # every group and block is a multiple of this
LARGEST_INTEGER = 4096  # that a code's value times its multiplier may be, in size


@dataclass(frozen=True, eq=False)
class _Weight:
    """What the types share. The first field is [outputs, inputs]."""

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and the inputs."""
        outputs, inputs = getattr(self, fields(self)[0].name).shape
        return outputs, inputs

    def by_output(self) -> dict[str, Tensor]:
        """Returns the fields that have a row for each output."""
        return {name: one for name, one in vars(self).items() if isinstance(one, Tensor) and one.dim() == 2}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Returns a weight in which each field that has a row for each output is changed."""
        return replace(self, **{name: change(one) for name, one in self.by_output().items()})

    def rows(self, chosen: slice | list[int] | np.ndarray | Tensor) -> Self:
        """Returns the weights of some outputs."""
        return self.map(lambda one: one[chosen])

    def to(self, device: torch.device) -> Self:
        """Returns a copy on a device."""
        tensors = {name: one for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **{name: one.to(device, copy=True) for name, one in tensors.items()})


@dataclass(frozen=True, eq=False)
class DenseWeight(_Weight):
    """A linear layer's weights as floats."""

    values: Tensor  # [outputs, inputs]

    def dequantize(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedWeight(_Weight):
    """A linear layer's weights as small integers, with scales that runs of consecutive inputs share.

    A weight is scale * multiplier * value - offset * offset multiplier. Its value is `table[code]`, or else
    `code - zero`. Scales and offsets are floats, one for each `block` of inputs. Multipliers are integers, one for each
    `group`, which divides the block. Missing multipliers are 1, and the last block and group may be short.
    """

    codes: Tensor  # uint8 [outputs, inputs], one to a byte until the kernels pack them
    bits: int  # 2, 3, 4, 5, 6 or 8
    zero: int = 0
    table: tuple[int, ...] | None = None  # 16 values that fit int8, for 4-bit codes
    block: int
    scales: Tensor  # float16, bfloat16 or float32 [outputs, blocks]
    offsets: Tensor | None = None  # like the scales, and of their dtype
    group: int
    multipliers: Tensor | None = None  # int8 [outputs, groups]
    offset_multipliers: Tensor | None = None  # int8 [outputs, groups]
    input_order: Tensor | None = None  # int32 [inputs]: the input that each column of the codes multiplies

    def dequantize(self) -> Tensor:
        """Returns the float32 [outputs, inputs] matrix that this stands for."""
        inputs = self.shape[1]

        def spread(factors: Tensor, multipliers: Tensor | None) -> Tensor:
            wide = _repeat(factors, self.block, inputs)
            return wide if multipliers is None else wide * _repeat(multipliers, self.group, inputs)

        if self.table:
            values = torch.tensor(self.table, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        else:
            values = self.codes.float() - self.zero
        values *= spread(self.scales, self.multipliers)
        if self.offsets is not None:
            values -= spread(self.offsets, self.offset_multipliers)
        return values if self.input_order is None else values[:, self.input_order.argsort()]

    def columns(self, chosen: slice) -> "GroupedWeight":
        """Returns some columns of the codes, from a multiple of `SMALLEST_GROUP`, with no order of inputs.

        Where that cuts a block or a group, they become smaller, and their factors are repeated.
        """
        block = _aligned(self.block, chosen)
        group = math.gcd(_aligned(self.group, chosen), block)
        spans = dict.fromkeys(("scales", "offsets"), (self.block, block)) | {"codes": (1, 1)}
        cut = {name: _cut(one, chosen, *spans.get(name, (self.group, group))) for name, one in self.by_output().items()}
        return replace(self, **cut, block=block, group=group, input_order=None)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8Weight(_Weight):
    """A linear layer's weights as 8-bit floats, with a scale for each `block` of inputs. The last may be short."""

    values: Tensor  # uint8 [outputs, inputs], which are the bits of float8_e4m3fn
    block: int  # a multiple of `SMALLEST_GROUP`, unless it is all the inputs
    scales: Tensor  # float32 [outputs, blocks]

    def dequantize(self) -> Tensor:
        """Returns the float32 [outputs, inputs] matrix that this stands for."""
        return self.values.view(torch.float8_e4m3fn).float() * _repeat(self.scales, self.block, self.shape[1])

    def columns(self, chosen: slice) -> "Fp8Weight":
        """Returns the weights of some inputs, from a multiple of `SMALLEST_GROUP`."""
        block = min(_aligned(self.block, chosen), chosen.stop - chosen.start)
        scales = _cut(self.scales, chosen, self.block, block)
        return Fp8Weight(values=self.values[:, chosen].contiguous(), block=block, scales=scales)


QuantizedWeight = GroupedWeight | Fp8Weight
LinearWeight = DenseWeight | QuantizedWeight


def join(parts: Sequence[LinearWeight]) -> list[LinearWeight]:
    """Puts weights end to end along their outputs, as few weights as their layouts allow."""
    return [_concatenate(list(run)) for _, run in itertools.groupby(parts, _layout)]


def join_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along their first axis. A single one isn't copied."""
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]


def packing(weight: LinearWeight) -> list[Any]:
    """Returns all that experts must have in common to be packed together. Their orders of inputs may differ."""
    return [type(weight), *(one.dtype if isinstance(one, Tensor) else one for one in vars(weight).values())]


def _layout(weight: LinearWeight) -> list[Any]:
    """Returns all that weights must have in common to be joined."""
    dtypes = {name: one.dtype for name, one in weight.by_output().items()}
    shared = (dtypes.get(name, one) for name, one in vars(weight).items())
    return [type(weight), *(one.tolist() if isinstance(one, Tensor) else one for one in shared)]


def _concatenate(parts: list[LinearWeight]) -> LinearWeight:
    tensors: dict[str, Any] = {name: join_rows([getattr(one, name) for one in parts]) for name in parts[0].by_output()}
    return replace(parts[0], **tensors)


def _aligned(span: int, chosen: slice) -> int:
    """Returns the longest span, counted from the first chosen input, whose inputs always share one of these spans."""
    return span if chosen.start // span == (chosen.stop - 1) // span else math.gcd(span, chosen.start)


def _cut(factors: Tensor, chosen: slice, given: int, wanted: int) -> Tensor:
    """Returns a factor for each `wanted` of the chosen inputs, from one for each `given` of all."""
    if given == 1:
        return factors[:, chosen].contiguous()
    return factors.index_select(1, torch.arange(chosen.start, chosen.stop, wanted, device=factors.device) // given)


def _repeat(factors: Tensor, times: int, inputs: int) -> Tensor:
    return factors.float().repeat_interleave(times, dim=1)[:, :inputs]
