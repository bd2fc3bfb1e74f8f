"""MiniCPM-V 4.6's processor and tower.

An overview and slices go through SigLIP, and their patches merge two by two within it and again after it. A tile's
`facts` hold how many patches go to a side of a token. With 2 instead of 4, the first merging is left out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.layers.loader import Loader
from engine.models.vision import siglip
from engine.models.vision.slicing import MAX_SLICES, Pieces, Slicing, multiple
from engine.models.vision.tower import Work, mean_of, squares
from engine.multimodal.processor import MAX_ASPECT, Options, Plan, Processor, Size, Slots, TileShape, check, integer
from engine.multimodal.resizing import HALVES, Resizer
from engine.types.messages import Tile

TOKEN_SIDES = {"16x": 4, "4x": 2}  # in patches, by downsample_mode
USUAL: dict[str, Any] = {"max_slice_nums": 9, "scale_resolution": 448, "downsample_mode": "16x", "use_image_id": True}


class Cutting(NamedTuple):
    """The settings that decide the tiles of a picture, or of each frame."""

    resizer: Resizer
    slicing: Slicing
    token_side: int

    def tiles(self, image: Any) -> Iterator[Tile]:
        for part in self.slicing.cut(partial(self.resizer.resize, np.array(image))):
            yield Tile((self.resizer.pixels(part),), (self.token_side,))


class MiniCpm46Processor(Processor):
    """Plans MiniCPM-V 4.6's pictures and clips."""

    placeholders = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    slot_tokens = tuple(placeholders.values())
    most_frames = 540
    options = {
        "max_slice_nums": integer(1, MAX_SLICES),
        "use_image_id": check.boolean,
        "downsample_mode": lambda name, value: check.choice(name, value, tuple(TOKEN_SIDES)),
    }
    low_detail = {"max_slice_nums": 1}

    def configure(self, checkpoint: Checkpoint) -> None:
        self._given = {modality: USUAL | checkpoint.preprocessing(modality) for modality in self.placeholders}
        self._resizers = {modality: Resizer.read(given, 3, HALVES) for modality, given in self._given.items()}
        self._patch = {**siglip.BASE_SIZES, **checkpoint.config["vision_config"]}["patch_size"]
        self._usual_frames = min(self._given["video"].get("max_num_frames", 128), self.most_frames)
        for given in self._given.values():
            if given.get("stack_frames", 1) > 1 or given["downsample_mode"] not in TOKEN_SIDES:
                raise ValueError(f"stack_frames must be 1, and downsample_mode one of {', '.join(TOKEN_SIDES)}.")
            if not given.get("slice_mode", True):
                given["max_slice_nums"] = 1

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        cutting, pieces = self._lay_out("image", picture.size, options)
        return Plan([self._label(options, number), *pieces], partial(_cut_picture, cutting))

    def plan_video(self, clip: Any, options: Options, number: int) -> Plan:
        (cutting, pieces), indices = self._lay_out("video", clip.size, options), self.frames_of(clip, options)
        return Plan([self._label(options, number), *pieces * len(indices)], partial(_cut_clip, cutting, indices))

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        """Picks the frame at the start of each second.

        A clip that is too long for that is sampled evenly, at tenths of a second.
        """
        rate, most = options.get("fps", 1), options.get("num_frames", self._usual_frames)
        ticks = list(range(math.ceil(clip.duration * rate)))
        if len(ticks) > most:
            rate = max(rate, 10)
            ticks = np.linspace(0, int(clip.duration / (1 / rate)) - 1, most, dtype=int).tolist()
        return [min(int(tick / rate * clip.fps), clip.frame_count - 1) for tick in ticks]

    def largest_tile(self, context: int) -> TileShape:
        """Returns the largest slice's shape.

        For each length of the short side, the largest comes from the thinnest picture that still rounds up to it.
        """
        resolution = max((self._given[modality]["scale_resolution"] for modality in self.limits), default=1)
        sizes = []
        for unit in (side * self._patch for side in TOKEN_SIDES.values()):
            for short in range(unit, resolution + unit, unit):
                thinnest = max((short - unit / 2) * (short > unit), resolution / math.sqrt(MAX_ASPECT))
                sizes.append((multiple(resolution**2 / thinnest, unit), short))
        return TileShape(1, max(sizes, key=math.prod), (TOKEN_SIDES["4x"],))

    def _label(self, options: Options, number: int) -> str:
        return f"<image_id>{number}</image_id>" * options.get("use_image_id", self._given["image"]["use_image_id"])

    def _lay_out(self, modality: str, size: Size, options: Options) -> tuple[Cutting, Pieces]:
        """Returns how a picture or frame of this size is cut, and the text and placeholders that stand for it."""
        given = {**self._given[modality], **options}
        unit = (side := TOKEN_SIDES[given["downsample_mode"]]) * self._patch
        slicing = Slicing.of(size, given["max_slice_nums"], given["scale_resolution"], unit)
        token = self.placeholders[modality]
        whole, part = (Slots(token, math.prod(one) // unit**2) for one in (slicing.overview, slicing.slice))
        pieces: Pieces = ["<image>", whole, "</image>", *slicing.grid_of(["<slice>", part, "</slice>"])]
        return Cutting(self._resizers[modality], slicing, side), pieces


def _cut_picture(cutting: Cutting, picture: Any) -> Iterator[Tile]:
    return cutting.tiles(picture.decode())


def _cut_clip(cutting: Cutting, indices: list[int], clip: Any) -> Iterator[Tile]:
    return (tile for frame in clip.frames(indices) for tile in cutting.tiles(frame))


class MiniCpm46Tower(siglip.SiglipTower):
    """MiniCPM-V 4.6's vision encoder: SigLIP with a merger among its layers, and another after them."""

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        vision = {**siglip.BASE_SIZES, **config["vision_config"]}
        self._merge_after = config.get("insert_layer_id", 6) + 1
        kernel_sizes = {*config.get("merge_kernel_size", [2]), *vision.get("window_kernel_size", [2])}
        if kernel_sizes != {2} or config.get("merger_times", 1) != 1:
            raise ValueError("merge_kernel_size and window_kernel_size must be [2, 2], and merger_times 1.")
        if not 0 < self._merge_after <= vision["num_hidden_layers"]:
            raise ValueError("insert_layer_id must be one of the tower's layers.")
        self.load_siglip(vision, load.under("model.vision_tower"))
        own, eps, inner = self.stack.width, vision["layer_norm_eps"], load.under("model.vision_tower.vit_merger")
        self._window_norm = inner.layer_norm("layer_norm1", own, eps)
        self._window_qkv = inner.under("self_attn").linear("q_proj k_proj v_proj", own, own)
        self._window_out = inner.linear("self_attn.out_proj", own, own)
        self._merge_norm = inner.layer_norm("pre_norm", 4 * own, eps)
        sizes = (4 * own, 4 * vision["intermediate_size"], own)
        self._merge_mlp = inner.mlp("linear_1 linear_2", sizes, "gelu_pytorch_tanh")
        outer = load.under("model.merger.mlp.0")
        self._project_norm = outer.layer_norm("pre_norm", 4 * own, 1e-6)
        self._project = outer.mlp("linear_1 linear_2", (4 * own, 4 * own, width), "gelu")

    def encode(self, tile: Tile) -> Work[Tensor]:
        patches = self.patches(tile.frames[0])
        rows, columns = patches.shape[:2]
        x = self.embed(patches.flatten(0, 1).flatten(1), torch.arange(rows) / rows, torch.arange(columns) / columns)
        yield from self.stack.run(x, slice(self._merge_after))
        if tile.facts == (TOKEN_SIDES["16x"],):
            x, rows = self._merge(squares(x.unflatten(0, (rows, -1)))), rows // 2
            yield len(x) * (4 * (self._window_qkv.flops + self._window_out.flops) + self._merge_mlp.flops)
        yield from self.stack.run(x, slice(self._merge_after, None))
        return self._project(self._project_norm(squares(self.last_norm(x).unflatten(0, (rows, -1))).flatten(1)))

    def _merge(self, windows: Tensor) -> Tensor:
        """Merges each window of four patches into one, after they have attended to each other."""
        x = windows.flatten(0, 1)
        queries, keys, values = self._window_qkv(self._window_norm(x)).chunk(3, dim=1)
        self.kernels.dense_attention(
            queries, keys, values, self.stack.head_size, len(windows), attended := torch.empty_like(x)
        )
        self.kernels.add(self._window_out(attended), x)
        merged = self._merge_mlp(self._merge_norm(x.view(len(windows), -1)))
        self.kernels.add(mean_of(x.view(windows.shape)), merged)
        return merged


PROCESSOR, TOWER = MiniCpm46Processor, MiniCpm46Tower
