"""Qwen3.5-MoE: Qwen3.5's hybrid, with routed experts and a shared one in every layer."""

from dataclasses import replace

from engine.models.families.qwen3_5 import QWEN3_5_TEXT
from engine.models.layers.experts import SharedExpertMlp

QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    architecture="Qwen3_5MoeForCausalLM",
    defaults={
        **QWEN3_5_TEXT.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    mlp=SharedExpertMlp,
)
QWEN3_5_MOE = replace(
    QWEN3_5_MOE_TEXT, architecture="Qwen3_5MoeForConditionalGeneration or Qwen3_5MoeForCausalLM", is_nested=True
)
