"""GLM-4.1V's processor and tower. Each pair of a clip's frames is written as a picture and its time in seconds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from engine.models.layers.loader import Loader
from engine.models.vision.grids import LAYER, MAX_FRAMES, Budget, GridProcessor, GridTower, grid_slots
from engine.models.vision.tower import Work, map_chunks
from engine.multimodal.processor import Options, Slots
from engine.multimodal.resizing import CLIP
from engine.types.messages import Tile

START, END, IMAGE, VIDEO = "<|begin_of_image|>", "<|end_of_image|>", "<|image|>", "<|video|>"
DEFAULTS = {
    "depth": 24,
    "hidden_size": 1536,
    "hidden_act": "silu",
    "intermediate_size": 13696,
    "num_heads": 12,
    "image_size": 336,
    "patch_size": 14,
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
}


class GlmProcessor(GridProcessor):
    """Plans GLM-4.1V's pictures and clips."""

    placeholders = {"image": START + IMAGE + END, "video": f"<|begin_of_video|>{VIDEO}<|end_of_video|>"}
    markers = {IMAGE: "image", VIDEO: "video"}
    slot_tokens = (IMAGE,)
    defaults = DEFAULTS
    budgets = {
        "image": Budget(112 * 112, 28 * 28 * 15000, CLIP, counts_frames=True),
        "video": Budget(112 * 112, 28 * 28 * 2 * 30000, CLIP, counts_frames=True),
    }

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        """Picks frames at a steady rate, or evenly over the clip if that would give too many."""
        rate = options.get("fps", self.sampling.get("fps", 2))
        longest = min(self.sampling.get("max_duration", 300), options.get("num_frames", MAX_FRAMES) / rate)
        if clip.duration <= longest:
            places = [i * clip.fps / rate for i in range(max(math.floor(clip.duration * rate), 1))]
        else:
            places = (np.linspace(0, clip.duration, max(round(longest * rate), 1)) * clip.fps).tolist()
        return sorted({min(math.ceil(place), clip.frame_count - 1) for place in places})

    def video_pieces(self, clip: Any, indices: list[int], rows: int, columns: int) -> list[str | Slots]:
        slots = grid_slots(IMAGE, (0,), rows, columns)
        return [
            piece for index in indices[:: self.group] for piece in (START, slots, f"{END}{int(clip.seconds(index))}")
        ]


class GlmTower(GridTower):
    """GLM-4.1V's vision encoder, which has learned positions as well as rope."""

    defaults = DEFAULTS

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        own, eps, gated = config["hidden_size"], config["rms_norm_eps"], "gate_proj up_proj down_proj"
        self._first_norm = load.rms_norm("post_conv_layernorm", own, eps)
        self._last_norm = load.rms_norm("post_layernorm", own, eps)
        side = config["image_size"] // self.patch
        self._positions = load.tensor("embeddings.position_embedding.weight", side**2, own)
        self.load_stack(config, load, replace(LAYER, qkv_bias=config["attention_bias"], bias=False), width, eps)
        square = load.read("downsample.weight", width, own, self.merge, self.merge).permute(0, 2, 3, 1)
        self._downsample = load.pack(square, load.read("downsample.bias", width))
        load = load.under("merger")
        self._mix = load.linear("proj", width, width, bias=False)
        self._mixed_norm = load.layer_norm("post_projection_norm", width, 1e-5)
        self._project = load.mlp(gated, (width, config["intermediate_size"], width), config["hidden_act"], bias=False)

    def encode(self, tile: Tile) -> Work[Tensor]:
        x, tokens = self.embed(tile)
        x = self._first_norm(x)
        self.kernels.add(self.interpolated(self._positions, tokens, mode="bicubic", align_corners=False), x)
        x = self.pick(x, tokens.ravel())
        yield from self.stack.run(x, rotations=self.rotations(tokens.ravel(), tokens))
        flops = self._downsample.flops + self._mix.flops + self._project.flops
        return (yield from map_chunks(self._last_norm(x).view(len(x) // self.merge**2, -1), self._merge, flops))

    def _merge(self, squares: Tensor) -> Tensor:
        """Turns each square of patches into one token's features."""
        x = self._mixed_norm(self._mix(self._downsample(squares)))
        self.kernels.gelu(x, "exact")
        return self._project(x)


PROCESSOR, TOWER = GlmProcessor, GlmTower
