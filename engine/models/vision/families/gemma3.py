"""Gemma 3's processor and tower. A picture is squeezed into one square, whose tokens all see each other.

With pan and scan, a long picture is followed by crops, each of which is another such square.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.layers.loader import Loader
from engine.models.vision.siglip import BASE_SIZES, SiglipTower
from engine.models.vision.tower import Work, mean_of, squares
from engine.multimodal.processor import MAX_ASPECT, Options, Plan, Processor, Size, Slots, TileShape, check, integer
from engine.multimodal.resizing import HALVES, Resizer
from engine.types.messages import Tile

START, SLOT, END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
MAX_CROPS = 36
PAN_AND_SCAN: Options = {  # as in transformers' processor, which overrides what a checkpoint says
    "do_pan_and_scan": False,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}

Corners = tuple[tuple[int, int], ...]  # of crops: the left and the top of each


class Gemma3Processor(Processor):
    """Plans Gemma 3's pictures."""

    placeholders = {"image": START}
    slot_tokens = bidirectional_tokens = (SLOT,)
    options = {
        "do_pan_and_scan": check.boolean,
        "pan_and_scan_min_crop_size": integer(1, 2**16),
        "pan_and_scan_max_num_crops": integer(1, MAX_CROPS),
        "pan_and_scan_min_ratio_to_activate": partial(check.number, low=0, high=MAX_ASPECT),
    }
    low_detail = {"do_pan_and_scan": False}

    def configure(self, checkpoint: Checkpoint) -> None:
        given, side = checkpoint.preprocessing("image"), _vision(checkpoint.config)["image_size"]
        stated = given.get("size", side)
        if set(filter(None, stated.values()) if isinstance(stated, Mapping) else [stated]) != {side}:
            raise ValueError(f"size must be the tower's, {side}.")
        self._size, self._resizer = (side, side), Resizer.read(given, 2, HALVES)
        self._slots = Slots(SLOT, _tokens_across(checkpoint.config) ** 2)

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        square: list[str | Slots] = [f"\n\n{START}", self._slots, f"{END}\n\n"]
        size, corners = _crops(picture.size, {**PAN_AND_SCAN, **options})
        pieces = square
        if corners:
            crops = [piece for _ in corners for piece in (" ", *square)]
            pieces = ["Here is the original image ", *square, " and here are some crops to help you see better", *crops]
        return Plan(pieces, partial(self._cut_picture, size, corners))

    def largest_tile(self, context: int) -> TileShape:
        return TileShape(1, self._size)

    def most_unsplit(self, context: int) -> int:
        return min(self._slots.length, context) if self.limits else 0

    def _cut_picture(self, size: Size, corners: Corners, picture: Any) -> Iterator[Tile]:
        whole = np.array(picture.decode())
        for part in (whole, *(whole[top : top + size[1], left : left + size[0]] for left, top in corners)):
            yield Tile((self._resizer.pixels(self._resizer.resize(part, self._size)),))


def _crops(size: Size, options: Options) -> tuple[Size, Corners]:
    """Returns the size and the corners of a picture's crops, which lie in a line along its longer side."""
    aspect, least = max(size) / min(size), options["pan_and_scan_min_crop_size"]
    count = min(max(min(math.floor(aspect + 0.5), max(size) // least), 2), options["pan_and_scan_max_num_crops"])
    columns, rows = (count, 1) if size[0] >= size[1] else (1, count)
    width, height = -(-size[0] // columns), -(-size[1] // rows)
    is_long = aspect >= options["pan_and_scan_min_ratio_to_activate"]
    if not options["do_pan_and_scan"] or not is_long or min(width, height) < least:
        return size, ()
    return (width, height), tuple(product(range(0, size[0], width), range(0, size[1], height)))


def _vision(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**BASE_SIZES, **(config.get("vision_config") or {})}


def _tokens_across(config: Mapping[str, Any]) -> int:
    """Returns how many tokens a side of a picture has."""
    vision, across = _vision(config), math.isqrt(tokens := config.get("mm_tokens_per_image", 256))
    patches = vision["image_size"] // vision["patch_size"]
    if across**2 != tokens or across > patches or patches // (patches // across) != across:
        raise ValueError("mm_tokens_per_image must be the number of equal squares that a picture's patches make.")
    return across


class Gemma3Tower(SiglipTower):
    """Gemma 3's vision encoder: SigLIP, with each square of patches averaged into one token."""

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        self.load_siglip(vision := _vision(config), load.under("vision_tower"))
        own, load = self.stack.width, load.under("multi_modal_projector")
        self._pooled = self.side // _tokens_across(config)
        self._norm = load.rms_norm("mm_soft_emb_norm", own, vision["layer_norm_eps"], offset=1)
        self._project = load.pack(load.read("mm_input_projection_weight", own, width).T)

    def encode(self, tile: Tile) -> Work[Tensor]:
        middles = (torch.arange(self.side) + 0.5) / self.side
        x = yield from self.run_siglip(self.patches(tile.frames[0]).flatten(0, 1).flatten(1), middles, middles)
        whole = self.side // self._pooled * self._pooled  # the patches past the last whole square are dropped
        grouped = squares(x.unflatten(0, (self.side, -1))[:whole, :whole], self._pooled)
        return self._project(self._norm(mean_of(grouped)))


PROCESSOR, TOWER = Gemma3Processor, Gemma3Tower
