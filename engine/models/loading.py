"""Builds a decoder from a checkpoint's tensors, fusing the projections that share an input."""

import torch
from torch import Tensor

from engine.kernels.interface import Kernels, Matrix, Norm, Reach
from engine.models.decoder import Decoder, Layer
from engine.models.rotations import rotation_table
from engine.models.spec import DecoderSpec
from engine.models.tensors import EMBEDDING, HEAD
from engine.models.weights import Weights


def load_decoder(
    spec: DecoderSpec, weights: Weights, kernels: Kernels, context: int, narrow_to: torch.dtype | None
) -> Decoder:
    def read(*names: str) -> Tensor:
        parts = [weights.read(name) for name in names]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined.to(narrow_to) if narrow_to else joined

    def matrix(*modules: str) -> Matrix:
        bias = read(*(f"{module}.bias" for module in modules)) if f"{modules[0]}.bias" in weights else None
        return kernels.pack(read(*(f"{module}.weight" for module in modules)), bias)

    def norm(module: str) -> Norm:
        return Norm(read(f"{module}.weight").to(kernels.device, kernels.dtype, copy=True), spec.norm_eps)

    def layer(prefix: str, window: int | None) -> Layer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=matrix(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            qk_norms=(norm(f"{attention}.q_norm"), norm(f"{attention}.k_norm")) if spec.qk_norm else None,
            reach=Reach(window),
            attention_out=matrix(f"{attention}.o_proj"),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=matrix(f"{mlp}.down_proj"),
        )

    embedding = matrix(EMBEDDING)
    head = embedding if spec.tied_head else matrix(HEAD)
    layers = tuple(layer(f"model.layers.{i}", window) for i, window in enumerate(spec.windows))
    rotations = rotation_table(spec.rope, spec.heads.size, context).to(kernels.device)
    return Decoder(spec, kernels, embedding, rotations, layers, norm("model.norm"), head)


def has_own_head(weights: Weights) -> bool:
    """Some fine-tunes train the head apart and leave the config saying that it is tied. transformers then uses it."""
    head, embedding = f"{HEAD}.weight", f"{EMBEDDING}.weight"
    return head in weights and not torch.equal(weights.read(head), weights.read(embedding))
