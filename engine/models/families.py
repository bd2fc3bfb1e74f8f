"""What sets each family apart. Everything else is read from the checkpoint's config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, Any]  # what transformers assumes for keys that a config leaves out
    biased: tuple[str, ...] = ()  # projections that always have a bias
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # and those that a config key gives one
    qk_norm: bool = False
    slides: bool = True  # whether the config's sliding window applies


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
        "Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, biased_if={"attention_bias": ATTENTION}, qk_norm=True
    ),
}
