"""The operations that a device must provide. They write into the caller's buffers, so a step can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from engine.kernels.operands import DeltaHeads, DeltaRule, Experts, Gelu, LayerStates, LoraUpdate

if TYPE_CHECKING:  # sizing a model needs these shapes, and no torch
    import torch
    from torch import Tensor

    from engine.kernels.weights import LinearWeight

BLOCK_SIZE = 32  # tokens in a KV block
NO_SLOT = -1  # a padding row, which is stored nowhere
NO_TOKEN = -1  # sampled from logits that hold no finite candidate

Reduction = Literal["mean", "max"]


class Span(NamedTuple):
    """Consecutive rows of one sequence: the unit of attention's work. Padding has no rows."""

    first_row: int
    rows: int
    first_position: int
    table_start: int  # where the sequence's blocks begin in `Step.block_tables`


class Draw(NamedTuple):
    """How to pick a token from one row of logits. The filters apply in the order min_p, top_k, top_p."""

    temperature: float  # 0 takes the likeliest token, and the lowest id among equals
    min_p: float
    top_k: float  # 0 keeps every token; ties with the last one kept are kept too, as for top_p
    top_p: float
    uniform: float  # in [0, 1): the point to read off the cumulative distribution, in token order


@dataclass(frozen=True)
class Step:
    """One step's inputs, all int32."""

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows], for rope
    slots: Tensor  # [rows], block * BLOCK_SIZE + offset
    sample_rows: Tensor  # [samples], the rows whose logits are wanted
    spans: Tensor  # [spans, len(Span)]
    block_tables: Tensor  # every sequence's blocks, from its spans' `table_start` on
    states: Tensor | None = None  # [sequences, len(StateSpan)], for a model with recurrent layers
    adapters: Tensor | None = None  # [rows]: each row's LoRA slot or NO_ADAPTER, if any row has one
    # [rows], if any token sees later ones: the last row of each row's group, which for text is the row itself.
    # A row also sees the later rows of its group, which are all in its own sequence's chunk. Text may lie between.
    group_ends: Tensor | None = None
    # The slots and spans for a sequence's other block tables, if some layers have their own. Kernels don't read them.
    other_tables: tuple[tuple[Tensor, Tensor], ...] = ()
    # What kernels have worked out from the spans, for later layers. So new inputs need a new `Step`, or a replay.
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def for_table(self, table: int) -> Step:
        """Returns the step as the layers of one block table see it."""
        if not table:
            return self
        slots, spans = self.other_tables[table - 1]
        return replace(self, slots=slots, spans=spans)


