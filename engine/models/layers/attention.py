"""The mixers that attend: rope, and causal attention over the paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.kernels.interface import AttentionOptions, Heads, LayerCache, Norm, Step
from engine.models.layers.loader import Loader
from engine.models.layers.modules import Linear
from engine.models.layers.parts import Activations
from engine.models.layers.spec import KvSpec, LayerSpec, OwnCache, SharedKv

if TYPE_CHECKING:
    from torch import Tensor

QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


class Attention:
    """The mixer of a transformer.

    `scale` replaces 1 / sqrt(head size), and is folded into the queries' norm. `sinks` names a tensor.
    """

    def __init__(
        self,
        load: Loader,
        spec: LayerSpec,
        *,
        qkv: str = QKV,
        out: str = "self_attn.o_proj",
        qk_norms: Sequence[str] = (),
        scale: float | None = None,
        sinks: str | None = None,
    ) -> None:
        assert qk_norms or scale is None
        self._kernels, self._spec, size = load.source.kernels, spec, spec.heads.size
        are_alike = not spec.config.get("per_layer_config")  # or uneven parts would lay the ranks' caches out apart
        queries, kv = load.shard.split_heads(spec.heads.queries, spec.heads.kv, may_be_odd=are_alike)
        self.cache: OwnCache | SharedKv = KvSpec(Heads(queries.size, kv.size, size), spec.window)
        self._splits = [one.times(size) for one in (queries, kv, kv)]
        self._sizes, sizes = [one.whole for one in self._splits], [one.size for one in self._splits]
        self._qkv_buffer, self._attended_buffer = f"qkv_{sum(sizes)}", f"attended_{sizes[0]}"
        self.buffers = {self._qkv_buffer: sum(sizes), self._attended_buffer: sizes[0]}
        self._qkv = self._load_qkv(load, qkv)
        factors = (scale * size**0.5 if scale else 1, 1)
        self._norms = [self._load_norm(load, *both) for both in zip(qk_norms, factors, strict=False)]
        own_sinks = load.floats(sinks, queries.whole, change=lambda one: one[queries.own]) if sinks else None
        self._options = AttentionOptions(spec.window, sinks=own_sinks)
        self._out = load.row_parallel(out, spec.width, self._splits[0], bias=spec.has_bias(out))

    def run(self, x: Activations, step: Step, cache: LayerCache) -> None:
        self._out(self._attend(x, step, cache), out=x.update)

    def _attend(self, x: Activations, step: Step, cache: LayerCache) -> Tensor:
        qkv, attended = x[self._qkv_buffer], x[self._attended_buffer]
        self._qkv(x.normed, out=qkv[:, : self._qkv.outputs])
        self._store(x, qkv, step, cache)
        self._kernels.paged_attention(qkv, step, cache, self._options, attended)
        return attended

    def _store(self, x: Activations, qkv: Tensor, step: Step, cache: LayerCache) -> None:
        """Readies the queries in `qkv`, and puts the keys and values in the cache unless that is another layer's."""
        is_own = not isinstance(self.cache, SharedKv)
        self._kernels.rope_and_store(qkv, x[self._spec.rotations], self._norms, step, cache, is_own)

    def _load_qkv(self, load: Loader, modules: str) -> Linear:
        spec, turned = self._spec, sum(self._sizes[:2])
        order = [*self._turned(0, turned), *range(turned, sum(self._sizes))] if spec.rope.channel_order else None
        return load.fused(
            modules, self._sizes, spec.width, bias=spec.has_bias(modules), order=order, splits=self._splits
        )

    def _turned(self, first: int, end: int, stride: int | None = None) -> list[int]:
        """Returns the outputs of some query or key heads, with each head's channels in the kernels' order."""
        rope = self._spec.rope
        channels = rope.channel_order or range(rope.head_size)
        return [head + channel for head in range(first, end, stride or rope.head_size) for channel in channels]

    def _load_norm(self, load: Loader, module: str, factor: float) -> Norm:
        spec, size, channels = self._spec, self._spec.heads.size, self._turned(0, 1)
        weight = load.floats(f"{module}.weight", size, change=lambda one: (one[channels] + spec.norm_offset) * factor)
        return Norm(weight, spec.norm_eps)


class GatedAttention(Attention):
    """Attention whose result is multiplied by a sigmoid gate. Each head of the query projection ends with its gate."""

    def _load_qkv(self, load: Loader, modules: str) -> Linear:
        spec, size, (queries, keys, values) = self._spec, self._spec.heads.size, self._sizes
        bias, end = spec.has_bias(modules), 2 * queries + keys
        gates = [head + channel for head in range(size, 2 * queries, 2 * size) for channel in range(size)]
        module, splits = modules.split()[0], self._splits
        self._gates = load.fused(module, [2 * queries], spec.width, bias=bias, order=gates, splits=splits[:1])
        self.buffers["attention_gates"] = splits[0].size
        order = [*self._turned(0, 2 * queries, 2 * size), *self._turned(2 * queries, end), *range(end, end + values)]
        return load.fused(modules, [2 * queries, keys, values], spec.width, bias=bias, order=order, splits=splits)

    def _attend(self, x: Activations, step: Step, cache: LayerCache) -> Tensor:
        attended = super()._attend(x, step, cache)
        self._kernels.multiply(attended, self._gates(x.normed, out=x.attention_gates), sigmoid=True)
        return attended
