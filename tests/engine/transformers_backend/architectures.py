"""Tiny configs that bring out what sets apart each of some architectures that our own decoder lacks."""

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN3_NEXT = {
    **EXPERTS,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "olmo2": {},
    "granite": {
        "logits_scaling": 3,
        "embedding_multiplier": 2,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.7,
    },
    "granite_swa": {**SLIDING, "attention_multiplier": 0.25},  # which has sinks
    "smollm3": {"pad_token_id": 0, "no_rope_layers": [1, 0]},
    "olmoe": EXPERTS,
    "qwen3_next": QWEN3_NEXT,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "llama": {"hidden_act": "gelu"},
}