@dataclass(frozen=True)
class Heads:
    """An attention layer's numbers of query heads and KV heads, and the size of each head."""

    queries: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """The number of query heads that share one KV head."""
        return self.queries // self.kv

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.kv) * self.size

    def block_values(self, layers: int, panel: int = 0) -> int:
        """Returns the values in one KV block of so many layers. With a `panel`, the layout is the CPU kernels'.

        Those pad each head to whole panels. They also add a spare piece, which makes the stride between blocks odd, and
        so spreads a head's blocks over the processor's cache sets.
        """
        size = -(-self.size // panel) * panel if panel else self.size
        return (layers * 2 * self.kv + bool(panel)) * BLOCK_SIZE * size


@dataclass(frozen=True)
class AttentionOptions:
    """How a layer's attention departs from the plain causal kind."""

    window: int | None = None  # a row sees only this many tokens, itself included
    soft_cap: float | None = None  # scores become soft_cap * tanh(score / soft_cap)
    sinks: Tensor | None = field(default=None, repr=False)  # float32 [queries]: an extra score that has no value


@dataclass(frozen=True)
class AttentionMask:
    """Which tokens of its own sequence a row sees, in attention with no cache."""

    causal: bool = False
    window: int | None = None  # a row sees only the tokens that are fewer than this many places away


@dataclass(frozen=True)
class Matrix:
    """A linear layer in the layout of the kernels that packed it."""

    weight: Any  # only those kernels read it
    bias: Tensor | None
    outputs: int


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMS norm or a layer norm."""

    weight: Tensor  # in the activations' dtype, or float32 for an RMS norm
    eps: float
    bias: Tensor | None = None  # a layer norm has one, and an RMS norm none


class KvScales(NamedTuple):
    """What the keys and the values in an FP8 cache are multiplied by as they are read."""

    keys: float = 1.0
    values: float = 1.0


@dataclass(frozen=True)
class LayerCache:
    """One layer's keys and values, block by block, in the layout of the kernels that made it.

    FP8 ones are divided by their scale and rounded. What is too large saturates, and none is ever NaN.
    """

    keys: Tensor
    values: Tensor
    heads: Heads
    scales: KvScales = KvScales()  # noqa: RUF009 (a tuple)


class Kernels(Protocol):
    """The operations that models compute with, on one device.

    Activations are [rows, width] of `dtype`, and contiguous unless an operation says otherwise.
    """

    device: torch.device
    dtype: torch.dtype  # of activations and norm weights
    cache_dtype: torch.dtype

    def span_rows(self, heads: Heads) -> int:
        """Returns the most rows that a span may have."""

    def pack(self, weight: LinearWeight, bias: Tensor | None = None) -> Matrix:
        """Copies a linear layer to the device, in the layout that `linear` and `embed` read."""

    def block_bytes(self, layers: int, heads: Heads) -> int:
        """Returns the memory that `new_cache` takes for each block."""

    def new_cache(self, layers: int, heads: Heads, blocks: int) -> Sequence[LayerCache]:
        """Allocates a KV cache of so many blocks for each of these layers."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a quicker way to repeat `work` on the same buffers. `work` must consist of the operations below."""

    def call(self, work: Callable[[], None]) -> None:
        """Runs torch code, such as a collective, in its turn among the operations. A capture repeats it."""

    def embed(self, token_ids: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Copies each token's row of a packed matrix to `out`."""

    def gather(self, table: Tensor, rows: Tensor, out: Tensor) -> None:
        """Copies these rows of `table` to `out`."""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, gelu: Gelu | None = None) -> None:
        """Multiplies `x` by a packed matrix, adds its bias, and applies any GELU.

        `out` may be some columns of a wider buffer.
        """

    def add(self, addend: Tensor, residual: Tensor) -> None:
        """Adds `addend` into `residual`."""

    def add_norm(self, addend: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
        """Adds any `addend` into `residual`, and writes its RMS norm or layer norm to `out`.

        `out` may be `residual` itself, as in a post-norm layer. With no `addend`, it may then be some columns of
        a wider buffer.
        """

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        """Writes silu(gate) * up, where those are the two halves of each row of `gate_up`."""

    def gated_gelu(self, gate_up: Tensor, kind: Gelu, out: Tensor) -> None:
        """Writes gelu(gate) * up, where those are the two halves of each row of `gate_up`."""

    def rope_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor,
        norms: Sequence[Norm] | None,
        step: Step,
        cache: LayerCache,
        store: bool = True,
    ) -> None:
        """Normalises and rotates each query and key head. Queries stay in `qkv`; keys and values go to their slots.

        `norms` are of the queries, the keys and, if there are three, the values, all with one epsilon. A layer that
        attends to another's cache doesn't `store`, and its keys and values may be anything.
        `rotations` is float32 [rows, head size]: the cosines, then the sines.
        """

    def paged_attention(
        self, qkv: Tensor, step: Step, cache: LayerCache, options: AttentionOptions, out: Tensor
    ) -> None:
        """Runs causal attention over the paged KV cache. What a padding row gets is undefined.

        With a window, the table's blocks that lie wholly before all that a span sees may hold anything, even NaN.
        """

    def scale(self, x: Tensor, factor: float) -> None:
        """Multiplies `x` by a number, in place."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Makes each value cap * tanh(value / cap), in place."""

    def multiply(self, x: Tensor, factors: Tensor, *, sigmoid: bool = False) -> None:
        """Multiplies `x` in place by `factors`, or by their sigmoid.

        `factors` has the shape of `x`, or one column, and may be some columns of a wider buffer.
        """

    def pack_experts(self, experts: Iterable[tuple[LinearWeight, Tensor | None]], count: int) -> Any:
        """Copies one projection of `count` experts to the device, given each one's weight and bias in turn.

        They have one shape and one layout, but for their `input_order`, and all or none have a bias.
        """

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor) -> None:
        """Routes each row by its `logits`, which are [rows, experts], and writes its experts' weighted sum.

        It never waits for the host, and a row that isn't finite spoils no other. Its own buffers take up to
        top_k * (3 * middle + 2 * width) values for each row.
        """

    def state_bytes(self, heads: DeltaHeads) -> int:
        """Returns the memory that `new_states` takes for each layer and slot."""

    def new_states(self, layers: int, heads: DeltaHeads, slots: int) -> Sequence[LayerStates]:
        """Allocates so many slots for recurrent states, for each of these layers."""

    def gated_delta(self, projected: Tensor, rule: DeltaRule, step: Step, states: LayerStates, out: Tensor) -> None:
        """Runs a gated delta rule on each span of `step.states`. What a padding row gets is undefined.

        `projected` is [rows, projected width], and `out` is [rows, value heads * value size].
        """

    def new_lora(self, slots: int, inputs: int, sections: Sequence[int], rank: int) -> Any:
        """Returns empty slots for adapters of one linear layer, whose outputs are sections of these widths.

        No update will have a higher `rank`.
        """

    def set_lora(self, lora: Any, slot: int, updates: Sequence[LoraUpdate | None]) -> None:
        """Puts an adapter in a slot, with an update or None for each section. Captured steps stay valid.

        Steps that were launched earlier still get what the slot held.
        """

    def add_lora(self, x: Tensor, lora: Any, adapters: Tensor, out: Tensor) -> None:
        """Adds the updates of each row's adapter to `out`, which may be some columns of a wider buffer."""

    def gelu(self, x: Tensor, kind: Gelu) -> None:
        """Applies GELU in place."""

    def rotate(self, heads: Tensor, rotations: Tensor) -> None:
        """Applies rope in place, to whole heads that may be some columns of a wider buffer."""

    def dense_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, size: int, groups: int, out: Tensor
    ) -> None:
        """Runs attention with no cache. The rows form equal groups, and a query sees every key of its group.

        Heads are `size` wide, and each input may be some columns of a wider buffer.
        """

    def varlen_attention(self, qkv: Tensor, bounds: Tensor, heads: Heads, mask: AttentionMask, out: Tensor) -> None:
        """Runs attention with no cache, within each of the sequences that lie end to end in `qkv`.

        `bounds` is int32 [sequences + 1] and starts at 0: sequence i has the rows from bounds[i] to bounds[i + 1],
        which may be none. Rows after the last bound are padding, and what they get is undefined.
        """

    def pool(self, x: Tensor, ranges: Tensor, reduction: Reduction, out: Tensor) -> None:
        """Reduces each range of rows to one row of `out`, which is float32. An empty range gives zeros.

        `ranges` is int32 [ranges, 2]: the first row, and the row after the last.
        """

    def log_softmax(self, logits: Tensor, out: Tensor) -> None:
        """Writes each row's log-probabilities. Both tensors are float32."""

    def mask(self, logits: Tensor, allowed: Tensor) -> None:
        """Forbids each token whose bit is clear in its row of `allowed`, which is int32 with the lowest bit first."""

    def penalize(self, logits: Tensor, counts: Tensor, settings: Tensor, rows: Tensor, sampled: Tensor) -> None:
        """Applies the penalties to float32 logits, in place. It is never captured.

        `counts` is int32 [slots, tokens], and `settings` float32 [slots, len(Penalty)], as `penalties.py` describes.
        Each of the int32 `rows` has a slot or NO_SLOT, then a place in `sampled` or -1, and then draft tokens, padded
        with NO_TOKEN. Those count for this row only. The sampled token is added to the slot, which must be its alone.
        """

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        """Picks an int32 token from each row of float32 logits; `draws` is float32 [rows, len(Draw)]."""
