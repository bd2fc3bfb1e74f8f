"""The layers that towers are made of, and the loader that makes them. All arithmetic goes through the kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.kernels.interface import Gelu, Kernels, Matrix, Norm
from engine.models.tensors import Shapes
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

GELUS: dict[str, Gelu] = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "quick_gelu": "quick"}

_check = Validator(InvalidValue)


@dataclass(frozen=True)
class Linear:
    kernels: Kernels
    matrix: Matrix
    outputs: int
    inputs: int

    @property
    def flops(self) -> int:
        """For one row."""
        return 2 * self.outputs * self.inputs

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), self.outputs) if out is None else out
        self.kernels.linear(x.contiguous(), self.matrix, out)
        return out


@dataclass(frozen=True)
class NormLayer:
    kernels: Kernels
    norm: Norm

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """`addend` is first added into `x`."""
        out = torch.empty_like(x)
        operation = self.kernels.add_rms_norm if self.norm.bias is None else self.kernels.add_layer_norm
        operation(addend, x, self.norm, out)
        return out


@dataclass(frozen=True)
class Mlp:
    up: Linear  # with the gate before it, unless there is a GELU
    down: Linear
    gelu: Gelu | None = None

    @property
    def flops(self) -> int:
        return self.up.flops + self.down.flops

    def __call__(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        if self.gelu:
            self.up.kernels.gelu(hidden, self.gelu)
            return self.down(hidden)
        self.up.kernels.gated_silu(hidden, gated := x.new_empty(len(x), self.down.inputs))
        return self.down(gated)


@dataclass(frozen=True)
class Loader:
    """Every read states the shape that it expects, so building a tower also lists its tensors."""

    source: Callable[[str, tuple[int, ...]], Tensor]
    stored: Shapes  # empty while the weights aren't at hand
    kernels: Kernels
    prefix: str = ""

    def under(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self.stored.get(self.prefix + name)

    def read(self, name: str, *shape: int) -> Tensor:
        """As stored. It may be backed by the file, so keep only a copy."""
        for size in shape:
            _check.integer(f"each size of {self.prefix}{name}", size, 1, 2**24)
        return self.source(self.prefix + name, shape)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.read(name, *shape).to(self.kernels.device, self.kernels.dtype, copy=True)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        weight = weight.flatten(1).contiguous()
        return Linear(self.kernels, self.kernels.pack(weight, bias), *weight.shape)

    def linear(self, modules: str, *shape: int, bias: bool = True) -> Linear:
        """Several modules of one shape, with spaces between their names, are fused. A convolution is flattened."""
        weights = [self.read(f"{module}.weight", *shape) for module in modules.split()]
        biases = torch.cat([self.read(f"{module}.bias", shape[0]) for module in modules.split()]) if bias else None
        return self.pack(torch.cat(weights), biases)

    def rms_norm(self, module: str, width: int, eps: float) -> NormLayer:
        return NormLayer(self.kernels, Norm(self.tensor(f"{module}.weight", width), float(eps)))

    def layer_norm(self, module: str, width: int, eps: float) -> NormLayer:
        weight, bias = self.tensor(f"{module}.weight", width), self.tensor(f"{module}.bias", width)
        return NormLayer(self.kernels, Norm(weight, float(eps), bias))

    def mlp(self, modules: str, sizes: tuple[int, int, int], activation: str, *, bias: bool = True) -> Mlp:
        """The modules are up and down, or gate, up and down; the sizes are of the input, the middle and the output."""
        (up, down), (inputs, middle, outputs) = modules.rsplit(maxsplit=1), sizes
        _check.choice("hidden_act", activation, ("silu", "swish") if " " in up else GELUS)
        first, second = self.linear(up, middle, inputs, bias=bias), self.linear(down, outputs, middle, bias=bias)
        return Mlp(first, second, GELUS.get(activation))
