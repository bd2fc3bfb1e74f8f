"""gpt-oss: experts with biases and a clamped gate, attention with sinks, and a window in every other layer."""

from functools import partial

from engine.kernels.operands import ClampedSwiglu
from engine.models.families.family import ATTENTION, Config, Family, layer_types
from engine.models.layers.attention import Attention
from engine.models.layers.experts import ExpertMlp
from engine.models.layers.loader import Loader
from engine.models.layers.spec import SLIDING, CheckedConfig, LayerSpec

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _mlp(load: Loader, spec: LayerSpec) -> ExpertMlp:
    gate = ClampedSwiglu(spec.config.number("swiglu_alpha", 1.702), spec.config.number("swiglu_limit", 7))
    return ExpertMlp(load, spec, router="mlp.router", middle_key="intermediate_size", gate=gate, bias=True)


def _translate(config: CheckedConfig) -> Config:
    return {"layer_types": layer_types(config, 2, SLIDING), "rope_parameters": config.get("rope_parameters") or YARN}


GPT_OSS = Family(
    "GptOssForCausalLM",
    {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    },
    mixer=partial(Attention, sinks="self_attn.sinks"),
    mlp=_mlp,
    translate=_translate,
    biased_if={"attention_bias": ATTENTION},
    has_sliding_window=True,
)
