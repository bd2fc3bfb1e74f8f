"""Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini: Llama with its projections stored fused."""

from collections.abc import Mapping
from functools import partial

from engine.models.families.family import Config, Family
from engine.models.layers.attention import Attention
from engine.models.layers.parts import GatedMlp
from engine.models.layers.spec import CheckedConfig
from engine.models.rope import RopeStyle


def _translate(config: CheckedConfig) -> Config:
    """Renames longrope, which the first checkpoints call "su" or "yarn"."""
    given = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(given, Mapping) and given.get("rope_type", given.get("type")) in ("su", "yarn"):
        return {"rope_scaling": {**given, "rope_type": "longrope"}}
    return {}


PHI3 = Family(
    "Phi3ForCausalLM",
    {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    mixer=partial(Attention, qkv="self_attn.qkv_proj"),
    mlp=partial(GatedMlp, gate_up="mlp.gate_up_proj"),
    translate=_translate,
    has_sliding_window=True,
    rope=RopeStyle(partial=True),
)
