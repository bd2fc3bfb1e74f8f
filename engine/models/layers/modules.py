"""The small modules that a `Loader` makes. Each allocates its result, unless it is given a buffer as `out`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.kernels.interface import Gelu, Kernels, Matrix, Norm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Linear:
    """A linear layer, packed for its kernels. Fused projections whose layouts differ stay separate matrices."""

    kernels: Kernels
    matrices: Sequence[Matrix]
    outputs: int
    inputs: int

    @property
    def flops(self) -> int:
        """The arithmetic for one row."""
        return 2 * self.outputs * self.inputs

    def __call__(self, x: Tensor, out: Tensor | None = None, gelu: Gelu | None = None) -> Tensor:
        out, first = x.new_empty(len(x), self.outputs) if out is None else out, 0
        assert x.shape[1:] == (self.inputs,) and out.shape == (len(x), self.outputs)  # the kernels check nothing
        x = x.contiguous()
        for matrix in self.matrices:
            own = out if len(self.matrices) == 1 else out[:, first : first + matrix.outputs]
            self.kernels.linear(x, matrix, own, gelu)
            first += matrix.outputs
        return out

    def embed(self, token_ids: Tensor, out: Tensor) -> None:
        """Copies each token's row of the matrix to `out`."""
        (table,) = self.matrices
        self.kernels.embed(token_ids, table, out)


@dataclass(frozen=True)
class NormLayer:
    """An RMS norm, or a layer norm if it has a bias."""

    kernels: Kernels
    norm: Norm

    def __call__(self, x: Tensor, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Adds `addend` into `x`, and then returns `x` normalised."""
        out = x.new_empty(x.shape) if out is None else out
        self.kernels.add_norm(addend, x, self.norm, out)
        return out


@dataclass(frozen=True)
class Mlp:
    """A tower's MLP: two linear layers with a GELU between them, or else a gate, which is SiLU by default."""

    up: Linear  # with any gate before it
    down: Linear
    gelu: Gelu | None = None

    @property
    def flops(self) -> int:
        """The arithmetic for one row."""
        return self.up.flops + self.down.flops

    def __call__(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        if self.gelu and self.up.outputs == self.down.inputs:
            self.up.kernels.gelu(hidden, self.gelu)
            return self.down(hidden)
        gated = x.new_empty(len(x), self.down.inputs)
        if self.gelu:
            self.up.kernels.gated_gelu(hidden, self.gelu, gated)
        else:
            self.up.kernels.gated_silu(hidden, gated)
        return self.down(gated)
