"""Builds a decoder from a checkpoint's tensors, fusing the projections that share an input.

Where a family orders a projection's outputs in its own way, they are reordered here, so the kernels know only one.
"""

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.kernels.interface import AttentionOptions, Kernels, Matrix, Norm
from engine.models.decoder import Decoder, Layer
from engine.models.rotations import rotation_table
from engine.models.spec import DecoderSpec
from engine.models.tensors import embedding_shapes


def load_decoder(
    spec: DecoderSpec, weights: Weights, kernels: Kernels, context: int, narrow_to: torch.dtype | None, *, int8: bool
) -> Decoder:
    names = spec.traits.names
    qkv_order = _halves_from_neighbours(spec) if spec.traits.pairs_adjacent else None
    mlp_order = torch.arange(2 * spec.mlp_width).roll(spec.mlp_width) if names.up_comes_first else None

    def read(*tensors: str, order: Tensor | None = None) -> Tensor:
        parts = [weights.read(name) for name in tensors]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        joined = joined if order is None else joined[order]
        return joined.to(narrow_to) if narrow_to else joined

    def matrix(*modules: str, order: Tensor | None = None) -> Matrix:
        biased = f"{modules[0]}.bias" in weights.shapes
        bias = read(*(f"{module}.bias" for module in modules), order=order) if biased else None
        return kernels.pack(read(*(f"{module}.weight" for module in modules), order=order), bias, int8=int8)

    def norm(module: str) -> Norm:
        return Norm(read(f"{module}.weight").to(kernels.device, kernels.dtype, copy=True), spec.norm_eps)

    def two_norms(prefix: str, modules: tuple[str, ...]) -> tuple[Norm, Norm] | None:
        return (norm(prefix + modules[0]), norm(prefix + modules[1])) if modules else None

    def layer(prefix: str, window: int | None) -> Layer:
        return Layer(
            attention_norm=norm(prefix + names.attention_norm),
            qkv=matrix(*(prefix + module for module in names.qkv), order=qkv_order),
            qk_norms=two_norms(prefix, names.qk_norms),
            options=AttentionOptions(window),
            attention_out=matrix(prefix + names.attention_out),
            mlp_norm=norm(prefix + names.mlp_norm),
            gate_up=matrix(*(prefix + module for module in names.gate_up), order=mlp_order),
            down=matrix(prefix + names.down),
            update_norms=two_norms(prefix, names.update_norms),
        )

    embedding = kernels.pack(read(*embedding_shapes(spec)), int8=int8)
    head = embedding if spec.tied_head else matrix(names.head)
    layers = tuple(layer(f"{names.body}.{names.layers}.{i}.", window) for i, window in enumerate(spec.windows))
    rotations = rotation_table(spec.rope, spec.heads.size, context).to(kernels.device)
    axes = torch.tensor(2 * [*spec.rope.axes, *[0] * (spec.heads.size // 2 - len(spec.rope.axes))]).to(kernels.device)
    return Decoder(spec, kernels, embedding, rotations, axes, layers, norm(f"{names.body}.{names.norm}"), head)


def has_own_head(spec: DecoderSpec, weights: Weights) -> bool:
    """Some fine-tunes train the head apart and leave the config saying that it is tied. transformers then uses it."""
    head, embedding = f"{spec.traits.names.head}.weight", next(iter(embedding_shapes(spec)))
    return {head, embedding} <= weights.shapes.keys() and not torch.equal(weights.read(head), weights.read(embedding))


def _halves_from_neighbours(spec: DecoderSpec) -> Tensor:
    """Puts each query and key head's even channels before its odd ones, which changes no score."""
    heads, turned = spec.heads, spec.heads.queries + spec.heads.kv
    order = torch.arange(heads.qkv_width).view(-1, heads.size)
    return torch.cat([order[:turned].unflatten(1, (-1, 2)).transpose(1, 2).flatten(), order[turned:].flatten()])
