"""A GGUF model's metadata as transformers' config. Each key of its architecture is honoured, harmless or refused."""

import math
from typing import Any

import numpy as np

from engine.checkpoints.gguf.architectures import ARCHITECTURES, Architecture, read_architecture
from engine.checkpoints.gguf.blocks import FLOATS
from engine.checkpoints.gguf.contents import Contents
from engine.checkpoints.gguf.keys import Keys

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROPE_TENSORS = (ROPE_DIVISORS, *LONGROPE.values())  # which belong to the config
YARN_OPTIONS = {"beta_fast": float, "beta_slow": float, "truncate": bool}
SAMPLING = {  # by the key under general.sampling
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}


def read_config(contents: Contents, *, with_scaling: bool = True) -> dict[str, Any]:
    """Returns what the model's config.json would hold. Without `with_scaling`, rope's scaling is left out unread."""
    keys = Keys(contents, name := read_architecture(contents))
    architecture = ARCHITECTURES[name]
    keys.require("pooling_type", 0, "embedding models and rerankers aren't read from GGUF")
    keys.require("attention.causal", True, "only causal attention is read from GGUF")
    if EMBEDDING not in contents.tensors:
        raise contents.refusal(f"it has no tensor {EMBEDDING}")
    width, heads = keys.get("embedding_length"), keys.get("attention.head_count")
    head_size = keys.get("attention.key_length", int, width // max(heads, 1))
    turning = keys.get("rope.dimension_count", int, head_size) if name == "phi3" else head_size
    for key, size in (("attention.value_length", head_size), ("rope.dimension_count", turning)):
        keys.require(key, size, f"must be the size of a head, {head_size}")
    config = {
        "model_type": name,
        "dtype": FLOATS.get(contents.main_type, "bfloat16"),
        "vocab_size": contents.tensors[EMBEDDING][1].shape[0],
        "hidden_size": width,
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": keys.get("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.get("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_theta": keys.get("rope.freq_base", float, architecture.rope_theta),
        "tie_word_embeddings": HEAD not in contents.tensors,
        "attention_bias": "blk.0.attn_q.bias" in contents.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in contents.tensors,
    }
    if turning != head_size:
        config["partial_rotary_factor"] = (turning + 0.5) / max(head_size, 1)  # which is truncated to channels
    config |= architecture.configure(keys, config)
    if "num_experts" not in config:
        keys.require("expert_count", 0, "this architecture has no experts")
    if with_scaling:
        config["rope_scaling"] = _read_scaling(keys, architecture, turning // 2)
    else:
        keys.unread = {key for key in keys.unread if not key.startswith("rope.scal")}
    keys.refuse_unread()
    return config


def read_sampling(contents: Contents) -> dict[str, Any]:
    """Returns the default sampling settings, as generation_config.json names them."""
    given = {name: contents.get(f"general.sampling.{key}", kind, None) for key, (name, kind) in SAMPLING.items()}
    return {name: value for name, value in given.items() if value is not None}


def _read_scaling(keys: Keys, architecture: Architecture, pairs: int) -> dict[str, Any] | None:
    contents = keys.contents
    if contents.tensors.keys() & LONGROPE.values():
        keys.require("rope.scaling.type", "longrope", "it has longrope's factors")
        factors = {key: _read_divisors(contents, name, pairs) for key, name in LONGROPE.items()}
        return {"rope_type": "longrope", "attention_factor": keys.get("rope.scaling.attn_factor", float, 1), **factors}
    kind, older = keys.get("rope.scaling.type", str, "linear"), keys.get("rope.scale_linear", float, 1)
    factor = keys.get("rope.scaling.factor", float, older) or 1
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and ROPE_DIVISORS in contents.tensors):
        raise contents.refusal(f"rope's scaling {kind[:100]!r} isn't read from GGUF")
    if kind == "yarn":
        keys.require("rope.scaling.yarn_ext_factor", 1.0, "only 1 is supported")
        options = {name: keys.get(f"rope.scaling.yarn_{name}", one, None) for name, one in YARN_OPTIONS.items()}
        options["original_max_position_embeddings"] = keys.get("rope.scaling.original_context_length", int, None)
        given = {name: one for name, one in options.items() if one is not None}
        return {"rope_type": "yarn", "factor": factor, **architecture.yarn, **given}
    factor = 1 if kind == "none" else factor
    if ROPE_DIVISORS not in contents.tensors:
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    # Llama 3's scaling is stored as a divisor of each pair's frequency, which is what longrope takes.
    divisors = [divisor * factor for divisor in _read_divisors(contents, ROPE_DIVISORS, pairs)]
    return {"rope_type": "longrope", "factor": 1, "short_factor": divisors, "long_factor": divisors}


def _read_divisors(contents: Contents, name: str, pairs: int) -> list[float]:
    _, entry = contents.tensors.get(name, (None, None))
    if entry and (entry.kind, entry.shape) == ("F32", (pairs,)) and pairs <= 512:
        divisors = np.frombuffer(contents.read(name), np.float32).tolist()
        if all(0 < divisor < math.inf for divisor in divisors):
            return divisors
    raise contents.refusal(f"{name} must be {pairs} positive numbers in F32")
