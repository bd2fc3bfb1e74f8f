"""The modules of a split model that call on the other ranks. Each is used just as the whole module would be."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from engine.kernels.interface import Gelu
from engine.models.layers.modules import Linear, NormLayer
from engine.models.layers.shard import Collectives, Split

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SplitLinear(Linear):
    """A linear layer of which this rank holds `own`. Every rank gets all of its outputs."""

    own: Linear
    ranks: Collectives


@dataclass(frozen=True)
class RowParallelLinear(SplitLinear):
    """Multiplies this rank's inputs, and adds up the ranks' products."""

    def __call__(self, x: Tensor, out: Tensor | None = None, gelu: Gelu | None = None) -> Tensor:
        assert gelu is None
        self.kernels.call(partial(self.ranks.sum, out := self.own(x, out)))
        return out


@dataclass(frozen=True)
class ColumnParallelLinear(SplitLinear):
    """Computes this rank's outputs, and gathers the others'. With `given`, it first gathers its inputs too."""

    split: Split
    given: Split | None = None

    def __call__(self, x: Tensor, out: Tensor | None = None, gelu: Gelu | None = None) -> Tensor:
        assert out is not None
        if self.given:
            self.kernels.call(partial(self.ranks.gather, x, self.given, x := self.ranks.scratch(x, self.given.whole)))
        self.kernels.call(partial(self.ranks.gather, self.own(x, out[:, self.split.own], gelu), self.split, out))
        return out

    def embed(self, token_ids: Tensor, out: Tensor) -> None:
        """Each rank writes the rows that it holds, and zeros for the rest."""

        def look_up() -> None:
            places = token_ids - self.split.own.start
            self.own.embed(nearest := places.clamp(0, self.split.size - 1), out)
            self.ranks.sum(out.masked_fill_((nearest != places)[:, None], 0))

        self.kernels.call(look_up)


@dataclass(frozen=True)
class SplitNorm(NormLayer):
    """A norm over columns of which each rank has some."""

    split: Split
    ranks: Collectives

    def __call__(self, x: Tensor, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert addend is None and out is x
        whole = self.ranks.scratch(x, self.split.whole)

        def normalise() -> None:
            self.ranks.gather(x, self.split, whole)
            self.kernels.add_norm(None, whole, self.norm, whole)
            x.copy_(whole[:, self.split.own])

        self.kernels.call(normalise)
        return x
