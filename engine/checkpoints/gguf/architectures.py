"""What sets each of GGUF's architectures apart from Llama's: its keys, and how its tensors are named and stored.

What a file doesn't say is assumed to be as in the family's published models.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.checkpoints.gguf.contents import Contents
from engine.checkpoints.gguf.keys import Keys

Config = dict[str, Any]

GEMMA3_27B_LAYERS = 62


@dataclass(frozen=True)
class Architecture:
    """One value of `general.architecture`."""

    configure: Callable[[Keys, Config], Config]  # returns what to add to the config that all architectures share
    modules: Mapping[str, str] = field(default_factory=dict)  # of a layer, where their names differ from Llama's
    pairs_adjacent: bool = False  # whether queries and keys are stored for a rope that turns neighbouring channels
    norm_offset: float = 0  # that the converter has added to the weights of norms
    rope_theta: float = 10000.0
    yarn: Mapping[str, Any] = field(default_factory=dict)  # the options that older files leave out


def _experts(keys: Keys) -> Config:
    return {"num_experts": keys.get("expert_count"), "num_experts_per_tok": keys.get("expert_used_count")}


def _llama(keys: Keys, config: Config) -> Config:
    window = keys.get("attention.sliding_window", int, 0) or None
    if keys.get("expert_count", int, 0):
        return {"model_type": "mixtral", "sliding_window": window, **_experts(keys)}
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _qwen3_moe(keys: Keys, config: Config) -> Config:
    keys.require("expert_shared_feed_forward_length", 0, "this architecture has no shared expert")
    middle = keys.get("expert_feed_forward_length")
    return {"model_type": "qwen3_moe", "moe_intermediate_size": middle, "norm_topk_prob": True, **_experts(keys)}


def _gpt_oss(keys: Keys, config: Config) -> Config:
    middle, window = keys.get("expert_feed_forward_length"), keys.get("attention.sliding_window")
    rope = {"rope_parameters": {"rope_type": "default"}}  # or the family's YaRN would replace a file's lack of one
    return {"model_type": "gpt_oss", "intermediate_size": middle, "sliding_window": window, **rope, **_experts(keys)}


def _gemma3(keys: Keys, config: Config) -> Config:
    window, is_27b = keys.get("attention.sliding_window", int, 0), config["num_hidden_layers"] == GEMMA3_27B_LAYERS
    by_width = config["hidden_size"] / max(config["num_attention_heads"], 1)
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "sliding_window_pattern": keys.get("attention.sliding_window_pattern", int, 6) if window else 1,
        "rope_local_base_freq": keys.get("rope.freq_base_swa", float, 10000.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
        "query_pre_attn_scalar": by_width if is_27b else config["head_dim"],
    }


def _phi3(keys: Keys, config: Config) -> Config:
    return {
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", int, None),
    }


ARCHITECTURES = {
    "llama": Architecture(_llama, pairs_adjacent=True),
    "qwen2": Architecture(lambda keys, config: {}),
    "qwen3": Architecture(lambda keys, config: {}),
    "qwen3moe": Architecture(_qwen3_moe),
    "gpt-oss": Architecture(
        _gpt_oss,
        {"ffn_gate_inp": "mlp.router", "post_attention_norm": "post_attention_layernorm"},
        yarn={"truncate": False},
    ),
    "gemma3": Architecture(
        _gemma3,
        {
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        norm_offset=1,
        rope_theta=1e6,
    ),
    "phi3": Architecture(_phi3, {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
}


def read_architecture(contents: Contents) -> str:
    """Returns the name of a model's architecture. Raises `UnsupportedModel` unless our decoder has it."""
    if (kind := contents.get("general.type", str, "model")) != "model":
        raise contents.refusal(f"its general.type is {kind[:100]!r}, so it isn't a model")
    if (name := contents.get("general.architecture", str)) not in ARCHITECTURES:
        known = f"{', '.join(ARCHITECTURES)} (Mistral's and Mixtral's files say llama)"
        raise contents.refusal(f"the architecture {name[:100]!r} isn't read from GGUF. These are: {known}")
    return name
