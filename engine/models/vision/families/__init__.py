"""The vision families: where each keeps its decoder's config and tensors, and the module of its processor and tower."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from engine.models.families import FAMILIES
from engine.models.families.family import ATTENTION, LLAVA_PREFIXES, Config, Family, Names, text_config
from engine.models.families.molmo2 import MOLMO2
from engine.models.families.qwen3_5 import DRAFT_LAYERS, NESTED
from engine.models.layers.attention import Attention
from engine.models.layers.parts import GatedMlp, PreNorms, SandwichNorms
from engine.models.rope import RopeStyle
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

MINICPM_DECODERS = {"2.5": "llama", "2.6": "qwen2", "4.0": "llama", "4.5": "qwen3"}

_check = Validator(InvalidValue)


@dataclass(frozen=True)
class VisionFamily:
    """A vision family's entry: its module, and the function that gives its decoder's family and config."""

    module: str  # in this package
    decoder: Callable[[Config], tuple[Family, Config]] | None = None  # None if it is also among the text families

    @property
    def is_optional(self) -> bool:
        """Whether a checkpoint whose tower can't be run is served as a text model."""
        return self.decoder is None


def minicpm_version(config: Config) -> str:
    """Returns a MiniCPM-V config's version, as a key of `MINICPM_DECODERS`. Raises `InvalidValue` for any other."""
    version = str(config.get("version"))
    _check.choice("version", version := "4.0" if version == "4" else version, MINICPM_DECODERS)
    return version


def _smolvlm(config: Config) -> tuple[Family, Config]:
    text = text_config(config)
    _check.choice("text_config.model_type", text.get("model_type", "llama"), ("llama",))
    family = replace(FAMILIES["llama"], architecture="ForConditionalGeneration", names=Names(body="model.text_model"))
    return family, text


def _minicpm(config: Config) -> tuple[Family, Config]:
    family = FAMILIES[MINICPM_DECODERS[minicpm_version(config)]]
    names = replace(family.names, body="llm.model", head="llm.lm_head")
    return replace(family, architecture="MiniCPMV", names=names), config


def _around_any_decoder(config: Config, *, architecture: str, usual: str, names: Names) -> tuple[Family, Config]:
    """Returns the decoder of a family whose `text_config` may be that of any text family."""
    text, kinds = text_config(config), [kind for kind, family in FAMILIES.items() if not family.is_nested]
    _check.choice("text_config.model_type", kind := text.get("model_type", usual), kinds)
    family = FAMILIES[kind]
    rope = replace(family.rope, sections=())  # a token has one position
    return replace(family, architecture=architecture, names=names, rope=rope, caps_logits=False), text


def _qwen3_vl_moe(config: Config) -> tuple[Family, Config]:
    """Returns Qwen3-MoE, which here always normalises the weights of the chosen experts."""
    return QWEN3_VL_MOE, {**text_config(config), "norm_topk_prob": True}


def _molmo(config: Config) -> tuple[Family, Config]:
    """Returns Molmo-7B-D's decoder, which is Qwen2 under other names.

    The Molmo models on OLMo's decoder are refused, by the settings in which they differ.
    """
    for name in ("attention_layer_norm", "norm_after", "clip_qkv", "weight_tying"):
        if config.get(name):
            _check.refuse(name, config[name], "off, as in Molmo-7B-D")
    _check.choice("layer_norm_type", config.get("layer_norm_type", "rms"), ("rms",))
    _check.integer("intermediate_size", config.get("intermediate_size"), 2, 2**24)
    translated = {
        "vocab_size": config.get("embedding_size") or config.get("vocab_size"),
        "additional_vocab_size": 128,
        "intermediate_size": config["intermediate_size"] // 2,
        "rms_norm_eps": config.get("layer_norm_eps", 1e-5),
    }
    return MOLMO, {**config, **translated}


def _qwen(base: str, architecture: str, defaults: Config, rope: RopeStyle) -> Family:
    """Returns a text family as it is inside a Qwen-VL model."""
    family = FAMILIES[base]
    defaults = {**family.defaults, **defaults}
    return replace(family, architecture=architecture, defaults=defaults, names=Names(other_prefixes=NESTED), rope=rope)


QWEN2_VL = _qwen(
    "qwen2",
    "Qwen2_5_VLForConditionalGeneration",
    {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    RopeStyle(sections=(16, 24, 24)),
)
QWEN3_VL = _qwen(
    "qwen3", "Qwen3VLForConditionalGeneration", {"rope_theta": 5e5}, RopeStyle(sections=(24, 20, 20), interleaved=True)
)
QWEN3_VL_MOE = _qwen(
    "qwen3_moe",
    "Qwen3VLMoeForConditionalGeneration",
    {"rope_theta": 5e5, "max_position_embeddings": 128000},
    QWEN3_VL.rope,
)

_minicpm46 = partial(
    _around_any_decoder,
    architecture="MiniCPMV4_6ForConditionalGeneration",
    usual="qwen3_5_text",
    names=Names(other_prefixes=NESTED[:1], unread=(DRAFT_LAYERS,)),
)
_mistral3 = partial(
    _around_any_decoder,
    architecture="Mistral3ForConditionalGeneration",
    usual="mistral",
    names=Names(other_prefixes=LLAVA_PREFIXES),
)

MOLMO = Family(
    "MolmoForCausalLM",
    {},
    mixer=partial(Attention, qkv="att_proj", out="attn_out"),
    mlp=partial(GatedMlp, gate_up="ff_proj", down="ff_out", up_first=True),
    norms=partial(PreNorms, before=("attn_norm", "ff_norm")),
    names=Names(
        body="model.transformer",
        head="model.transformer.ff_out",
        embedding="wte.embedding",
        added_embedding="wte.new_embedding",
        norm="ln_f",
        layers="blocks",
    ),
    biased_if={"qkv_bias": ("att_proj",)},
)

GLM = Family(
    "Glm4vForConditionalGeneration",
    {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5},
    mlp=partial(GatedMlp, gate_up="mlp.gate_up_proj"),
    norms=partial(SandwichNorms, after=("post_self_attn_layernorm", "post_mlp_layernorm")),
    names=Names(other_prefixes=NESTED),
    biased=ATTENTION[:3],
    rope=RopeStyle(partial=True, pairs_adjacent=True, sections=(8, 12, 12)),
)

VISION_FAMILIES = {
    "smolvlm": VisionFamily("smolvlm", _smolvlm),
    "idefics3": VisionFamily("smolvlm", _smolvlm),
    "molmo": VisionFamily("molmo", _molmo),
    "minicpmv": VisionFamily("minicpm", _minicpm),
    "molmo2": VisionFamily("molmo2", lambda config: (MOLMO2, text_config(config))),
    "minicpmv4_6": VisionFamily("minicpm46", _minicpm46),
    "glm4v": VisionFamily("glm", lambda config: (GLM, text_config(config))),
    "qwen2_5_vl": VisionFamily("qwen2", lambda config: (QWEN2_VL, text_config(config))),
    "qwen3_vl": VisionFamily("qwen3", lambda config: (QWEN3_VL, text_config(config))),
    "qwen3_vl_moe": VisionFamily("qwen3", _qwen3_vl_moe),
    "qwen3_5": VisionFamily("qwen3_5"),
    "qwen3_5_moe": VisionFamily("qwen3_5"),
    "gemma3": VisionFamily("gemma3"),
    "mistral3": VisionFamily("mistral3", _mistral3),
}
