"""A GGUF model's metadata as transformers' config. Each key of its architecture is honoured, harmless or refused."""

import math
from typing import Any

import numpy as np

from engine.checkpoints.gguf.blocks import FLOATS
from engine.checkpoints.gguf.contents import REQUIRED, Contents

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # each is also a `model_type`. Mistral's files say llama
EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
HARMLESS_KEYS = (
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "attention.layer_norm_epsilon"),
    *("expert_used_count", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
)
YARN_OPTIONS = {"beta_fast": float, "beta_slow": float, "truncate": bool}
SAMPLING = {  # by the key under general.sampling
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}


class _Keys:
    """The keys of a model's architecture, without its name before them. It notes which have been read."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        self._contents, self._prefix = contents, f"{architecture}."
        own = (key.removeprefix(self._prefix) for key in contents.metadata if key.startswith(self._prefix))
        self.unread = set(own).difference(HARMLESS_KEYS)

    def get(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        self.unread.discard(key)
        return self._contents.get(self._prefix + key, kind, default)

    def require(self, key: str, usual: Any, reason: str) -> None:
        """Raises `UnsupportedModel` unless a key is absent, or has its usual value."""
        if (value := self.get(key, type(usual), usual)) != usual:
            raise self._contents.refusal(f"{self._prefix}{key} is {value}, and {reason}")

    def refuse_unread(self) -> None:
        if self.unread:
            key = min(self.unread)[:100]
            advice = ". Give the model's rope_scaling in hf_overrides" if key.startswith("rope.scaling.") else ""
            raise self._contents.refusal(f"{self._prefix}{key} may change answers, and isn't supported{advice}")


def read_architecture(contents: Contents) -> str:
    """Returns the name of a model's architecture. Raises `UnsupportedModel` unless our decoder has it."""
    if (kind := contents.get("general.type", str, "model")) != "model":
        raise contents.refusal(f"its general.type is {kind[:100]!r}, so it isn't a model")
    if (name := contents.get("general.architecture", str)) not in ARCHITECTURES:
        known = f"{', '.join(ARCHITECTURES)} (Mistral's files say llama)"
        raise contents.refusal(f"the architecture {name[:100]!r} isn't read from GGUF. These are: {known}")
    return name


def read_config(contents: Contents, *, with_scaling: bool = True) -> dict[str, Any]:
    """Returns what the model's config.json would hold. Without `with_scaling`, rope's scaling is left out unread."""
    keys = _Keys(contents, architecture := read_architecture(contents))
    keys.require("expert_count", 0, "mixtures of experts aren't read from GGUF")
    keys.require("pooling_type", 0, "embedding models and rerankers aren't read from GGUF")
    keys.require("attention.causal", True, "only causal attention is read from GGUF")
    if EMBEDDING not in contents.tensors:
        raise contents.refusal(f"it has no tensor {EMBEDDING}")
    width, heads = keys.get("embedding_length"), keys.get("attention.head_count")
    head_size = keys.get("attention.key_length", int, width // max(heads, 1))
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.require(key, head_size, f"must be the size of a head, {head_size}")
    config = {
        "model_type": architecture,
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
        "rope_theta": keys.get("rope.freq_base", float, 10000.0),
        "tie_word_embeddings": HEAD not in contents.tensors,
        "attention_bias": "blk.0.attn_q.bias" in contents.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in contents.tensors,
    }
    if architecture == "llama" and (window := keys.get("attention.sliding_window", int, 0)):
        config |= {"model_type": "mistral", "sliding_window": window}
    if with_scaling:
        config["rope_scaling"] = _read_scaling(contents, keys, head_size // 2)
    else:
        keys.unread = {key for key in keys.unread if not key.startswith("rope.scal")}
    keys.refuse_unread()
    return config


def read_sampling(contents: Contents) -> dict[str, Any]:
    """Returns the default sampling settings, as generation_config.json names them."""
    given = {name: contents.get(f"general.sampling.{key}", kind, None) for key, (name, kind) in SAMPLING.items()}
    return {name: value for name, value in given.items() if value is not None}


def _read_scaling(contents: Contents, keys: _Keys, pairs: int) -> dict[str, Any] | None:
    kind, older = keys.get("rope.scaling.type", str, "linear"), keys.get("rope.scale_linear", float, 1)
    factor = keys.get("rope.scaling.factor", float, older) or 1
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and ROPE_DIVISORS in contents.tensors):
        raise contents.refusal(f"rope's scaling {kind[:100]!r} isn't read from GGUF")
    if kind == "yarn":
        keys.require("rope.scaling.yarn_ext_factor", 1.0, "only 1 is supported")
        options = {name: keys.get(f"rope.scaling.yarn_{name}", one, None) for name, one in YARN_OPTIONS.items()}
        options["original_max_position_embeddings"] = keys.get("rope.scaling.original_context_length", int, None)
        return {"rope_type": "yarn", "factor": factor} | {name: one for name, one in options.items() if one is not None}
    factor = 1 if kind == "none" else factor
    if ROPE_DIVISORS not in contents.tensors:
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    # Llama 3's scaling is stored as a divisor of each pair's frequency, which is what longrope takes.
    divisors = [divisor * factor for divisor in _read_divisors(contents, pairs)]
    return {"rope_type": "longrope", "factor": 1, "short_factor": divisors, "long_factor": divisors}


def _read_divisors(contents: Contents, pairs: int) -> list[float]:
    _, entry = contents.tensors[ROPE_DIVISORS]
    if (entry.kind, entry.shape) == ("F32", (pairs,)) and pairs <= 512:
        divisors = np.frombuffer(contents.read(ROPE_DIVISORS), np.float32).tolist()
        if all(0 < divisor < math.inf for divisor in divisors):
            return divisors
    raise contents.refusal(f"{ROPE_DIVISORS} must be {pairs} positive numbers in F32")
