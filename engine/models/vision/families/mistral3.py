"""Mistral Small 3's processor and tower, which is Pixtral's. A picture is one tile, in rows of tokens."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.kernels.transfer import upload
from engine.models.layers.loader import Loader
from engine.models.vision.tower import LayerLayout, Stack, Tower, TowerLayer, Work, map_chunks, squares
from engine.multimodal.processor import Options, Plan, Processor, Size, Slots, TileShape, flattened, integer
from engine.multimodal.resizing import CLIP, Resizer
from engine.types.messages import Tile

SLOT, BREAK, END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
EPS = 1e-5
LONGEST_EDGE = 8192
LOW_DETAIL_SIDE = 16  # in tokens
DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",
}
LAYER = LayerLayout(
    ("attention_norm", "ffn_norm"),
    "attention.q_proj attention.k_proj attention.v_proj",
    "attention.o_proj",
    "feed_forward.gate_proj feed_forward.up_proj feed_forward.down_proj",
    rms=True,
    qkv_bias=False,
    bias=False,
)


class Mistral3Processor(Processor):
    """Plans Mistral Small 3's pictures."""

    placeholders = {"image": SLOT}
    slot_tokens = (SLOT,)

    def configure(self, checkpoint: Checkpoint) -> None:
        vision, given = _vision(checkpoint.config), checkpoint.preprocessing("image")
        self.unit = vision["patch_size"] * checkpoint.config.get("spatial_merge_size", 2)  # a token's side
        self._resizer, sizes = Resizer.read(given, 3, CLIP), flattened(given)
        edge = sizes.get("size.longest_edge")
        width, height = (edge or sizes.get(f"size.{side}", vision["image_size"]) for side in ("width", "height"))
        if not 1 <= min(width, height) <= max(width, height) <= LONGEST_EDGE:
            raise ValueError(f"size must be from 1 to {LONGEST_EDGE}.")
        self._bounds: Size = width, height
        self.options = {"size.longest_edge": integer(1, min(width, height))}
        self.low_detail = {"size.longest_edge": min(LOW_DETAIL_SIDE * self.unit, width, height)}

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        bounds = [options.get("size.longest_edge", side) for side in self._bounds]
        excess = max(picture.size[0] / bounds[0], picture.size[1] / bounds[1], 1)
        columns, rows = (max(-(-math.floor(side / excess) // self.unit), 1) for side in picture.size)
        pieces: list[str | Slots] = [Slots(SLOT, columns), BREAK] * rows
        return Plan([*pieces[:-1], END], partial(self._cut_picture, (columns * self.unit, rows * self.unit)))

    def largest_tile(self, context: int) -> TileShape:
        tokens = min(math.prod(-(-side // self.unit) for side in self._bounds), context)
        rows = math.isqrt(tokens)
        return TileShape(1, (-(-tokens // rows) * self.unit, rows * self.unit))

    def _cut_picture(self, size: Size, picture: Any) -> Iterator[Tile]:
        yield Tile((self._resizer.pixels(self._resizer.resize(picture.decode(), size)),))


def _vision(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**DEFAULTS, **config["vision_config"]}


class PixtralTower(Tower):
    """Pixtral's vision encoder, with Mistral Small 3's projector, which merges each square of patches into a token."""

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        vision, tower, load = _vision(config), load.under("vision_tower"), load.under("multi_modal_projector")
        own, self.patch, depth = vision["hidden_size"], vision["patch_size"], vision["num_hidden_layers"]
        if not isinstance(tap := config.get("vision_feature_layer", -1), int) or not -depth - 1 <= tap <= depth:
            raise ValueError("vision_feature_layer must be one of the tower's layers.")
        self._used = slice(tap % (depth + 1))
        self._theta = {"rope_theta": 1e4, **vision, **(vision.get("rope_parameters") or {})}["rope_theta"]
        self._embed = tower.linear("patch_conv", own, 3, self.patch, self.patch, bias=False)
        self._first_norm = tower.rms_norm("ln_pre", own, EPS)
        layers = (tower.under(f"transformer.layers.{i}") for i in range(depth))
        blocks = [TowerLayer(one, LAYER, own, vision["intermediate_size"], EPS, vision["hidden_act"]) for one in layers]
        self.stack = Stack(blocks, own, own // vision["num_attention_heads"])

        self._merge, text = config.get("spatial_merge_size", 2), config["text_config"]
        usual_eps = 1e-5 if text.get("model_type") == "ministral3" else 1e-6
        self._norm = load.rms_norm("norm", own, text.get("rms_norm_eps", usual_eps))
        self._merger = load.linear("patch_merger.merging_layer", own, own * self._merge**2, bias=False)
        activation, bias = config.get("projector_hidden_act", "gelu"), bool(config.get("multimodal_projector_bias"))
        self._project = load.mlp("linear_1 linear_2", (own, width, width), activation, bias=bias)

    def encode(self, tile: Tile) -> Work[Tensor]:
        patches = self.patches(tile.frames[0])
        rows, columns = patches.shape[:2]
        x = self._first_norm(self._embed(patches.flatten(0, 1).flatten(1)))
        del patches
        yield from self.stack.run(x, self._used, self._rotations(rows, columns))
        merged = squares(self._norm(x).unflatten(0, (rows, columns)), self._merge).transpose(1, 2).flatten(1)
        flops = self._merger.flops + self._project.flops
        return (yield from map_chunks(merged, lambda tokens: self._project(self._merger(tokens)), flops))

    def _rotations(self, rows: int, columns: int) -> Tensor:
        """Returns rope's rotations in reading order. The row and the column take turns at the frequencies."""
        size = self.stack.head_size
        rates = 1 / self._theta ** (np.arange(0, size, 2, dtype=np.float32) / size)
        down, across = np.divmod(np.arange(rows * columns, dtype=np.float32)[:, None], columns)
        angles = np.concatenate([down * rates[0::2], across * rates[1::2]], axis=1)
        return upload(np.concatenate([np.cos(angles), np.sin(angles)], axis=1), torch.float32, self.kernels.device)


PROCESSOR, TOWER = Mistral3Processor, PixtralTower
