"""What a layer's parts are, and the usual MLP and norms. Keyword arguments give a family's own names for tensors.

A mixer and an MLP read `x.normed` and write `x.update`. A part asks in `buffers` for the others that it needs, by name
and width. All layers share the buffer of one name, so a name includes the width wherever layers may differ in it.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from engine.kernels.interface import Step
from engine.models.layers.loader import Loader
from engine.models.layers.spec import LayerSpec, OwnCache, SharedKv

if TYPE_CHECKING:
    from torch import Tensor

LLAMA_NORMS = ("input_layernorm", "post_attention_layernorm")


class Activations(SimpleNamespace):
    """The buffers that every layer reuses, each [rows, width]: these three, rope's angles, and the parts' own."""

    residual: Tensor
    normed: Tensor  # what a mixer or an MLP reads
    update: Tensor  # what it writes, which the next norm adds to the residual

    def __getitem__(self, name: str) -> Tensor:
        return getattr(self, name)

    def first(self, rows: int) -> Activations:
        """Returns views of the first rows of every buffer."""
        return Activations(**{name: buffer[:rows] for name, buffer in vars(self).items()})


class Mixer(Protocol):
    """The part of a layer that mixes tokens."""

    buffers: dict[str, int]
    cache: OwnCache | SharedKv

    def run(self, x: Activations, step: Step, cache: Any) -> None:
        """Runs a step. `cache` is a `LayerCache` or `LayerStates`, as the mixer asked."""


class FeedForward(Protocol):
    """The part of a layer that takes each token alone."""

    buffers: dict[str, int]
    scratch: int  # values for each row that its kernels keep for themselves
    unchosen: int  # weights of the experts that one token doesn't go through

    def run(self, x: Activations) -> None: ...


class Inputs(Protocol):
    """What a family does to its embeddings, which are in `x.residual`, before any media take their places."""

    buffers: dict[str, int]

    def run(self, x: Activations, step: Step) -> None: ...


class GatedMlp:
    """The MLP with a SiLU or GELU gate. `up_first` is for families that store the up projection before the gate."""

    scratch = unchosen = 0

    def __init__(
        self,
        load: Loader,
        spec: LayerSpec,
        *,
        gate_up: str = "mlp.gate_proj mlp.up_proj",
        down: str = "mlp.down_proj",
        up_first: bool = False,
        middle: int | None = None,
    ) -> None:
        self._kernels, self._activation = load.source.kernels, spec.activation
        own = load.shard.split(middle := middle or spec.config.size("intermediate_size"))
        self.buffers = {f"gate_up_{own.size}": 2 * own.size, f"gated_{own.size}": own.size}
        order = [*range(middle, 2 * middle), *range(middle)] if up_first else None
        bias = spec.has_bias(gate_up)
        self._gate_up = load.fused(gate_up, [middle] * 2, spec.width, bias=bias, order=order, splits=[own] * 2)
        self._down = load.row_parallel(down, spec.width, own, bias=spec.has_bias(down))

    def run(self, x: Activations) -> None:
        gate_up, gated = (x[name] for name in self.buffers)
        self._gate_up(x.normed, out=gate_up)
        if self._activation == "silu":
            self._kernels.gated_silu(gate_up, gated)
        else:
            self._kernels.gated_gelu(gate_up, self._activation, gated)
        self._down(gated, out=x.update)


class PreNorms:
    """An RMS norm before the mixer and one before the MLP. Each first adds the last update to the residual."""

    def __init__(self, load: Loader, spec: LayerSpec, *, before: tuple[str, str] = LLAMA_NORMS) -> None:
        self.buffers: dict[str, int] = {}
        self._before_mixer, self._before_mlp = (spec.norm(load, module) for module in before)

    def before_mixer(self, x: Activations, *, is_first_layer: bool) -> None:
        self._before_mixer(x.residual, None if is_first_layer else x.update, out=x.normed)

    def before_mlp(self, x: Activations) -> None:
        self._before_mlp(x.residual, x.update, out=x.normed)

    def after_mlp(self, x: Activations) -> None:
        """Leaves the MLP's update as it is, for the next layer's first norm to add."""


class SandwichNorms(PreNorms):
    """Also normalises the mixer's and the MLP's updates, before they are added to the residual."""

    def __init__(
        self, load: Loader, spec: LayerSpec, *, after: tuple[str, str], before: tuple[str, str] = LLAMA_NORMS
    ) -> None:
        super().__init__(load, spec, before=before)
        self._after_mixer, self._after_mlp = (spec.norm(load, module) for module in after)

    def before_mlp(self, x: Activations) -> None:
        self._after_mixer(x.update, out=x.update)
        super().before_mlp(x)

    def after_mlp(self, x: Activations) -> None:
        self._after_mlp(x.update, out=x.update)


class ScaledEmbeddings:
    """Multiplies the embeddings by the square root of their width."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        self.buffers: dict[str, int] = {}
        self._kernels, self._factor = load.source.kernels, spec.width**0.5

    def run(self, x: Activations, step: Step) -> None:
        self._kernels.scale(x.residual, self._factor)
