"""Gemma 3: five sliding layers to each whole one, with a rope for each kind, and four norms in a layer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from engine.models.families.family import ATTENTION, LLAVA_PREFIXES, Config, Family, Names, layer_types
from engine.models.layers.attention import QK_NORMS, Attention
from engine.models.layers.loader import Loader
from engine.models.layers.parts import SandwichNorms, ScaledEmbeddings
from engine.models.layers.spec import FULL, SLIDING, CheckedConfig, LayerSpec
from engine.models.rope import RopeStyle
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

NORMS = {
    "before": ("input_layernorm", "pre_feedforward_layernorm"),
    "after": ("post_attention_layernorm", "post_feedforward_layernorm"),
}

_check = Validator(InvalidValue)


def _attention(load: Loader, spec: LayerSpec) -> Attention:
    return Attention(load, spec, qk_norms=QK_NORMS, scale=spec.config.number("query_pre_attn_scalar") ** -0.5)


def _translate(config: CheckedConfig) -> Config:
    """Gives each kind of layer its rope. A `rope_scaling` is for the whole layers alone."""
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if config.get(key):
            _check.refuse(key, config[key], "off")
    given, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not isinstance(given, Mapping) or not all(isinstance(one, Mapping) for one in (scaling, *given.values())):
        _check.refuse("rope_parameters", given or scaling, "settings for each kind of layer")
    ropes = {
        FULL: {"rope_theta": config.get("rope_theta", 1e6), **given.get(FULL, {}), **scaling},
        SLIDING: {"rope_theta": config.get("rope_local_base_freq", 1e4), **given.get(SLIDING, {})},
    }
    kinds = layer_types(config, config.size("sliding_window_pattern", 6), SLIDING)
    return {"layer_types": kinds, "rope_parameters": ropes, "rope_scaling": None}


GEMMA3_TEXT = Family(
    "Gemma3ForCausalLM",
    {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    mixer=_attention,
    norms=partial(SandwichNorms, before=NORMS["before"], after=NORMS["after"]),
    inputs=ScaledEmbeddings,
    translate=_translate,
    biased_if={"attention_bias": ATTENTION},
    has_sliding_window=True,
    rope=RopeStyle(by_layer_kind=True),
    activation_key="hidden_activation",
    activations=("gelu_pytorch_tanh", "gelu"),
    norm_offset=1,
    caps_logits=True,
    overflows_float16=True,
)
GEMMA3 = replace(
    GEMMA3_TEXT,
    architecture="Gemma3ForConditionalGeneration",
    names=Names(
        other_prefixes=LLAVA_PREFIXES,
        unread=(r"(vision_tower|multi_modal_projector)\..*",),
    ),
    is_nested=True,
    caps_logits=False,
)
