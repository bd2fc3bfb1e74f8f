"""The decoder that every family shares: an embedding, layers made of the family's parts, a norm and a head.

It has no branch for any family, and computes only through the kernel interface, so that a step can be captured.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from engine.kernels.interface import KvScales, LayerCache, Step
from engine.kernels.operands import LayerStates
from engine.models.cache_spec import CacheSpec
from engine.models.families.family import Family
from engine.models.layers.loader import Loader
from engine.models.layers.lora import LoraLayers
from engine.models.layers.parts import Activations
from engine.models.layers.spec import KvSpec, LayerSpec, OwnCache, SharedKv
from engine.models.spec import DecoderSpec

if TYPE_CHECKING:
    from torch import Tensor


class Layer:
    """A mixer, an MLP and their norms."""

    def __init__(self, load: Loader, family: Family, spec: LayerSpec) -> None:
        self.norms, self.mixer, self.mlp = family.norms(load, spec), family.mixer(load, spec), family.mlp(load, spec)

    def run(self, x: Activations, step: Step, cache: LayerCache | LayerStates, *, is_first: bool) -> None:
        """Runs the layer. The MLP's output is left in `x.update`, for the next norm to add to the residual."""
        self.norms.before_mixer(x, is_first_layer=is_first)
        self.mixer.run(x, step, cache)
        self.norms.before_mlp(x)
        self.mlp.run(x)
        self.norms.after_mlp(x)


class Decoder:
    """Our own decoder. Built from a `ShapeSource`, it only lists its tensors."""

    def __init__(self, load: Loader, spec: DecoderSpec, kv_scales: Mapping[int, KvScales] | None = None) -> None:
        names, first, self.lora = spec.family.names, spec.layers[0], LoraLayers(spec.family.lora_modules)
        body = replace(load, lora=self.lora).under(names.body)
        self.spec, self.kernels = spec, load.source.kernels
        tables = Counter({names.embedding: spec.vocab_size})
        tables[names.added_embedding] += spec.added_tokens
        self._embedding = body.embedding({name: rows for name, rows in tables.items() if name}, first.width)
        head, shape = load.as_role("vocabulary"), (spec.vocab_size, first.width)
        own_head = None if spec.tied_head else head.column_parallel(names.head, *shape, bias=False)
        self._head = own_head or self._embedding
        self.layers = [Layer(body.under(f"{names.layers}.{i}"), spec.family, one) for i, one in enumerate(spec.layers)]
        self.norm = first.norm(body, names.norm)
        self._inputs = spec.family.inputs(body, first) if spec.family.inputs else None
        self.caches: list[OwnCache] = []  # what the layers that have a cache of their own keep in it
        self._cache_of: list[int] = []  # each layer's place among those
        self.kv_scales: dict[int, KvScales] = {}  # by that place, where `kv_scales` is by layer
        for index, wanted in enumerate(layer.mixer.cache for layer in self.layers):
            if isinstance(wanted, SharedKv):
                self._cache_of.append(self._cache_of[wanted.layer])
            else:
                if kv_scales and index in kv_scales and isinstance(wanted, KvSpec):
                    self.kv_scales[len(self.caches)] = kv_scales[index]
                self._cache_of.append(len(self.caches))
                self.caches.append(wanted)
        self.cache_spec = CacheSpec(self.caches)

    @property
    def buffers(self) -> dict[str, int]:
        """The width of each buffer of `Activations` that has the kernels' dtype."""
        widths = dict.fromkeys(("residual", "normed", "update"), self.spec.layers[0].width)
        for layer in self.layers:
            widths |= layer.mixer.buffers | layer.mlp.buffers | layer.norms.buffers
        return widths | (self._inputs.buffers if self._inputs else {})

    @property
    def row_values(self) -> int:
        """The values that a step takes for each of its rows, with a copy of the widest input of a product."""
        widths = self.buffers.values()
        return sum(widths) + max(widths) // 2 + max(layer.mlp.scratch for layer in self.layers)

    def embed(self, step: Step, x: Activations) -> None:
        """Writes the embeddings of a step's tokens to the residual."""
        self._embedding.embed(step.token_ids, x.residual)
        if self._inputs:
            with self.lora.applying(step.adapters):
                self._inputs.run(x, step)

    def run_layers(
        self,
        step: Step,
        caches: Sequence[LayerCache | LayerStates],
        x: Activations,
        logits: Tensor,
        extras: Sequence[Tensor] = (),
    ) -> None:
        """Runs an embedded step, which fills the cache, and writes the logits of the rows that sample.

        There is a cache for each of `self.caches`. Each of `extras` is added to the output of one of the first layers.
        """
        steps = [step.for_table(table) for table in range(len(self.cache_spec.tables))]
        with self.lora.applying(step.adapters):
            for index, (layer, cache) in enumerate(zip(self.layers, self._cache_of, strict=True)):
                layer.run(x, steps[self.cache_spec.table_of[cache]], caches[cache], is_first=index == 0)
                if index < len(extras):
                    self.kernels.add(extras[index], x.residual)
        self.norm(x.residual, x.update, out=x.normed)
        if samples := len(step.sample_rows):
            self.kernels.gather(x.normed, step.sample_rows, x.update[:samples])
            self.project(x.update[:samples], logits[:samples])

    def project(self, normed: Tensor, logits: Tensor) -> None:
        """Writes the logits of rows that have been through the last norm."""
        self._head(normed, out=logits)
        if self.spec.logit_cap:
            self.kernels.soft_cap(logits, self.spec.logit_cap)
