"""The layers that follow pooling. Each is described without torch, and `load` makes a function of float32 rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engine.models.layers.loader import Loader
from engine.models.layers.modules import Linear, NormLayer

Rows = Callable[[np.ndarray], np.ndarray]


def normalize(rows: np.ndarray) -> np.ndarray:
    """Scales each row to a length of 1."""
    return rows / np.maximum(np.sqrt(np.square(rows).sum(axis=1, keepdims=True)), 1e-12)


def _softmax(rows: np.ndarray) -> np.ndarray:
    powers = np.exp(rows - rows.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _sigmoid(rows: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -rows))


ACTIVATIONS: dict[str, Rows] = {  # by the names of torch's classes
    "Identity": lambda rows: rows,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Softmax": _softmax,
    "ReLU": lambda rows: np.maximum(rows, 0),
    "SiLU": lambda rows: rows * _sigmoid(rows),
}


def _through(layer: Linear | NormLayer, rows: np.ndarray, *, gelu: bool = False) -> np.ndarray:
    """Runs rows through a layer on its device, whose kernels give a row the same sums alone and among others."""
    import torch  # a model is sized without it

    out = layer(torch.tensor(rows, dtype=layer.kernels.dtype, device=layer.kernels.device))
    if gelu:
        layer.kernels.gelu(out, "exact")
    return out.float().cpu().numpy()


@dataclass(frozen=True)
class DenseLayer:
    """A linear layer and its activation, which is "GELU" or one of `ACTIVATIONS`."""

    name: str
    inputs: int
    outputs: int
    activation: str = "Identity"
    bias: bool = True

    def load(self, load: Loader) -> Rows:
        linear = load.linear(self.name, self.outputs, self.inputs, bias=self.bias)
        activation = ACTIVATIONS["Identity" if self.activation == "GELU" else self.activation]
        return lambda rows: activation(_through(linear, rows, gelu=self.activation == "GELU"))


@dataclass(frozen=True)
class HeadNorm:
    """A layer norm, or with no name, a scaling to a length of 1."""

    name: str | None
    outputs: int
    eps: float = 1e-5
    bias: bool = True

    def load(self, load: Loader) -> Rows:
        if self.name is None:
            return normalize
        norm = load.layer_norm(self.name, self.outputs, self.eps, bias=self.bias)
        return lambda rows: _through(norm, rows)


@dataclass(frozen=True)
class TokenLogits:
    """A language model's logits of a few tokens, or with `difference`, the second's less the first's."""

    name: str  # of the tensor that has a row for each token
    shape: tuple[int, int]
    token_ids: tuple[int, ...]
    difference: bool

    @property
    def outputs(self) -> int:
        return 1 if self.difference else len(self.token_ids)

    def load(self, load: Loader) -> Rows:
        if (table := load.read(self.name, *self.shape)) is None:  # it is only being measured
            return ACTIVATIONS["Identity"]
        weight = table[list(self.token_ids)].float()
        linear = load.pack((weight[1:] - weight[:1] if self.difference else weight).to(load.source.kernels.dtype))
        return lambda rows: _through(linear, rows)


HeadLayer = DenseLayer | HeadNorm | TokenLogits
