"""What sets each family apart. Everything else is read from the checkpoint's config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps the decoder's tensors. Projections that share an input are apart, or stored as one."""

    body: str = "model"
    head: str = "lm_head"
    embedding: str = "embed_tokens.weight"  # these four lie in the body
    added_embedding: str = ""  # more rows, for tokens that are only ever read
    norm: str = "norm"
    layers: str = "layers"  # and the rest lie in each layer
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, ...] = ()
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    up_comes_first: bool = False
    down: str = "mlp.down_proj"
    update_norms: tuple[str, ...] = ()
    other_prefixes: tuple[tuple[str, str], ...] = ()  # as some checkpoints spell them, and as they are spelled here


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, Any]  # what transformers assumes for keys that a config leaves out
    biased: tuple[str, ...] = ()  # projections that always have a bias
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # and those that a config key gives one
    names: Names = Names()
    slides: bool = True  # whether the config's sliding window applies
    pairs_adjacent: bool = False  # rope turns neighbouring channels together, and perhaps only some
    rope_sections: tuple[int, ...] = ()  # unless the config says: the pairs that follow a token's time, row and column
    sections_interleave: bool = False


_QWEN = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        {"max_position_embeddings": 2048},
        biased_if={"attention_bias": ATTENTION, "mlp_bias": MLP},
        slides=False,
    ),
    "mistral": Family(
        "MistralForCausalLM", {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, biased=ATTENTION[:3]),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        biased_if={"attention_bias": ATTENTION},
        names=Names(qk_norms=("self_attn.q_norm", "self_attn.k_norm")),
    ),
}
