"""What the operations on experts, recurrent states and LoRA adapters take. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

NO_ADAPTER = -1  # a row of the base model


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gate: g * sigmoid(alpha * g) * (u + 1), where g is at most `limit`, and u at most that in size."""

    alpha: float
    limit: float


Gelu = Literal["exact", "tanh", "quick"]
Gate = Literal["silu"] | Gelu | ClampedSwiglu


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A layer's gated MLPs, of which each row goes through the `top_k` that its router's logits favour.

    Among equal logits the lowest expert comes first. An expert's weight is its softmax probability, times its scale.
    """

    gate_up: Any  # from `Kernels.pack_experts`: each expert's gate, and then its up projection
    down: Any
    count: int
    middle: int  # the width between the two
    top_k: int
    gate: Gate = "silu"
    normalized: bool = True  # whether the softmax is over the chosen experts, rather than over all
    scales: Tensor | None = None  # float32 [count]


@dataclass(frozen=True, kw_only=True)
class DeltaHeads:
    """The sizes of a gated delta rule. Consecutive value heads share a key head."""

    keys: int
    values: int
    key_size: int
    value_size: int
    taps: int  # of the causal convolution before it

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which are convolved."""
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def projected_width(self) -> int:
        """The width of those, then the output's gates, then each value head's b, and then its a."""
        return self.channels + self.values * (self.value_size + 2)

    def state_values(self, panel: int = 1) -> int:
        """Returns the float32 values in one sequence's state. The CPU's kernels pad value heads to whole panels."""
        return self.values * self.key_size * -(-self.value_size // panel) * panel + (self.taps - 1) * self.channels


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """The parameters of a gated delta rule, all float32.

    Queries, keys and values are convolved, and go through SiLU. Each query and key is divided by
    sqrt(its squared length + 1e-6), and a query also by sqrt(its size). Then for each token and value head:

        S *= exp(decay * softplus(a + time_bias));  S += k (sigmoid(b) (v - k S));  out = rms_norm(q S) * silu(gate)
    """

    convolution: Tensor  # [taps, channels], whose last row multiplies the token itself
    decay: Tensor  # [value heads], negative
    time_bias: Tensor  # [value heads]
    norm_weight: Tensor  # [value size]
    norm_eps: float


@dataclass(frozen=True)
class LayerStates:
    """One layer's recurrent states, a slot for each, in the layout of the kernels that made them. Both are float32."""

    matrices: Tensor  # [slots, value heads, key size, value size], as the reference lays them out
    recent: Tensor  # [slots, taps - 1, channels]: the last inputs of the convolution, oldest first
    heads: DeltaHeads


class StateSpan(NamedTuple):
    """All of one sequence's rows in a step, and the slots of its state. Padding has no rows, and changes nothing.

    `source` may be `target`. No slot that one span writes is read or written by another span of the step.
    """

    first_row: int
    rows: int
    source: int  # holds the state before the first row. With NO_SLOT that is zeros
    target: int  # gets the state after the last row
    checkpoint: int  # gets the state after `checkpoint_rows`, unless it is NO_SLOT. It is neither of those two
    checkpoint_rows: int  # from 1 to `rows`


@dataclass(frozen=True)
class LoraUpdate:
    """What an adapter adds to one section of a linear layer's outputs: scale * b (a x). The tensors are on the host."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [the section's outputs, rank]
    scale: float
