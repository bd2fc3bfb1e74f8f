"""The processor and tower that Qwen-VL and GLM share.

A picture is one tile at nearly its own size, and a clip is one tile for each pair of frames. Rope gives each patch its
row and column. Squares of patches merge into tokens, which have positions on three axes (M-RoPE).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine.checkpoints.checkpoint import Checkpoint
from engine.kernels.transfer import upload
from engine.models.layers.loader import Loader
from engine.models.vision.tower import LayerLayout, Stack, Tower, TowerLayer
from engine.multimodal.processor import (
    MAX_ASPECT,
    Options,
    Plan,
    Processor,
    Size,
    Slots,
    TileShape,
    check_aspect,
    flattened,
    integer,
)
from engine.multimodal.resizing import Colours, Resizer
from engine.types.errors import BadMedia
from engine.types.messages import Grid, Tile

MAX_FRAMES = 768
LOW_DETAIL_TOKENS = 256
PIXELS = integer(1, 2**28)
LAYER = LayerLayout(("norm1", "norm2"), "attn.qkv", "attn.proj", "mlp.gate_proj mlp.up_proj mlp.down_proj", rms=True)


@dataclass(frozen=True)
class Budget:
    """A modality's default bounds on pixels and its colour statistics, for a checkpoint that states none."""

    fewest: int
    most: int
    colours: tuple[Colours, Colours]
    counts_frames: bool  # every frame of the item together, rather than each alone


