"""A decoder's shape, read from config.json. Whatever we would compute wrongly is refused here, before any download."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from engine.kernels.interface import Heads
from engine.models.families import FAMILIES
from engine.models.families.family import MOST_LAYERS, Family, text_config
from engine.models.layers.loader import GELUS
from engine.models.layers.spec import FULL, LINEAR, SLIDING, CheckedConfig, LayerSpec
from engine.models.rope import Rope, read_rope
from engine.models.vision.families import VISION_FAMILIES
from engine.types.checks import Validator
from engine.types.errors import InvalidConfig, InvalidValue, UnsupportedModel

FALLBACK_KEYS = (  # that transformers may implement
    "hidden_act",
    "hidden_activation",
    "partial_rotary_factor",
    "rope_parameters",
    "attn_logit_softcapping",
    "per_layer_config",
)
PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}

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
    logit_cap: float | None
    dtype: str  # what the config says that the weights are stored in

    @property
    def ropes(self) -> dict[str, Rope]:
        """Its layers' ropes, by the buffers that hold their angles."""
        return {layer.rotations: layer.rope for layer in self.layers}

    @property
    def context(self) -> int:
        return min(rope.context for rope in self.ropes.values())

    @property
    def short_context(self) -> int | None:
        return next((rope.short_context for rope in self.ropes.values() if rope.short_context), None)


def read_spec(config: Mapping[str, Any]) -> DecoderSpec:
    """Reads and checks a config. Raises `UnsupportedModel`, or `NeedsTransformers` if that backend may run it.

    The keys that only a part reads are checked when the decoder is built, as `ModelConfig.of` does.
    """
    name = str(config.get("model_type"))
    vision = VISION_FAMILIES.get(name)
    with blaming_the_config(name):
        if vision and vision.decoder:
            family, config = vision.decoder(config)
        elif (family := FAMILIES.get(name)) is None:  # type: ignore[assignment]
            raise NeedsTransformers(f"Our decoder doesn't cover the model type {name!r}.")
        checked = CheckedConfig({**family.defaults, **(text_config(config) if family.is_nested else config)})
        if family.translate:
            checked.update(family.translate(checked))
        return _read(name, family, checked)


@contextmanager
def blaming_the_config(model_type: str) -> Iterator[None]:
    """Turns a wrong value into `UnsupportedModel`, or `NeedsTransformers` if that backend may implement it."""
    try:
        yield
    except InvalidConfig:  # a setting that doesn't suit the model
        raise
    except InvalidValue as error:
        vision = VISION_FAMILIES.get(model_type)
        may_run = error.param in FALLBACK_KEYS and (vision is None or vision.is_optional)
        raise (NeedsTransformers if may_run else UnsupportedModel)(f"config.json: {error}") from error


def stored_dtype(config: Mapping[str, Any]) -> str:
    """Returns the dtype that a config names for its weights, and otherwise bfloat16."""
    stored = config.get("dtype") or config.get("torch_dtype")
    return stored if stored in ("float32", "float16") else "bfloat16"


def _read(name: str, family: Family, config: CheckedConfig) -> DecoderSpec:
    _refuse_variants(family, config)
    capped = family.caps_logits and config.get("final_logit_softcapping") is not None
    return DecoderSpec(
        model_type=name,
        family=family,
        vocab_size=config.size("vocab_size"),
        added_tokens=config.size("additional_vocab_size", least=0) if family.names.added_embedding else 0,
        layers=tuple(_layers(family, config)),
        tied_head=bool(config.get("tie_word_embeddings")),
        logit_cap=config.number("final_logit_softcapping") if capped else None,
        dtype=stored_dtype(config),
    )


def _refuse_variants(family: Family, config: Mapping[str, Any]) -> None:
    """Raises `InvalidValue` for a setting that our decoder doesn't implement."""
    named = config.get("architectures")
    if named and not any(one.lower() in str(named).lower() for one in family.architecture.split(" or ")):
        _check.refuse("architectures", named, family.architecture)
    if config.get("is_causal") is False:
        _check.refuse("is_causal", False, "true")
    if config.get("dual_chunk_attention_config"):
        _check.refuse("dual_chunk_attention_config", config["dual_chunk_attention_config"], "absent")


