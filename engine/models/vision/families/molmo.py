"""Molmo-7B-D's processor and tower.

An overview and overlapping crops go through CLIP, are pooled two by two, and are added to the embeddings. A tile's
`facts` say of each patch whether it is picture, padding or partly both.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count, product, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.layers.loader import Loader
from engine.models.layers.modules import Linear, Mlp
from engine.models.vision.tower import LayerLayout, Stack, Tower, TowerLayer, Work, mean_of, squares
from engine.multimodal.processor import Item, Options, Plan, Processor, Slots, TileShape, integer
from engine.multimodal.resizing import CLIP, Array, Resizer
from engine.types.messages import Tile

CROP, PATCH, HEAD_SIZE, EPS = 336, 14, 64, 1e-5
PATCHES, TOKENS = CROP // PATCH, CROP // PATCH // 2  # along a crop's side
TOKEN = 2 * PATCH  # in pixels
MAX_CROPS = 36
PICTURE, PADDING, PARTLY = range(3)
PUBLISHED = (4096, 1024), 23  # the MLP's shape and the stored blocks, which the config leaves out
QKV = "attention.wq attention.wk attention.wv"
LAYER = LayerLayout(("attention_norm", "ffn_norm"), QKV, "attention.wo", "feed_forward.w1 feed_forward.w2")


class MolmoProcessor(Processor):
    """Plans Molmo's one picture, which goes at the start of the prompt."""

    placeholders = {"image": ""}  # it comes first, wherever it is in the chat
    markers = {"<|image|>": "image"}
    slot_tokens = ("<im_patch>",)
    options = {"max_crops": integer(1, MAX_CROPS)}
    low_detail = {"max_crops": 1}
    most = {"image": 1}
    first_token = "<|endoftext|>"
    before_chat = " "
    chat_adds_special_tokens = True

    def configure(self, checkpoint: Checkpoint) -> None:
        given = checkpoint.preprocessing("image")
        self._resizer = Resizer.read({}, 2, CLIP)
        self._most_crops = given.get("max_crops", 12)
        self._before, self._after = (patches // 2 for patches in given.get("overlap_margins", (4, 4)))  # in tokens
        self._overlap = self._before + self._after
        self._stride = TOKENS - self._overlap

    def place(self, text: str, items: list[Item], options: Options, field: str) -> list[str | Item]:
        start = self.first_token if text.startswith(self.first_token) else ""  # a raw prompt may have its own
        return [start, *items, text.removeprefix(start).replace("<|image|>", "")]

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        most = options.get("max_crops", self._most_crops)
        rows, columns = tiling(picture.size, most, self._stride * TOKEN, self._overlap * TOKEN)
        down, across = self._kept(rows), self._kept(columns)
        height, width = (crops * self._stride + self._overlap for crops in (rows, columns))
        order = list(range(TOKENS**2))
        for ys, xs in product(down, across):
            order += [TOKENS**2 + y * width + x if min(y, x) >= 0 else -1 for y, x in product(ys, xs)]
        return Plan(_block(TOKENS, TOKENS) + _block(height, width), partial(self._cut, rows, columns), order)

    def largest_tile(self, context: int) -> TileShape:
        return TileShape(1, (CROP, CROP), (PICTURE,) * PATCHES**2)

    def _kept(self, crops: int) -> list[list[int]]:
        """Returns where each crop's tokens go along one side, with -1 for those in a margin that a neighbour covers."""
        kept = [range(self._before * (i > 0), TOKENS - self._after * (i < crops - 1)) for i in range(crops)]
        return [[i * self._stride + j if j in kept[i] else -1 for j in range(TOKENS)] for i in range(crops)]

    def _cut(self, rows: int, columns: int, picture: Any) -> Iterator[Tile]:
        image, step, overlap = np.asarray(picture.decode(), np.float32), self._stride * TOKEN, self._overlap * TOKEN
        whole, mask = self._letterbox(image, rows * step + overlap, columns * step + overlap)
        crops = [np.s_[y * step : y * step + CROP, x * step : x * step + CROP] for y, x in np.ndindex(rows, columns)]
        shown = [mask[crop].reshape(PATCHES, PATCH, PATCHES, PATCH).sum((1, 3)).ravel() for crop in crops]
        kinds = [np.select([area == PATCH**2, area == 0], [PICTURE, PADDING], PARTLY).tolist() for area in shown]
        # As in training, the overview's pixels come first but its kinds of patch last, so the two lists are offset.
        pixels = [self._letterbox(image, CROP, CROP)[0], *(whole[crop] for crop in crops)]
        for part, facts in zip(pixels, [*kinds, [PARTLY] * PATCHES**2], strict=True):
            yield Tile((self._resizer.pixels(part),), tuple(facts))

    def _letterbox(self, image: Array, height: int, width: int) -> tuple[Array, Array]:
        """Returns the picture centred on black, and a mask of where it lies.

        The rounding is float32's, as in training.
        """
        own = np.array(image.shape[:2], np.float32)
        tall, wide = (max(int(side), 1) for side in own * (np.array([height, width], np.float32) / own).min())
        top, left = (height - tall) // 2, (width - wide) // 2
        boxed, mask = np.zeros((height, width, 3), np.float32), np.zeros((height, width), bool)
        boxed[top : top + tall, left : left + wide] = self._resizer.resize(image, (wide, tall)).clip(0, 255)
        mask[top : top + tall, left : left + wide] = True
        return boxed, mask


def tiling(size: tuple[int, int], most: int, stride: int, overlap: int) -> tuple[int, int]:
    """Returns the rows and columns of crops that enlarge a picture least, or failing that shrink it least.

    Fewer crops win a tie.
    """
    tilings = [(rows, n // rows) for n in range(1, most + 1) for rows in range(1, n + 1) if n % rows == 0]
    with np.errstate(divide="ignore"):
        scales = (np.array(tilings, np.float32) * stride / (np.array(size[::-1], np.float32) - overlap)).min(axis=1)
    return tilings[scales.argmax() if scales.max() < 1 else np.where(scales < 1, 1e10, scales).argmin()]


def _block(rows: int, columns: int) -> list[str | Slots]:
    """Returns the text and placeholders for a grid of tokens."""
    row: list[str | Slots] = [Slots("<im_patch>", columns), "<im_col>"]
    return ["<im_start>", *row * rows, "<im_end>"]


@dataclass(frozen=True)
class Pooling:
    """Makes a token of each group of patches, by attention from their mean."""

    to_query: Linear
    to_keys: Linear  # and values
    out: Linear
    project: Mlp
    head_size: int

    def __call__(self, groups: Tensor) -> Tensor:
        queries, (keys, values) = self.to_query(mean_of(groups)), self.to_keys(groups.flatten(0, 1)).chunk(2, dim=1)
        self.out.kernels.dense_attention(
            queries, keys, values, self.head_size, len(groups), pooled := torch.empty_like(queries)
        )
        return self.project(self.out(pooled))


class MolmoTower(Tower):
    """Molmo's vision encoder, which pools the outputs of two of CLIP's layers."""

    adds = True
    patch = PATCH

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        load = load.under("model.vision_backbone")
        own = self._load_clip(load.under("image_vit"))
        self._pads = torch.nn.functional.pad(load.tensor("pad_embed", 2, 2 * own), (0, 0, 1, 0))  # by a patch's kind
        pooling, sizes = load.under("image_pooling_2d"), (own, config["intermediate_size"] // 2, width)
        self._pool = Pooling(
            pooling.linear("wq", own, 2 * own),
            pooling.linear("wk wv", own, 2 * own),
            pooling.linear("wo", own, own),
            load.under("image_projector").mlp("w1 w3 w2", sizes, "silu", bias=False),
            HEAD_SIZE,
        )

    def _load_clip(self, load: Loader) -> int:
        """Loads CLIP and returns its width. The config lacks its sizes, so they are read from the stored tensors."""
        layers = (load.under(f"transformer.resblocks.{i}") for i in count())
        shapes = list(takewhile(bool, (layer.stored_shape("feed_forward.w1.weight") for layer in layers)))
        (middle, width), depth = (shapes[0], len(shapes)) if shapes and shapes[0] else PUBLISHED
        self._embed = load.linear("patch_embedding", width, 3 * PATCH**2, bias=False)
        self._class_token = load.tensor("class_embedding", width)
        self._positions = load.tensor("positional_embedding", PATCHES**2 + 1, width)
        self._norm = load.layer_norm("pre_ln", width, EPS)
        layers = (load.under(f"transformer.resblocks.{i}") for i in range(depth))
        blocks = [TowerLayer(layer, LAYER, width, middle, EPS, "quick_gelu") for layer in layers]
        self.stack = Stack(blocks, width, HEAD_SIZE)
        return width

    def encode(self, tile: Tile) -> Work[Tensor]:
        patches = self.patches(tile.frames[0]).permute(0, 1, 3, 4, 2).reshape(PATCHES**2, -1)
        x = self._norm(torch.cat([self._class_token[None], self._embed(patches)]), self._positions)
        yield from self.stack.run(x, slice(-8))
        earlier = x.clone()
        yield from self.stack.run(x, slice(-8, -1))
        features = torch.cat([x[1:], earlier[1:]], dim=1) + self.pick(self._pads, tile.facts)
        return self._pool(squares(features.view(PATCHES, PATCHES, -1)))


PROCESSOR, TOWER = MolmoProcessor, MolmoTower
