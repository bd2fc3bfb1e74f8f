"""Configs of about a billion parameters in three shapes that differ from Llama's, and what their steps must read."""

import math
from collections.abc import Mapping
from typing import Any

from engine.bench.gpu.plan import ITEM_BYTES, shape
from engine.checkpoints.weights import count_values
from engine.kernels.operands import DeltaHeads
from engine.models.decoder import Decoder
from engine.models.layers.loader import Loader
from engine.models.layers.shape_source import ShapeSource
from engine.models.spec import read_spec

_TIED = {"tie_word_embeddings": True}
SHAPES = {
    # Gemma-3-1B
    "gemma": shape("gemma3_text", 26, 1152, 4, 1, 256, 6912, 262144) | _TIED | {"sliding_window": 512},
    # Granite-3.1-1B-A400M's sizes, in Qwen3-MoE's layers
    "experts": shape("qwen3_moe", 24, 1024, 16, 8, 64, 512, 49152)
    | _TIED
    | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "norm_topk_prob": True},
    # Qwen3.5-0.8B
    "hybrid": shape("qwen3_5_text", 24, 1024, 8, 2, 256, 3584, 248320) | _TIED | {"linear_num_value_heads": 16},
}


class StepCosts:
    """The least that a decode step of a model with a tied head must read and compute. Attention is left out."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        decoder = Decoder(Loader(source := ShapeSource()), read_spec(config))
        self.parameters = count_values(source.shapes)
        self._of_experts = sum(math.prod(size) for name, size in source.shapes.items() if ".experts." in name)
        self._chosen = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
        self._state_values = sum(one.state_values() for one in decoder.caches if isinstance(one, DeltaHeads))

    def bytes_read(self, sequences: int) -> float:
        """Returns the bytes of the weights and the states. Each sequence is taken to choose its experts at random."""
        unread = self._of_experts * (1 - self._chosen) ** sequences
        return ITEM_BYTES * (self.parameters - unread) + 4 * sequences * self._state_values

    def flops(self, sequences: int) -> float:
        return 2 * sequences * (self.parameters - self._of_experts * (1 - self._chosen))
