"""Llama, and the families that differ from it in biases, windows or norms of queries and keys."""

from dataclasses import replace
from functools import partial

from engine.models.families.family import ATTENTION, MLP, Family
from engine.models.layers.attention import QK_NORMS, Attention

_QWEN = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

LLAMA = Family(
    "LlamaForCausalLM",
    {"max_position_embeddings": 2048},
    biased_if={"attention_bias": ATTENTION, "mlp_bias": MLP},
)
MISTRAL = Family(
    "MistralForCausalLM",
    {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    has_sliding_window=True,
)
MINISTRAL = replace(MISTRAL, architecture="MinistralForCausalLM")
QWEN2 = Family("Qwen2ForCausalLM", _QWEN, biased=ATTENTION[:3], has_sliding_window=True)
QWEN3 = Family(
    "Qwen3ForCausalLM",
    _QWEN | {"head_dim": 128},
    biased_if={"attention_bias": ATTENTION},
    mixer=partial(Attention, qk_norms=QK_NORMS),
    has_sliding_window=True,
)
