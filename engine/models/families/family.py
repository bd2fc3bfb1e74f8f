"""What a family declares: the parts of its layers, its tensors' names, and how its config is read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.checkpoints.weights import HARMLESS
from engine.models.layers.attention import Attention
from engine.models.layers.loader import Loader
from engine.models.layers.parts import FeedForward, GatedMlp, Inputs, Mixer, PreNorms
from engine.models.layers.spec import FULL, SLIDING, CheckedConfig, LayerSpec
from engine.models.rope import RopeStyle
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

Config = Mapping[str, Any]

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
FROM_THE_TOP = ("architectures", "quantization_config", "dtype", "torch_dtype")
MOST_LAYERS = 1024
LLAVA_PREFIXES = (  # of vision models that transformers lays out like LLaVA, in its several releases
    ("language_model.", ""),
    ("model.language_model.", "model."),
    ("vision_tower.vision_model.", "vision_tower."),
    ("model.vision_tower.vision_model.", "vision_tower."),
    ("model.vision_tower.", "vision_tower."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
)

_check = Validator(InvalidValue)


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps the decoder's tensors. Those inside a layer are named by its parts."""

    body: str = "model"
    head: str = "lm_head"
    embedding: str = "embed_tokens.weight"  # these four lie in the body
    added_embedding: str = ""  # more rows, for tokens that are only ever read. It may be the embedding itself
    norm: str = "norm"
    layers: str = "layers"
    other_prefixes: tuple[tuple[str, str], ...] = ()  # as some checkpoints spell them, and as they are spelled here
    unread: tuple[str, ...] = ()  # patterns of the tensors that a checkpoint may hold for other purposes

    @property
    def harmless(self) -> re.Pattern[str]:
        """Matches the tensors that may be left unread."""
        return re.compile("|".join((HARMLESS.pattern, *self.unread)))


@dataclass(frozen=True)
class Family:
    """One architecture of our own decoder. The defaults are Llama's parts and names."""

    architecture: str
    defaults: Config  # what transformers assumes for keys that a config leaves out
    mixer: Callable[[Loader, LayerSpec], Mixer] = Attention
    mlp: Callable[[Loader, LayerSpec], FeedForward] = GatedMlp
    norms: Callable[[Loader, LayerSpec], PreNorms] = PreNorms
    inputs: Callable[[Loader, LayerSpec], Inputs] | None = None  # given the body's loader, and the first layer
    names: Names = Names()
    respelled: "Family | None" = None  # the family under other names, for a checkpoint that has that one's embedding
    # Other names that a layer's projections go by, each with the modules that adapters are matched to in its place.
    lora_aliases: Mapping[str, str] = field(default_factory=dict)
    is_nested: bool = False  # whether the decoder's config is `text_config`
    translate: Callable[[CheckedConfig], Config] | None = None  # returns the keys that older spellings stand for
    layer_kinds: tuple[str, ...] = (FULL, SLIDING)  # that `layer_types` may hold
    biased: tuple[str, ...] = ()  # projections that always have a bias
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # and those that a config key gives one
    has_sliding_window: bool = False  # whether the config's sliding window applies
    rope: RopeStyle = field(default_factory=RopeStyle)
    activation_key: str = "hidden_act"
    activations: tuple[str, ...] = ("silu", "swish")  # the first is the default
    norm_offset: float = 0  # added to the stored weights of RMS norms
    caps_logits: bool = False  # whether the config's `final_logit_softcapping` applies
    overflows_float16: bool = False  # whether the activations of its trained models do

    def lora_modules(self, module: str) -> list[str]:
        """Returns the names that adapters know a module by, however the checkpoint or the adapter spells it.

        A fused module has several, for its outputs in order.
        """
        found, names = re.fullmatch(r".*?\.(\d+)\.(.+)", module), (self.respelled or self).names
        if not found or found[2] not in self.lora_aliases:
            return [module]
        return [f"{names.body}.{names.layers}.{found[1]}.{part}" for part in self.lora_aliases[found[2]].split()]


def text_config(config: Config) -> dict[str, Any]:
    """Returns the decoder's config, whether flat or nested.

    Some nested ones still say at the top how the weights are stored.
    """
    if not isinstance(text := config.get("text_config") or config, Mapping):
        _check.refuse("text_config", text, "an object")
    ties = [one["tie_word_embeddings"] for one in (config, text) if "tie_word_embeddings" in one]
    top = {name: config.get(name) or text.get(name) for name in FROM_THE_TOP} | {
        "architectures": config.get("architectures")
    }
    return {**text, **top, **({"tie_word_embeddings": any(ties)} if ties else {})}


def layer_types(config: CheckedConfig, period: int, usual: str) -> Any:
    """Returns the config's kinds of layer. By default the last of each `period` sees the whole context."""
    layers = config.size("num_hidden_layers", most=MOST_LAYERS)
    return config.get("layer_types") or [usual if (index + 1) % period else FULL for index in range(layers)]
