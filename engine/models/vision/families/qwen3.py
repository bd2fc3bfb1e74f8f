"""Qwen3-VL's processor and tower. A clip's frames have their times written in the text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.models.layers.loader import Loader
from engine.models.layers.modules import Mlp, NormLayer
from engine.models.vision.families.qwen2 import END, EPS, IMAGE, START, VIDEO, QwenProcessor
from engine.models.vision.grids import LAYER, Budget, GridTower, grid_slots
from engine.models.vision.tower import Work, map_chunks
from engine.multimodal.processor import Options, Slots
from engine.multimodal.resizing import CLIP, HALVES
from engine.types.messages import Tile

DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}


class Qwen3Processor(QwenProcessor):
    """Plans Qwen3-VL's pictures and clips."""

    markers = {IMAGE: "image", VIDEO: "video", START + VIDEO + END: "video"}  # each pair of frames gets START and END
    defaults = DEFAULTS
    budgets = {
        "image": Budget(56 * 56, 28 * 28 * 1280, CLIP, counts_frames=False),
        "video": Budget(32 * 32 * 128, 32 * 32 * 768, HALVES, counts_frames=True),
    }

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        return np.linspace(0, clip.frame_count - 1, self.frame_count(clip, options)).round().astype(int).tolist()

    def video_pieces(self, clip: Any, indices: list[int], rows: int, columns: int) -> list[str | Slots]:
        pieces: list[str | Slots] = []
        for first, last in zip(indices[:: self.group], indices[self.group - 1 :: self.group], strict=True):
            middle = (clip.seconds(first) + clip.seconds(last)) / 2
            pieces += [f"<{middle:.1f} seconds>{START}", grid_slots(VIDEO, (0,), rows, columns), END]
        return pieces


class Qwen3Tower(GridTower):
    """Qwen3-VL's vision encoder. Some of its layers also feed the decoder's first layers (DeepStack)."""

    defaults = DEFAULTS

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        own = config["hidden_size"]
        self._positions = load.tensor("pos_embed.weight", config["num_position_embeddings"], own)
        layout = replace(LAYER, mlp="mlp.linear_fc1 mlp.linear_fc2", rms=False)
        self.load_stack(config, load, layout, config["intermediate_size"], EPS)
        merged = own * self.merge**2

        def merger(module: str, norm_width: int) -> tuple[NormLayer, Mlp]:
            mlp = load.under(module).mlp("linear_fc1 linear_fc2", (merged, merged, width), "gelu")
            return load.layer_norm(f"{module}.norm", norm_width, EPS), mlp

        tapped = enumerate(config["deepstack_visual_indexes"])
        taps = {layer + 1: merger(f"deepstack_merger_list.{i}", merged) for i, layer in tapped}
        # Each merger, with how many blocks run before it.
        self._mergers = [(end, taps[end]) for end in sorted(taps) if end <= config["depth"]]
        self._mergers.append((config["depth"], merger("merger", own)))
        self.levels = len(self._mergers)

    def encode(self, tile: Tile) -> Work[Tensor]:
        x, tokens = self.embed(tile)
        self.kernels.add(self.interpolated(self._positions, tokens, mode="bilinear", align_corners=True), x)
        x, rotations = self.pick(x, tokens.ravel()), self.rotations(tokens.ravel(), tokens)
        levels, done = [], 0
        for end, (norm, project) in self._mergers:
            yield from self.stack.run(x, slice(done, end), rotations)
            merged = norm(x.view(-1, len(norm.norm.weight))).view(math.prod(tokens.shape[:2]), -1)
            levels.append((yield from map_chunks(merged, project, project.flops)))
            done = end
        return torch.cat([levels[-1], *levels[:-1]], dim=1)


PROCESSOR, TOWER = Qwen3Processor, Qwen3Tower
