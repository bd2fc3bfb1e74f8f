"""Tiny configs that bring out what sets each architecture apart."""

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "phi3": {"pad_token_id": 0, "sliding_window": 45},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {**SLIDING, "hidden_size": 72},
    "olmo2": {},
    "granite": {
        "logits_scaling": 3,
        "embedding_multiplier": 2,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.7,
    },
    "smollm3": {"pad_token_id": 0, "no_rope_layers": [1, 0]},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "gpt_oss": {**SLIDING, **EXPERTS},
    "qwen3_5_text": QWEN3_5,
    "llama": {"hidden_act": "gelu"},
}
