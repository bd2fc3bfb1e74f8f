"""What a request for vectors or scores gives the engine. Its settings have vLLM's names."""

from dataclasses import dataclass, field
from typing import Literal

from engine.types.checks import Validator
from engine.types.errors import InvalidRequest

Task = Literal["generate", "embed", "score", "classify"]

MAX_POOLING_INPUTS = 2**14  # texts or pairs in one request
MAX_POOLING_TOKENS = 2**23  # of them all
MAX_DIMENSIONS = 2**20

_check = Validator(InvalidRequest)


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How an input's pooled values are finished. None leaves a setting to the model."""

    dimensions: int | None = None  # a vector is cut to so many values before it is normalised
    use_activation: bool | None = None  # whether a vector is normalised, or logits become probabilities

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            _check.integer("dimensions", self.dimensions, 1, MAX_DIMENSIONS)
        if self.use_activation is not None:
            _check.boolean("use_activation", self.use_activation)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingInputs:
    """All of a request's tokenized inputs, end to end, so that thousands are cheap to send and to step."""

    token_ids: bytes  # int32
    lengths: tuple[int, ...]
    type_ids: bytes = b""  # a byte for each token, which tells a pair's two texts apart; empty if all are 0
    skipped: tuple[int, ...] = ()  # of each input, the first tokens that pooling leaves out; empty if there are none
    pairs: tuple[tuple[int, int], ...] = ()  # if there are any, the result is the cosine of each of these two inputs
    truncated: int = 0  # how many inputs were cut

    @property
    def tokens(self) -> int:
        return len(self.token_ids) // 4

    @property
    def count(self) -> int:
        """The number of rows in the result."""
        return len(self.pairs or self.lengths)


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """Inputs for the engine to pool. It answers with one delta, whose `pooled` holds a row for each."""

    id: str
    inputs: PoolingInputs
    params: PoolingParams = field(default_factory=PoolingParams)
    low_priority: bool = False  # these three are as in `EngineRequest`
    owner: str = ""
    priority: int = 0