class GridProcessor(Processor, ABC):
    """Plans each picture, and each group of a clip's frames, as one grid of tokens."""

    options = dict.fromkeys(("min_pixels", "max_pixels", "size.shortest_edge", "size.longest_edge"), PIXELS)
    most_frames = MAX_FRAMES
    low_detail = {"low": True}
    budgets: Mapping[str, Budget]
    defaults: Mapping[str, Any]  # of the checkpoint's vision_config

    def configure(self, checkpoint: Checkpoint) -> None:
        self.vision = vision = {**self.defaults, **checkpoint.config["vision_config"]}
        self.unit = vision["patch_size"] * vision.get("spatial_merge_size", 2)  # a token's side
        self.group = vision.get("temporal_patch_size", 2)
        self.sampling = checkpoint.preprocessing("video")
        self._resizers, self._bounds = {}, {}
        for modality, budget in self.budgets.items():
            given = checkpoint.preprocessing(modality)
            self._resizers[modality] = Resizer.read(given, 3, budget.colours)
            self._bounds[modality] = _bounds(flattened(given), budget.fewest, budget.most)
        tokens = max((self._bounds[m][1] // self._token_pixels(m, self.group) for m in self.limits), default=1)
        self._most_tokens = tokens + math.isqrt(MAX_ASPECT * tokens) + 2  # rounding a thin picture up adds a row

    @abstractmethod
    def video_pieces(self, clip: Any, indices: list[int], rows: int, columns: int) -> list[str | Slots]:
        """Returns the text and placeholders for these frames of a clip, whose grids are `rows` by `columns`."""

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        size = self._resized("image", picture.size, self.group, options)
        slots = grid_slots(self.slot_tokens[0], (0,), size[1] // self.unit, size[0] // self.unit)
        return Plan([slots], partial(self._cut_picture, size))

    def plan_video(self, clip: Any, options: Options, number: int) -> Plan:
        indices = self.frames_of(clip, options)
        indices += indices[-1:] * (-len(indices) % self.group)
        size = self._resized("video", clip.size, len(indices), options)
        pieces = self.video_pieces(clip, indices, size[1] // self.unit, size[0] // self.unit)
        return Plan(pieces, partial(self._cut_clip, size, indices))

    def largest_tile(self, context: int) -> TileShape:
        tokens = min(self._most_tokens, context)
        rows = math.isqrt(tokens)
        return TileShape(self.group, (-(-tokens // rows) * self.unit, rows * self.unit))

    def _token_pixels(self, modality: str, frames: int) -> int:
        """Returns how many pixels one token counts for against the modality's bounds."""
        return self.unit**2 * (frames if self.budgets[modality].counts_frames else 1)

    def _resized(self, modality: str, size: Size, frames: int, options: Options) -> Size:
        """Returns the size in whole tokens that is as near to the item's own as the bounds on pixels allow."""
        check_aspect(size)
        unit, (fewest, most) = self.unit, _bounds(options, *self._bounds[modality])
        if options.get("low"):
            most = min(max(most // 4, 1), LOW_DETAIL_TOKENS * self._token_pixels(modality, frames))
        if not self.budgets[modality].counts_frames:
            frames = 1
        elif min(size) < unit:
            size = int(size[0] * (unit / min(size))), int(size[1] * (unit / min(size)))
        tokens, area = [round(side / unit) for side in size], frames * size[0] * size[1]
        if (rounded := frames * math.prod(tokens) * unit**2) > most:
            tokens = [max(math.floor(side / math.sqrt(area / most) / unit), 1) for side in size]
        elif rounded < min(fewest, most):
            tokens = [math.ceil(side * math.sqrt(min(fewest, most) / area) / unit) for side in size]
        if math.prod(tokens) > self._most_tokens:
            limit = f"at most {self._most_tokens} are encoded at once"
            raise BadMedia(f"would be {math.prod(tokens)} tokens in one piece, and {limit}. Ask for fewer pixels.")
        return tokens[0] * unit, tokens[1] * unit

    def _cut_picture(self, size: Size, picture: Any) -> Iterator[Tile]:
        resizer = self._resizers["image"]
        yield Tile((resizer.pixels(resizer.resize(picture.decode(), size)),))

    def _cut_clip(self, size: Size, indices: list[int], clip: Any) -> Iterator[Tile]:
        resizer = self._resizers["video"]
        frames = (resizer.pixels(resizer.resize(frame, size)) for frame in clip.frames(indices))
        while group := tuple(islice(frames, self.group)):
            yield Tile(group)


def grid_slots(token: str, times: tuple[int, ...], rows: int, columns: int) -> Slots:
    """Returns the placeholders for a grid of tokens."""
    grid = Grid(times, rows, columns)
    return Slots(token, grid.tokens, grid)


def _bounds(given: Options, fewest: int, most: int) -> tuple[int, int]:
    """Returns the fewest and the most pixels that these options allow, in either of their spellings."""
    fewest, most = given.get("size.shortest_edge", fewest), given.get("size.longest_edge", most)
    return int(given.get("min_pixels", fewest)), int(given.get("max_pixels", most))


class GridTower(Tower):
    """A tower for grids of any size. Its rows are in the order of the tokens, with each token's patches together.

    It loads the patch embedding itself, and gives `build` the vision config and a loader for what lies under `visual`.
    """

    defaults: Mapping[str, Any]  # of the checkpoint's vision_config
    patch_bias = True

    def __init__(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        config, load = {**self.defaults, **config["vision_config"]}, load.under("visual")
        self.patch, self.frames_per_patch = config["patch_size"], config.get("temporal_patch_size", 2)
        self.merge = config.get("spatial_merge_size", 2)
        shape = (config["hidden_size"], 3, self.frames_per_patch, self.patch, self.patch)
        self._embed = load.linear("patch_embed.proj", *shape, bias=self.patch_bias)
        self._theta = (config.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        super().__init__(config, width, load)

    def load_stack(self, config: Mapping[str, Any], load: Loader, layout: LayerLayout, middle: int, eps: float) -> None:
        """Loads the tower's layers, whose MLPs are `middle` wide."""
        own, layers = config["hidden_size"], (load.under(f"blocks.{i}") for i in range(config["depth"]))
        blocks = [TowerLayer(layer, layout, own, middle, eps, config["hidden_act"]) for layer in layers]
        self.stack = Stack(blocks, own, own // config["num_heads"])

    def embed(self, tile: Tile) -> tuple[Tensor, NDArray[np.int64]]:
        """Returns the patches' embeddings in reading order, and the indices of each token's patches.

        The indices are [rows, columns, patches of a token].
        """
        frames = [self.patches(frame) for frame in tile.frames] * (self.frames_per_patch // len(tile.frames))
        rows, columns = (side // self.merge for side in frames[0].shape[:2])
        numbers = np.arange(rows * columns * self.merge**2).reshape(rows, self.merge, columns, self.merge)
        x = self._embed(torch.stack(frames, dim=3).flatten(0, 1).flatten(1))
        return x, numbers.transpose(0, 2, 1, 3).reshape(rows, columns, -1)

    def rotations(self, order: NDArray[np.int64], tokens: NDArray[np.int64]) -> Tensor:
        """Returns rope's rotations for patches in this order.

        Half of a head's pairs follow the row, and half the column.
        """
        half, (rows, columns) = self.stack.head_size // 2, (side * self.merge for side in tokens.shape[:2])
        rates = 1 / self._theta ** (np.arange(0, half, 2, dtype=np.float32) / half)
        angles = np.arange(max(rows, columns), dtype=np.float32)[:, None] * rates
        cos, sin = upload([np.cos(angles), np.sin(angles)], torch.float32, self.kernels.device)
        return torch.cat([self.pick(table, along) for table in (cos, sin) for along in divmod(order, columns)], dim=1)

    def interpolated(self, table: Tensor, tokens: NDArray[np.int64], **how: Any) -> Tensor:
        """Returns a square table of learned positions, resized to the picture, in reading order."""
        side, size = math.isqrt(len(table)), [count * self.merge for count in tokens.shape[:2]]
        planes = functional.interpolate(table.float().view(1, side, side, -1).permute(0, 3, 1, 2), size, **how)
        return planes[0].flatten(1).T.to(table.dtype).contiguous()
