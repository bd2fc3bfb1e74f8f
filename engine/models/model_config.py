"""What is known of a model from its config alone, and by which route it will run."""

from dataclasses import dataclass
from importlib import import_module
from typing import Literal

from engine.checkpoints.checkpoint import Checkpoint
from engine.kernels.interface import Heads
from engine.models.spec import DecoderSpec, Uncovered, read_spec
from engine.models.tensors import Shapes, tensor_shapes
from engine.types.errors import InvalidConfig


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    added_tokens: int  # ids past the vocabulary, which a prompt may hold
    width: int
    mlp_width: int
    heads: Heads
    cached_heads: tuple[Heads, ...]  # of each attention layer; for transformers, an estimate until it has run
    state_bytes: int = 0  # of each sequence's recurrent state, likewise
    context: int
    dtype: str  # what the config says that the weights are stored in
    shapes: Shapes  # of the decoder's tensors
    spec: DecoderSpec | None = None  # if our own decoder covers it

    @property
    def route(self) -> Literal["own", "general"]:
        return "own" if self.spec else "general"

    def context_for(self, max_model_len: int | None) -> int:
        if (max_model_len or 0) > self.context:
            message = f"max_model_len is {max_model_len}, and this model's context is only {self.context} tokens."
            raise InvalidConfig(message, "max_model_len")
        return max_model_len or self.context


def read_model_config(checkpoint: Checkpoint) -> ModelConfig:
    """Raises `UnsupportedModel`. Only the Transformers backend loads torch and transformers."""
    try:
        spec = read_spec(checkpoint.config)
    except Uncovered:
        return import_module("engine.transformers_backend.meta_model").MetaModel(checkpoint).model_config
    shared = {name: getattr(spec, name) for name in ("family", "vocab_size", "added_tokens", "width", "mlp_width")}
    return ModelConfig(
        **shared,
        heads=spec.heads,
        cached_heads=(spec.heads,) * spec.layers,
        context=spec.rope.context,
        dtype=spec.dtype,
        shapes=tensor_shapes(spec),
        spec=spec,
    )
