"""The text families. Each declares the parts of its layers and what else sets it apart; its config gives the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from engine.models.layers.loader import Loader
from engine.models.layers.parts import Attention, GatedMlp, LayerSpec, PreNorms

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps the decoder's tensors. Those inside a layer are named by its parts."""

    body: str = "model"
    head: str = "lm_head"
    embedding: str = "embed_tokens.weight"  # these four lie in the body
    added_embedding: str = ""  # more rows, for tokens that are only ever read
    norm: str = "norm"
    layers: str = "layers"
    other_prefixes: tuple[tuple[str, str], ...] = ()  # as some checkpoints spell them, and as they are spelled here


@dataclass(frozen=True)
class Family:
    """One architecture of our own decoder. The defaults are Llama's parts and names."""

    architecture: str
    defaults: Mapping[str, Any]  # what transformers assumes for keys that a config leaves out
    mixer: Callable[[Loader, LayerSpec], Attention] = Attention
    mlp: Callable[[Loader, LayerSpec], GatedMlp] = GatedMlp
    norms: Callable[[Loader, LayerSpec], PreNorms] = PreNorms
    names: Names = Names()
    biased: tuple[str, ...] = ()  # projections that always have a bias
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # and those that a config key gives one
    has_sliding_window: bool = False  # whether the config's sliding window applies
    half_rotary: bool = False  # whether the config may have rope turn only half of a head's channels
    rope_sections: tuple[int, ...] = ()  # unless the config says: the pairs that follow a token's time, row and column
    interleaved_rope: bool = False  # whether those three take turns, pair by pair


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
    ),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
        has_sliding_window=True,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, biased=ATTENTION[:3], has_sliding_window=True),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        biased_if={"attention_bias": ATTENTION},
        mixer=partial(Attention, qk_norms=("self_attn.q_norm", "self_attn.k_norm")),
        has_sliding_window=True,
    ),
}
