"""What every encoder provides, and the parts that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from engine.kernels.interface import AttentionMask, Heads
from engine.models.layers.loader import Loader
from engine.models.layers.parts import Activations
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

if TYPE_CHECKING:
    from torch import Tensor

Stage = Callable[[Mapping[str, "Tensor"], Activations], None]

_check = Validator(InvalidValue)


class PackedBatch(NamedTuple):
    """The inputs of one step, end to end with no padding."""

    token_ids: np.ndarray  # int32 [rows]
    type_ids: np.ndarray  # uint8 [rows]
    lengths: np.ndarray  # int32 [inputs]
    skipped: np.ndarray  # int32 [inputs]: the first tokens that pooling leaves out
    bounds: np.ndarray  # int32 [inputs + 1]: each one's first row, and then the number of rows

    @classmethod
    def of(cls, token_ids: np.ndarray, type_ids: np.ndarray, lengths: np.ndarray, skipped: np.ndarray) -> PackedBatch:
        bounds = np.zeros(len(lengths) + 1, np.int32)
        bounds[1:] = lengths.cumsum()
        return cls(token_ids, type_ids, lengths, skipped, bounds)

    def positions(self) -> np.ndarray:
        """Returns each row's place in its input."""
        return np.arange(len(self.token_ids)) - self.bounds[:-1].repeat(self.lengths)


class PackedModel(Protocol):
    """A model whose stages, run in order, leave each token's hidden state in `x.normed`.

    Built from a `ShapeSource`, it only lists its tensors.
    """

    buffers: dict[str, int]  # the width of each of `Activations`; a name that ends in "rotations" is float32
    stages: list[Stage]  # the embeddings, and then about a layer each. Other steps may run between two

    def prepare(self, window: int, rows: int, inputs: int) -> None:
        """Allocates what steps of at most so many rows and inputs need beside the buffers."""

    def describe(self, batch: PackedBatch) -> dict[str, np.ndarray]:
        """Returns the integers that the stages read, by name."""


@dataclass(frozen=True, kw_only=True)
class EncoderShape:
    """The sizes that every encoder's config gives."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: Heads
    positions: int

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> EncoderShape:
        """Reads the sizes. Raises `InvalidValue` for one that is missing or impossible."""
        for name in ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"):
            _check.integer(name, config.get(name), 1, 2**24)
        for name in ("num_hidden_layers", "num_attention_heads"):
            _check.integer(name, config.get(name), 1, 1024)
        width, heads = config["hidden_size"], config["num_attention_heads"]
        if width % heads:
            _check.refuse("num_attention_heads", heads, f"a divisor of hidden_size ({width})")
        return cls(
            vocab_size=config["vocab_size"],
            width=width,
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=Heads(heads, heads, width // heads),
            positions=config["max_position_embeddings"],
        )


class EncoderAttention:
    """Bidirectional attention within each input, from `x.normed` to `x.update`."""

    def __init__(
        self, load: Loader, shape: EncoderShape, *, qkv: str, out: str, bias: bool = True, window: int | None = None
    ) -> None:
        self._kernels, self._heads, self._mask = load.source.kernels, shape.heads, AttentionMask(window=window)
        self._qkv = load.fused(qkv, [shape.width] * 3, shape.width, bias=bias)
        self._out = load.linear(out, shape.width, shape.width, bias=bias)

    def run(self, x: Activations, bounds: Tensor, rotations: Tensor | None = None) -> None:
        self._qkv(x.normed, out=x.qkv)
        if rotations is not None:
            self._kernels.rotate(x.qkv[:, : 2 * x.normed.shape[1]], rotations)
        self._kernels.varlen_attention(x.qkv, bounds, self._heads, self._mask, x.attended)
        self._out(x.attended, out=x.update)
