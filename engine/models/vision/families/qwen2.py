"""Qwen2.5-VL's processor and tower. Most layers attend within windows, and a clip's positions count real time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from engine.models.layers.loader import Loader
from engine.models.vision.grids import LAYER, MAX_FRAMES, Budget, GridProcessor, GridTower, grid_slots
from engine.models.vision.tower import Work, map_chunks
from engine.multimodal.processor import Options, Slots
from engine.multimodal.resizing import CLIP
from engine.types.messages import Tile

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
EPS = 1e-6
DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "tokens_per_second": 4,
    "window_size": 112,
    "fullatt_block_indexes": (7, 15, 23, 31),
}


class QwenProcessor(GridProcessor):
    """What the processors of Qwen2.5-VL and Qwen3-VL share."""

    placeholders = {"image": START + IMAGE + END, "video": START + VIDEO + END}
    markers = {IMAGE: "image", VIDEO: "video"}
    slot_tokens = (IMAGE, VIDEO)

    def frame_count(self, clip: Any, options: Options) -> int:
        """Returns how many of a clip's frames to sample."""
        wanted = int(clip.frame_count / clip.fps * options.get("fps", self.sampling.get("fps", 2)))
        usual = min(max(wanted, self.sampling.get("min_frames", 4)), self.sampling.get("max_frames", MAX_FRAMES))
        return min(options.get("num_frames", usual), clip.frame_count)


class Qwen2Processor(QwenProcessor):
    """Plans Qwen2.5-VL's pictures and clips."""

    defaults = DEFAULTS
    budgets = {
        "image": Budget(56 * 56, 28 * 28 * 1280, CLIP, counts_frames=False),
        "video": Budget(28 * 28 * 128, 28 * 28 * 768, CLIP, counts_frames=False),
    }

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        count = self.frame_count(clip, options)
        count = count // self.group * self.group or count
        return [i * clip.frame_count // count for i in range(count)]

    def video_pieces(self, clip: Any, indices: list[int], rows: int, columns: int) -> list[str | Slots]:
        seconds = np.float32(self.group / (len(indices) / clip.frame_count * clip.fps))  # of one group of frames
        times = np.arange(len(indices) // self.group, dtype=np.float32) * (seconds * self.vision["tokens_per_second"])
        return [grid_slots(VIDEO, tuple(map(int, times)), rows, columns)]


class Qwen2Tower(GridTower):
    """Qwen2.5-VL's vision encoder, which orders its patches by window."""

    defaults = DEFAULTS
    patch_bias = False

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        self.load_stack(config, load, LAYER, config["intermediate_size"], EPS)
        own, merged = self.stack.width, self.stack.width * self.merge**2
        self._window = config["window_size"] // self.merge // self.patch  # a side, in tokens
        self._unwindowed = set(config["fullatt_block_indexes"])
        self._norm = load.rms_norm("merger.ln_q", own, EPS)
        self._project = load.mlp("merger.mlp.0 merger.mlp.2", (merged, merged, width), "gelu")

    def encode(self, tile: Tile) -> Work[Tensor]:
        x, tokens = self.embed(tile)
        (rows, columns, _), side = tokens.shape, self._window
        numbers = np.arange(rows * columns).reshape(rows, columns)
        corners = [(top, left) for top in range(0, rows, side) for left in range(0, columns, side)]
        # Windows at the edges are smaller. Sorted by size, they form a few runs that can each be one batch.
        squares = sorted((numbers[top : top + side, left : left + side].ravel() for top, left in corners), key=len)
        windows = [(count, length * self.merge**2) for length, count in Counter(map(len, squares)).items()]
        by_window = np.concatenate(squares)
        order = tokens.reshape(len(by_window), -1)[by_window].ravel()
        x, rotations = self.pick(x, order), self.rotations(order, tokens)
        for i in range(len(self.stack.blocks)):
            yield from self.stack.run(x, slice(i, i + 1), rotations, () if i in self._unwindowed else windows)
        features = yield from map_chunks(self._norm(x).view(len(by_window), -1), self._project, self._project.flops)
        return self.pick(features, by_window.argsort())


PROCESSOR, TOWER = Qwen2Processor, Qwen2Tower
