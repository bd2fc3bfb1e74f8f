"""Tiny configs that bring out what sets each family apart from Llama, as (model type, config)."""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
GEMMA = {"sliding_window": 20, "hidden_size": 72, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
GEMMA4 = {**GEMMA, "global_head_dim": 32, "vocab_size_per_layer_input": 400, "final_logit_softcapping": 3.0}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
FACTORS = [1 + i / 2 for i in range(6)]

FAMILIES = {
    "ministral": ("ministral", {"sliding_window": 20, "layer_types": [FULL, SLIDING]}),
    "phi3": ("phi3", {"pad_token_id": 0, "sliding_window": 45}),
    "phi4-mini": (
        "phi3",
        {
            "pad_token_id": 0,
            "tie_word_embeddings": True,
            "original_max_position_embeddings": 128,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": FACTORS,
                "long_factor": FACTORS,
            },
        },
    ),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "query_pre_attn_scalar": 9, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        {**GEMMA4, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4 with shared caches and an input for each layer": (
        "gemma4_text",
        {
            **GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "hidden_size_per_layer_input": 24,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4 with experts": (
        "gemma4_text",
        {**GEMMA4, **EXPERTS, "hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 3},
    ),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**QWEN3_5, **EXPERTS, "shared_expert_intermediate_size": 40}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "qwen3-moe with dense layers, a window and a softmax over all experts": (
        "qwen3_moe",
        {
            **EXPERTS,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "use_sliding_window": True,
            "sliding_window": 40,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 45}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 6, "intermediate_size": 64, "sliding_window": 20, "swiglu_limit": 1.5},
    ),
}
