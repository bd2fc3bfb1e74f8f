"""Mixtral: Mistral with experts."""

from functools import partial

from engine.models.families.family import Family
from engine.models.layers.experts import ExpertMlp

MIXTRAL = Family(
    "MixtralForCausalLM",
    {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    mlp=partial(ExpertMlp, middle_key="intermediate_size"),
    lora_aliases={"block_sparse_moe.gate": "mlp.gate"},
    has_sliding_window=True,
)
