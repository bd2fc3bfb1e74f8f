"""Ministral 3: Mistral, with queries that grow in steps once a sequence is longer than it was trained for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from engine.kernels.interface import LayerCache, Step
from engine.models.families.family import Config, Family
from engine.models.layers.attention import Attention
from engine.models.layers.loader import Loader
from engine.models.layers.parts import Activations
from engine.models.layers.spec import CheckedConfig, LayerSpec
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

if TYPE_CHECKING:
    from torch import Tensor

BETA = "llama_4_scaling_beta"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    BETA: 0.1,
}

_check = Validator(InvalidValue)


class QueryScales:
    """Looks up what each row's queries are multiplied by, which goes by its position."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        self.buffers = {"query_scales": 1}
        self._kernels, rope, source = load.source.kernels, spec.rope, load.source
        beta: Any = rope.settings.get(BETA)
        _check.number(BETA, beta, 0, 100)
        _check.integer("the context that rope's factor gives", rope.context, 1, 2**24)

        def scales() -> list[float]:
            return [1 + beta * math.log1p(position // rope.trained) for position in range(rope.context)]

        self._table = source.place(source.place_float32(scales))

    def run(self, x: Activations, step: Step) -> None:
        self._kernels.gather(self._table[:, None], step.positions, x.query_scales)


class ScaledQueryAttention(Attention):
    """Attention whose queries are multiplied by what `QueryScales` has looked up."""

    def _store(self, x: Activations, qkv: Tensor, step: Step, cache: LayerCache) -> None:
        super()._store(x, qkv, step, cache)
        self._kernels.multiply(qkv, x.query_scales)  # attention reads its keys and values from the cache


def _translate(config: CheckedConfig) -> Config:
    """Gives any window to every layer, as transformers does in this family."""
    has_rope = any(isinstance(config.get(key), Mapping) for key in ("rope_parameters", "rope_scaling"))
    return {"layer_types": None, **({} if has_rope else {"rope_parameters": YARN})}


MINISTRAL3 = Family(
    "Ministral3ForCausalLM",
    {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    mixer=ScaledQueryAttention,
    inputs=QueryScales,
    translate=_translate,
    has_sliding_window=True,
)
