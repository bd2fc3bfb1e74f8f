"""Qwen3.5: a hybrid, with three recurrent layers to each layer of gated attention."""

from dataclasses import replace

from engine.models.families.family import ATTENTION, Config, Family, Names, layer_types
from engine.models.layers.attention import QK_NORMS, GatedAttention
from engine.models.layers.loader import Loader
from engine.models.layers.parts import Mixer
from engine.models.layers.recurrent import GatedDeltaNet
from engine.models.layers.spec import FULL, LINEAR, CheckedConfig, LayerSpec
from engine.models.rope import RopeStyle

NESTED = (("model.language_model.", "model."), ("model.visual.", "visual."))
OVERNESTED = (  # as some releases of transformers save a fine-tune
    ("model.language_model.language_model.language_model.", "model."),
    ("model.language_model.visual.", "visual."),
)
DRAFT_LAYERS = r"(model\.)?mtp\..*"  # which predict several tokens at once


def _mixer(load: Loader, spec: LayerSpec) -> Mixer:
    return GatedDeltaNet(load, spec) if spec.kind == LINEAR else GatedAttention(load, spec, qk_norms=QK_NORMS)


def _translate(config: CheckedConfig) -> Config:
    return {"layer_types": layer_types(config, config.size("full_attention_interval", 4), LINEAR)}


QWEN3_5_TEXT = Family(
    "Qwen3_5ForCausalLM",
    {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    mixer=_mixer,
    names=Names(other_prefixes=OVERNESTED + NESTED, unread=(DRAFT_LAYERS, r"visual\..*")),
    translate=_translate,
    layer_kinds=(FULL, LINEAR),
    biased_if={"attention_bias": ATTENTION},
    rope=RopeStyle(partial=True, sections=(11, 11, 10), interleaved=True),
    norm_offset=1,
)
QWEN3_5 = replace(QWEN3_5_TEXT, architecture="Qwen3_5ForConditionalGeneration or Qwen3_5ForCausalLM", is_nested=True)
