"""Which tensors a decoder is made of, by their names in a checkpoint."""

import math
from collections.abc import Mapping

from engine.models.spec import DecoderSpec

Shapes = Mapping[str, tuple[int, ...]]


def tensor_shapes(spec: DecoderSpec) -> Shapes:
    width, heads, names = spec.width, spec.heads, spec.traits.names
    in_layer = {
        **dict.fromkeys((names.attention_norm, names.mlp_norm, *names.update_norms), (width,)),
        **dict.fromkeys(names.qk_norms, (heads.size,)),
        **_projections(names.qkv, [count * heads.size for count in (heads.queries, heads.kv, heads.kv)], width),
        **_projections(names.gate_up, [spec.mlp_width] * 2, width),
        names.attention_out: (width, heads.queries * heads.size),
        names.down: (width, spec.mlp_width),
    }
    layers = [f"{names.body}.{names.layers}.{i}" for i in range(spec.layers)]
    modules = {f"{layer}.{name}": shape for layer in layers for name, shape in in_layer.items()}
    modules[f"{names.body}.{names.norm}"] = (width,)
    if not spec.tied_head:
        modules[names.head] = (spec.vocab_size, width)
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.split(".")[-1] in spec.biased}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases | embedding_shapes(spec)


def embedding_shapes(spec: DecoderSpec) -> dict[str, tuple[int, ...]]:
    names = spec.traits.names
    rows = {names.embedding: spec.vocab_size, names.added_embedding: spec.added_tokens}
    return {f"{names.body}.{name}": (count, spec.width) for name, count in rows.items() if name}


def count_values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _projections(names: tuple[str, ...], outputs: list[int], inputs: int) -> dict[str, tuple[int, ...]]:
    stored = outputs if len(names) > 1 else [sum(outputs)]
    return {name: (count, inputs) for name, count in zip(names, stored, strict=True)}
