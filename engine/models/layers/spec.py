"""What a part is told of its layer, and what it tells of its cache."""

from dataclasses import dataclass
from typing import Any, Literal

from engine.kernels.interface import Heads
from engine.kernels.operands import DeltaHeads, Gelu
from engine.models.layers.loader import Loader
from engine.models.layers.modules import NormLayer
from engine.models.rope import Rope
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # the kinds of layer

_check = Validator(InvalidValue)


class CheckedConfig(dict[str, Any]):
    """A config whose numbers are checked as they are read. A wrong one raises `InvalidValue`."""

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**24) -> int:
        value: Any = default if self.get(key) is None else self[key]
        _check.integer(key, value, least, most)
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a number above 0."""
        value: Any = default if self.get(key) is None else self[key]
        _check.number(key, value, 0, 1e30, above_low=True)
        return float(value)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What a checkpoint's config says of one layer. A family's own keys are read from `config`."""

    index: int
    kinds: tuple[str, ...]  # of all the layers
    config: CheckedConfig
    width: int
    heads: Heads
    window: int | None  # of sliding attention
    rope: Rope
    rotations: str  # the buffer that holds this rope's angles
    activation: Literal["silu"] | Gelu
    norm_eps: float
    norm_offset: float  # added to the weights of RMS norms
    biased: frozenset[str]  # the projections that have a bias

    @property
    def kind(self) -> str:
        return self.kinds[self.index]

    def has_bias(self, modules: str) -> bool:
        """Tells whether these modules, which are fused, have biases."""
        return modules.rpartition(".")[2] in self.biased

    def norm(self, load: Loader, module: str) -> NormLayer:
        """Loads an RMS norm of the layer's width."""
        return load.rms_norm(module, self.width, self.norm_eps, offset=self.norm_offset)


@dataclass(frozen=True)
class KvSpec:
    """A mixer's keys and values: for every token, or for the last `window` of them."""

    heads: Heads
    window: int | None = None


@dataclass(frozen=True)
class SharedKv:
    """A mixer keeps nothing, and attends to the cache of this earlier layer."""

    layer: int


OwnCache = KvSpec | DeltaHeads  # the second is a recurrent state
