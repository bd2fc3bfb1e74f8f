"""Which tensors a decoder is made of, by their names in a checkpoint, and how they are fused."""

import torch
from torch import Tensor

from engine.kernels.interface import Kernels, Matrix, Norm
from engine.models.decoder import Decoder, Layer
from engine.models.spec import DecoderSpec
from engine.models.weights import Shapes, Weights

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def tensor_shapes(spec: DecoderSpec) -> Shapes:
    width, heads = spec.width, spec.heads
    in_layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (heads.queries * heads.size, width),
        "self_attn.k_proj": (heads.kv * heads.size, width),
        "self_attn.v_proj": (heads.kv * heads.size, width),
        "self_attn.o_proj": (width, heads.queries * heads.size),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (spec.mlp_width, width),
        "mlp.up_proj": (spec.mlp_width, width),
        "mlp.down_proj": (width, spec.mlp_width),
    }
    if spec.qk_norm:
        in_layer |= {"self_attn.q_norm": (heads.size,), "self_attn.k_norm": (heads.size,)}
    modules = {f"model.layers.{i}.{name}": shape for i in range(spec.layers) for name, shape in in_layer.items()}
    modules |= {EMBEDDING: (spec.vocab_size, width), "model.norm": (width,)}
    if not spec.tied_head:
        modules[HEAD] = (spec.vocab_size, width)
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.split(".")[-1] in spec.biased}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases


def load_decoder(
    spec: DecoderSpec, weights: Weights, kernels: Kernels, *, context: int, narrow_to: torch.dtype | None = None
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
            window=window,
            attention_out=matrix(f"{attention}.o_proj"),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=matrix(f"{mlp}.down_proj"),
        )

    embedding = matrix(EMBEDDING)
    head = embedding if spec.tied_head else matrix(HEAD)
    layers = tuple(layer(f"model.layers.{i}", window) for i, window in enumerate(spec.windows))
    rotations = spec.rope.table(context).to(kernels.device)
    return Decoder(spec, kernels, embedding, rotations, layers, norm("model.norm"), head)


def has_own_head(weights: Weights) -> bool:
    """Some fine-tunes train the head apart and leave the config saying that it is tied. transformers then uses it."""
    head, embedding = f"{HEAD}.weight", f"{EMBEDDING}.weight"
    return head in weights and not torch.equal(weights.read(head), weights.read(embedding))
