"""The mixers, MLPs and norms that a family chooses from. Keyword arguments give a family's own names for tensors.

A mixer and an MLP read `x.normed` and write `x.update`. Each asks in `buffers` for the others that it needs, by
name and width, and all layers share the buffer of one name.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING

from engine.kernels.interface import AttentionOptions, Heads, LayerCache, Step
from engine.models.layers.loader import Loader

if TYPE_CHECKING:
    from torch import Tensor

LLAMA_NORMS = ("input_layernorm", "post_attention_layernorm")


class Activations(SimpleNamespace):
    """The buffers that every layer reuses, each [rows, width]: these four, and those that the parts ask for."""

    residual: Tensor
    normed: Tensor  # what a mixer or an MLP reads
    update: Tensor  # what it writes, which the next norm adds to the residual
    rotations: Tensor  # float32

    def first(self, rows: int) -> Activations:
        """Returns views of the first rows of every buffer."""
        return Activations(**{name: buffer[:rows] for name, buffer in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What a checkpoint's config says of one layer."""

    width: int
    mlp_width: int
    heads: Heads
    window: int | None  # of sliding attention
    norm_eps: float
    biased: frozenset[str]  # the projections that have a bias

    def has_bias(self, modules: str) -> bool:
        """Tells whether these modules, which are fused, have biases."""
        return modules.rpartition(".")[2] in self.biased


class Attention:
    """The mixer of a transformer: rope, and causal attention over the paged KV cache.

    `pairs_adjacent` is for families whose rope turns neighbouring channels together.
    """

    def __init__(
        self,
        load: Loader,
        spec: LayerSpec,
        *,
        qkv: str = "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        out: str = "self_attn.o_proj",
        qk_norms: tuple[str, str] | None = None,
        pairs_adjacent: bool = False,
    ) -> None:
        self._kernels = load.source.kernels
        self.cache = heads = spec.heads  # it keeps keys and values of these heads for every token
        sizes = [count * heads.size for count in (heads.queries, heads.kv, heads.kv)]
        self.buffers = {"qkv": sum(sizes), "attended": sizes[0]}
        order = _halves_from_neighbours(heads) if pairs_adjacent else None
        self._qkv = load.fused(qkv, sizes, spec.width, bias=spec.has_bias(qkv), order=order)
        norms = [load.rms_norm(module, heads.size, spec.norm_eps).norm for module in qk_norms or ()]
        self._qk_norms = (norms[0], norms[1]) if norms else None
        self._options = AttentionOptions(spec.window)
        self._out = load.linear(out, spec.width, sizes[0], bias=spec.has_bias(out))

    def run(self, x: Activations, step: Step, cache: LayerCache) -> None:
        self._qkv(x.normed, out=x.qkv)
        self._kernels.rope_and_store(x.qkv, x.rotations, self._qk_norms, step, cache)
        self._kernels.paged_attention(x.qkv, step, cache, self._options, x.attended)
        self._out(x.attended, out=x.update)


class GatedMlp:
    """The MLP with a SiLU gate. `up_first` is for families that store the up projection before the gate."""

    def __init__(
        self,
        load: Loader,
        spec: LayerSpec,
        *,
        gate_up: str = "mlp.gate_proj mlp.up_proj",
        down: str = "mlp.down_proj",
        up_first: bool = False,
    ) -> None:
        self._kernels, middle = load.source.kernels, spec.mlp_width
        self.buffers = {"gate_up": 2 * middle, "gated": middle}
        order = [*range(middle, 2 * middle), *range(middle)] if up_first else None
        self._gate_up = load.fused(gate_up, [middle] * 2, spec.width, bias=spec.has_bias(gate_up), order=order)
        self._down = load.linear(down, spec.width, middle, bias=spec.has_bias(down))

    def run(self, x: Activations) -> None:
        self._kernels.gated_silu(self._gate_up(x.normed, out=x.gate_up), x.gated)
        self._down(x.gated, out=x.update)


class PreNorms:
    """An RMS norm before the mixer and one before the MLP. Each first adds the last update to the residual."""

    def __init__(self, load: Loader, spec: LayerSpec, *, before: tuple[str, str] = LLAMA_NORMS) -> None:
        self._before_mixer, self._before_mlp = (load.rms_norm(module, spec.width, spec.norm_eps) for module in before)

    def before_mixer(self, x: Activations, *, is_first_layer: bool) -> None:
        self._before_mixer(x.residual, None if is_first_layer else x.update, out=x.normed)

    def before_mlp(self, x: Activations) -> None:
        self._before_mlp(x.residual, x.update, out=x.normed)

    def after_mlp(self, x: Activations) -> None:
        """Leaves the MLP's update as it is, for the next layer's first norm to add."""


class SandwichNorms(PreNorms):
    """Also normalises the mixer's and the MLP's updates, before they are added to the residual."""

    def __init__(self, load: Loader, spec: LayerSpec, *, after: tuple[str, str]) -> None:
        super().__init__(load, spec)
        self._after_mixer, self._after_mlp = (load.rms_norm(module, spec.width, spec.norm_eps) for module in after)

    def before_mlp(self, x: Activations) -> None:
        self._after_mixer(x.update, out=x.update)
        super().before_mlp(x)

    def after_mlp(self, x: Activations) -> None:
        self._after_mlp(x.update, out=x.update)


def _halves_from_neighbours(heads: Heads) -> list[int]:
    """Returns an order with each query and key head's even channels before its odd ones, which changes no score."""
    turned, channels = (heads.queries + heads.kv) * heads.size, [*range(0, heads.size, 2), *range(1, heads.size, 2)]
    return [*(head + i for head in range(0, turned, heads.size) for i in channels), *range(turned, heads.qkv_width)]
