"""What is known of a model from its config alone, whether our decoder or the Transformers backend will run it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from engine.checkpoints.weights import Shapes, count_values
from engine.models.cache_spec import CacheSpec
from engine.models.decoder import Decoder
from engine.models.layers.loader import Loader
from engine.models.layers.lora import LoraLayers
from engine.models.layers.rounding import Role, Rounding
from engine.models.layers.shape_source import ShapeSource
from engine.models.layers.shard import WHOLE, Shard
from engine.models.spec import DecoderSpec, blaming_the_config
from engine.types.errors import InvalidConfig


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The sizes of a model, which its memory estimate and its runner are made from."""

    family: str
    vocab_size: int
    added_tokens: int  # ids past the vocabulary, which a prompt may hold
    width: int
    row_values: int  # of the activations, for each row of a step
    rope_values: int  # of rope's float32 tables, for each position
    cache: CacheSpec  # on the Transformers backend, an estimate until the model has run
    state_bytes: int = 0  # of the recurrent state that the Transformers backend keeps for each sequence, likewise
    context: int
    dtype: str  # what the config says that the weights are stored in, unless it can't compute in that
    shapes: Shapes  # of the decoder's tensors
    roles: Mapping[str, Role]  # of the matrices among them
    unchosen: int = 0  # of their values, those of the experts that one token doesn't go through
    spec: DecoderSpec | None = None  # if our own decoder covers it
    lora: LoraLayers = field(default_factory=LoraLayers)  # its linear layers that take adapters
    shard: Shard = WHOLE  # whose activations, cache and adapters those are. The shapes are the stored ones
    held: Mapping[str, float] = field(default_factory=dict)  # the shard's part of each tensor, if that isn't 1

    @classmethod
    def of(cls, spec: DecoderSpec, stored: Shapes | None = None, shard: Shard = WHOLE) -> "ModelConfig":
        """Describes a model of our own decoder, by building it without weights. `stored` are their shapes."""
        with blaming_the_config(spec.model_type):
            decoder = Decoder(Loader(source := ShapeSource(stored), shard=shard), spec)
        return cls(
            family=spec.model_type,
            vocab_size=spec.vocab_size,
            added_tokens=spec.added_tokens,
            dtype="bfloat16" if spec.dtype == "float16" and spec.family.overflows_float16 else spec.dtype,
            width=spec.layers[0].width,
            row_values=decoder.row_values,
            rope_values=sum(rope.head_size for rope in spec.ropes.values()),
            cache=decoder.cache_spec,
            context=spec.context,
            shapes=source.shapes,
            roles=source.roles,
            unchosen=sum(layer.mlp.unchosen for layer in decoder.layers),
            spec=spec,
            lora=decoder.lora,
            shard=shard,
            held=source.held,
        )

    @property
    def is_recurrent(self) -> bool:
        return bool(self.cache.states or self.state_bytes)

    @property
    def short_context(self) -> int | None:
        """The length beyond which a sequence's tokens all take other rotations, if there is one."""
        return self.spec.short_context if self.spec else None

    @property
    def route(self) -> Literal["own", "general"]:
        """Its backend, as the API names it: "general" is the Transformers backend."""
        return "own" if self.spec else "general"

    @property
    def token_flops(self) -> int:
        """Roughly the arithmetic for one token."""
        return 2 * (count_values(self.shapes) - self.unchosen)

    def rounding(self, name: str | None) -> Rounding:
        """Returns how int8 or int4 rounds this model's matrices."""
        return Rounding(name, self.roles)

    def context_for(self, max_model_len: int | None) -> int:
        """Returns the context that a setting asks for. Raises `InvalidConfig` if the model's own is shorter."""
        if (max_model_len or 0) > self.context:
            message = f"max_model_len is {max_model_len}, and this model's context is only {self.context} tokens."
            raise InvalidConfig(message, "max_model_len")
        return max_model_len or self.context
