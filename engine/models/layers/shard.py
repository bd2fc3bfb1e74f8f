"""Which part of a model one rank holds, under tensor parallelism. Needs no torch.

A rank has some of each mixer's heads, some of each MLP's middle and some of the vocabulary. Rank 0 never has less than
another, so what fits there fits everywhere. A model that isn't split is the one shard `WHOLE`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from engine.types.errors import InvalidConfig, UnsupportedModel

if TYPE_CHECKING:
    from torch import Tensor

GROUPS = (256, 128, 64, 32, 16)  # the usual numbers of inputs that share a quantized scale
UNEVENNESS = 1 / 16  # by which a rank's part may be larger, so that no such group is cut


@dataclass(frozen=True)
class Split:
    """How the ranks divide an axis. Two parts are the same where heads are repeated."""

    parts: tuple[range, ...]  # by rank
    rank: int

    @property
    def own(self) -> slice:
        return slice(self.parts[self.rank].start, self.parts[self.rank].stop)

    @property
    def size(self) -> int:
        """The length of this rank's part."""
        return len(self.parts[self.rank])

    @property
    def whole(self) -> int:
        return self.parts[-1].stop

    def times(self, factor: int) -> Split:
        """Returns the split of an axis that has so many places for each of this one's."""
        return Split(tuple(range(part.start * factor, part.stop * factor) for part in self.parts), self.rank)


class Collectives(Protocol):
    """What the ranks do together. Each calls them in the same order, and gets the same bits."""

    def sum(self, x: Tensor) -> None:
        """Replaces a contiguous tensor with its sum over the ranks."""

    def gather(self, own: Tensor, split: Split, out: Tensor) -> None:
        """Writes each rank's columns to their place in `out`, of which `own` may be a view."""

    def scratch(self, like: Tensor, width: int) -> Tensor:
        """Returns a buffer of that many rows, which a captured step may keep. The next caller gets the same."""


@dataclass(frozen=True)
class Shard:
    """One rank's place among those that hold a model. A model that is only measured has no `collectives`."""

    rank: int = 0
    ranks: int = 1
    collectives: Collectives | None = field(default=None, compare=False)

    def split(self, size: int) -> Split:
        """Divides an axis about evenly, at multiples of the largest of `GROUPS` that allows."""
        if size < self.ranks:
            raise _refusal(self.ranks, f"the model has a layer that is only {size} wide")
        possible = [self._deal(size, unit) for unit in GROUPS if size >= unit * self.ranks] or [self._deal(size, 1)]
        most = (1 + UNEVENNESS) * size / self.ranks
        return next((one for one in possible if len(one.parts[0]) <= most), possible[-1])

    def split_heads(self, heads: int, shared: int, *, may_be_odd: bool = False) -> tuple[Split, Split]:
        """Divides heads, and the KV heads that runs of them share, which are repeated if there are fewer than ranks.

        With `may_be_odd`, two ranks also take an odd number of KV heads. Raises `InvalidConfig`.
        """

        def divides(ranks: int) -> bool:
            is_even = heads % ranks == 0 and (shared % ranks == 0 or ranks % shared == 0)
            return is_even or (may_be_odd and ranks == 2 <= shared)

        if not divides(self.ranks):
            sizes = ", ".join(str(ranks) for ranks in range(1, min(heads, 16) + 1) if divides(ranks))
            reason = f"that doesn't divide the model's {heads} attention heads and {shared} KV heads"
            raise _refusal(self.ranks, f"{reason}. These sizes do: {sizes}")
        if shared >= self.ranks:
            return (dealt := self._deal(shared, 1)).times(heads // shared), dealt
        firsts = (rank * shared // self.ranks for rank in range(self.ranks))
        return self._deal(heads, 1), Split(tuple(range(first, first + 1) for first in firsts), self.rank)

    def _deal(self, size: int, unit: int) -> Split:
        each, more = divmod(-(-size // unit), self.ranks)
        bounds = [min((rank * each + min(rank, more)) * unit, size) for rank in range(self.ranks + 1)]
        return Split(tuple(range(*both) for both in pairwise(bounds)), self.rank)


WHOLE = Shard()


class Cut(NamedTuple):
    """What is wanted of a stored matrix. None is all."""

    rows: np.ndarray | None = None
    columns: Split | None = None
    as_stored: bool = False  # whether the columns are counted in the order of its codes, which act-order changes


UNCUT = Cut()


class UncuttableInputs(UnsupportedModel):
    """A quantized matrix's inputs can't be divided as asked, because a rank would get a part of every group."""


class Section(NamedTuple):
    """Consecutive outputs of a linear layer that come from one stored module."""

    module: str
    width: int
    rows: np.ndarray | None  # of the module's weight, unless they are all of them in order


def own_places(splits: Sequence[Split]) -> np.ndarray:
    """Returns this rank's places on an axis that is these axes end to end."""
    starts = np.cumsum([0, *(one.whole for one in splits)])
    return np.concatenate([np.r_[one.own] + start for one, start in zip(splits, starts, strict=False)])


def sections(outputs: Mapping[str, int], order: Sequence[int] | np.ndarray | None) -> list[Section]:
    """Returns where the outputs in `order` come from, among modules of these sizes that lie end to end."""
    if order is None:
        return [Section(name, size, None) for name, size in outputs.items()]
    names, starts, wanted, found = list(outputs), np.cumsum([0, *outputs.values()]), np.array(order), []
    for run in np.split(wanted, np.flatnonzero(np.diff(starts.searchsorted(wanted, "right"))) + 1):
        place = starts.searchsorted(run[0], "right") - 1
        name, rows = names[place], run - starts[place]
        found.append(Section(name, len(rows), None if np.array_equal(rows, np.arange(outputs[name])) else rows))
    return found


def _refusal(ranks: int, reason: str) -> InvalidConfig:
    return InvalidConfig(f"tensor_parallel_size is {ranks}, and {reason}.", "tensor_parallel_size")
