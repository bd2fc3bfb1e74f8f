"""Qwen3.5's processor and tower, which are Qwen3-VL's without DeepStack."""

from collections.abc import Mapping
from typing import Any

from engine.models.layers.loader import Loader
from engine.models.vision.families.qwen3 import Qwen3Processor, Qwen3Tower
from engine.models.vision.grids import Budget
from engine.multimodal.resizing import HALVES


class Qwen35Processor(Qwen3Processor):
    """Plans Qwen3.5's pictures and clips. Many fine-tunes have no preprocessor config, and get the published one."""

    budgets = {
        "image": Budget(2**16, 2**24, HALVES, counts_frames=False),
        "video": Budget(2**12, 3 * 2**23, HALVES, counts_frames=True),
    }


class Qwen35Tower(Qwen3Tower):
    """Qwen3.5's vision encoder, which feeds only the decoder's embeddings, whatever its config lists."""

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        super().build({**config, "deepstack_visual_indexes": ()}, width, load)


PROCESSOR, TOWER = Qwen35Processor, Qwen35Tower
