"""A decoder's shape, read from config.json. Whatever we would compute wrongly is refused here, before any download."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.kernels.interface import Heads
from engine.models.families import FAMILIES, Family
from engine.models.layers.parts import LayerSpec
from engine.models.rope import Rope, read_rope
from engine.models.vision.families import VISION_FAMILIES
from engine.types.checks import Validator
from engine.types.errors import InvalidValue, UnsupportedModel

FALLBACK_KEYS = ("hidden_act", "partial_rotary_factor", "rope_parameters")  # that transformers may implement

_check = Validator(InvalidValue)


class NeedsTransformers(UnsupportedModel):
    """Our own decoder can't run this config, though the Transformers backend may."""


@dataclass(frozen=True)
class DecoderSpec:
    """A checked config of our own decoder."""

    model_type: str
    family: Family
    vocab_size: int
    added_tokens: int  # ids past the vocabulary, which a prompt may hold
    layers: tuple[LayerSpec, ...]
    tied_head: bool
    rope: Rope
    dtype: str  # what the config says that the weights are stored in


def read_spec(config: Mapping[str, Any]) -> DecoderSpec:
    """Reads and checks a config. Raises `UnsupportedModel`, or `NeedsTransformers` if that backend may run it."""
    name = str(config.get("model_type"))
    vision = VISION_FAMILIES.get(name)
    try:
        if vision and vision.decoder:
            family, config = vision.decoder(config)
        elif (family := FAMILIES.get(name)) is None:  # type: ignore[assignment]
            raise NeedsTransformers(f"Our decoder doesn't cover the model type {name!r}.")
        return _read(name, family, {**family.defaults, **config})
    except InvalidValue as error:
        kind = NeedsTransformers if error.param in FALLBACK_KEYS and not vision else UnsupportedModel
        raise kind(f"config.json: {error}") from error


def stored_dtype(config: Mapping[str, Any]) -> str:
    """Returns the dtype that a config names for its weights, and otherwise bfloat16."""
    stored = config.get("dtype") or config.get("torch_dtype")
    return stored if stored in ("float32", "float16") else "bfloat16"


def _read(name: str, family: Family, config: Mapping[str, Any]) -> DecoderSpec:
    def size(key: str, default: int | None = None, limit: int = 2**24) -> int:
        value = default if config.get(key) is None else config[key]
        _check.integer(key, value, 1, limit)
        return int(value)  # type: ignore[arg-type]

    _refuse_variants(family, config)
    width, queries = size("hidden_size"), size("num_attention_heads")
    heads = Heads(queries, size("num_key_value_heads", queries), size("head_dim", width // queries, limit=1024))
    if heads.queries % heads.kv:
        _check.refuse("num_key_value_heads", heads.kv, f"a divisor of num_attention_heads ({heads.queries})")
    if heads.size % 2:
        _check.refuse("head_dim", heads.size, "even")
    _check.number("rms_norm_eps", norm_eps := config.get("rms_norm_eps", 1e-6), 0, 1)
    window = size("sliding_window") if _has_window(family, config) else None
    biased = frozenset(family.biased).union(*(names for key, names in family.biased_if.items() if config.get(key)))
    mlp_width = size("intermediate_size")
    layer = partial(LayerSpec, width=width, mlp_width=mlp_width, heads=heads, norm_eps=norm_eps, biased=biased)
    return DecoderSpec(
        model_type=name,
        family=family,
        vocab_size=size("vocab_size"),
        added_tokens=size("additional_vocab_size") if family.names.added_embedding else 0,
        layers=tuple(layer(window=one) for one in _windows(config, size("num_hidden_layers", limit=1024), window)),
        tied_head=bool(config.get("tie_word_embeddings")),
        rope=read_rope(config, family, heads.size, size("max_position_embeddings")),
        dtype=stored_dtype(config),
    )


def _refuse_variants(family: Family, config: Mapping[str, Any]) -> None:
    """Raises `InvalidValue` for a setting that our decoder doesn't implement."""
    named = config.get("architectures")
    if named and family.architecture.lower() not in str(named).lower():
        _check.refuse("architectures", named, family.architecture)
    if config.get("is_causal") is False:
        _check.refuse("is_causal", False, "true")
    if config.get("dual_chunk_attention_config"):
        _check.refuse("dual_chunk_attention_config", config["dual_chunk_attention_config"], "absent")
    _check.choice("hidden_act", config.get("hidden_act", "silu"), ("silu", "swish"))


def _has_window(family: Family, config: Mapping[str, Any]) -> bool:
    switched_off = "use_sliding_window" in family.defaults and not config["use_sliding_window"]
    return family.has_sliding_window and not switched_off and config["sliding_window"] is not None


def _windows(config: Mapping[str, Any], layers: int, window: int | None) -> tuple[int | None, ...]:
    """Returns each layer's sliding window, or None where it sees the whole context."""
    kinds = config.get("layer_types")
    if kinds is None:
        return tuple(window if layer >= (config.get("max_window_layers") or 0) else None for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        _check.refuse("layer_types", kinds, f"a list of {layers} kinds")
    for kind in kinds:
        _check.choice("layer_types", kind, ("full_attention", "sliding_attention"))
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
