"""Which tensors a decoder is made of, by their names in a checkpoint."""

import math
from collections.abc import Mapping

from engine.models.spec import DecoderSpec

Shapes = Mapping[str, tuple[int, ...]]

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


def count_values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