def _layers(family: Family, config: CheckedConfig) -> Iterator[LayerSpec]:
    activation = config.get(family.activation_key, family.activations[0])
    _check.choice(family.activation_key, activation, family.activations)
    _check.number("rms_norm_eps", norm_eps := config.get("rms_norm_eps", 1e-6), 0, 1)
    window = config.size("sliding_window") if _has_window(family, config) else None
    biased = frozenset(family.biased).union(*(names for key, names in family.biased_if.items() if config.get(key)))
    kinds, overrides = _kinds(family, config), _per_layer(config)
    ropes: dict[tuple[str, int], Rope] = {}  # by the kind of layer, where that matters, and the size of its heads
    for index, kind in enumerate(kinds):
        heads = _heads(CheckedConfig(config | overrides.get(index, {})))
        if (key := (kind if family.rope.by_layer_kind else "", heads.size)) not in ropes:
            ropes[key] = _rope(family, config, *key)
            if len({rope.short_context for rope in ropes.values()}) > 1:
                _check.refuse("rope_parameters", config["rope_parameters"], "the same longrope for all layers, or none")
        yield LayerSpec(
            index=index,
            kinds=kinds,
            config=config,
            width=config.size("hidden_size"),
            heads=heads,
            window=window if kind == SLIDING else None,
            rope=ropes[key],
            rotations=f"rope_{list(ropes).index(key)}_rotations",
            activation=GELUS.get(activation) or "silu",
            norm_eps=float(norm_eps),
            norm_offset=family.norm_offset,
            biased=biased,
        )


def _heads(config: CheckedConfig) -> Heads:
    queries = config.size("num_attention_heads")
    size = config.size("head_dim", config.size("hidden_size") // queries, most=1024)
    heads = Heads(queries, config.size("num_key_value_heads", queries), size)
    if heads.queries % heads.kv:
        _check.refuse("num_key_value_heads", heads.kv, f"a divisor of num_attention_heads ({heads.queries})")
    if heads.size % 2:
        _check.refuse("head_dim", heads.size, "even")
    return heads


def _rope(family: Family, config: CheckedConfig, kind: str, head_size: int) -> Rope:
    given: Mapping[str, Any] = config
    if kind:
        if not isinstance(by_kind := config["rope_parameters"], Mapping) or kind not in by_kind:
            _check.refuse("rope_parameters", by_kind, "settings for each kind of layer")
        given = {**config, "rope_parameters": by_kind[kind]}
    return read_rope(given, family.rope, head_size, config.size("max_position_embeddings"))


def _has_window(family: Family, config: Mapping[str, Any]) -> bool:
    switched_off = "use_sliding_window" in family.defaults and not config["use_sliding_window"]
    return family.has_sliding_window and not switched_off and config["sliding_window"] is not None


def _kinds(family: Family, config: CheckedConfig) -> tuple[str, ...]:
    """Returns each layer's kind. A sliding layer sees the whole context if the model has no window."""
    kinds, layers = config.get("layer_types"), config.size("num_hidden_layers", most=MOST_LAYERS)
    if kinds is None:
        first_sliding = config.size("max_window_layers", 0, least=0)
        return tuple(SLIDING if layer >= first_sliding else FULL for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        _check.refuse("layer_types", kinds, f"a list of {layers} kinds")
    for kind in kinds:
        _check.choice("layer_types", kind, family.layer_kinds)
    if set(kinds) == {LINEAR}:
        _check.refuse("layer_types", kinds, "a list with a layer of attention")
    return tuple(kinds)


def _per_layer(config: CheckedConfig) -> dict[int, dict[str, Any]]:
    """Returns the keys that some layers have their own values for, by layer."""
    given = config.get("per_layer_config") or {}
    if not isinstance(given, Mapping) or not all(
        str(index).isdecimal() and isinstance(own, dict) and own.keys() <= PER_LAYER_KEYS
        for index, own in given.items()
    ):
        _check.refuse("per_layer_config", given, f"each layer's {' and '.join(sorted(PER_LAYER_KEYS))}")
    return {int(index): own for index, own in given.items()}
