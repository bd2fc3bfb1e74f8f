"""Molmo2's processor and tower.

An overview and overlapping crops, or a clip's frames, go through SigLIP, and all their tokens are bidirectional. A
token may pool patches of several crops, so a tile is the whole canvas that the crops are cut from. Its `facts` are the
margins before and after a crop, and the rows and columns of a token, all in patches.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.layers.loader import Loader
from engine.models.vision.families.molmo import MAX_CROPS, Pooling, tiling
from engine.models.vision.siglip import DEFAULTS, LAYER, siglip_stack
from engine.models.vision.tower import LayerLayout, Tower, Work, row_chunks
from engine.multimodal.processor import Options, Plan, Processor, Size, Slots, TileShape, integer
from engine.multimodal.resizing import HALVES, Array, Resizer
from engine.types.messages import Tile

SLOT, COLUMN, START, END = "<im_patch>", "<im_col>", "<im_start>", "<im_end>"
OVERVIEW, FRAME_START, FRAME_END = "<low_res_im_start>", "<frame_start>", "<frame_end>"
VIT = {
    **DEFAULTS,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 25,
    "num_attention_heads": 16,
    "image_size": (378, 378),
    "patch_size": 14,
}
ADAPTER = {"vision_feature_layer": (24, 18), "num_attention_heads": 16, "head_dim": 72, "intermediate_size": 18944}
AS_PUBLISHED = {
    "image_default_input_size": "image_size",
    "image_patch_size": "patch_size",
    "vit_layers": "vision_feature_layer",
}


class TowerNames(NamedTuple):
    """Where a checkpoint keeps the tower's tensors."""

    vit: str
    layers: str
    layer: LayerLayout
    projector: str
    pooling: tuple[str, str, str]  # of the queries, the keys and values, and the output
    mlp: str


PUBLISHED_NAMES = TowerNames(
    "model.vision_backbone.image_vit",
    "transformer.resblocks",
    LayerLayout(
        ("attention_norm", "ffn_norm"),
        "attention.wq attention.wk attention.wv",
        "attention.wo",
        "feed_forward.w1 feed_forward.w2",
    ),
    "model.vision_backbone",
    ("wq", "wk wv", "wo"),
    "w1 w3 w2",
)
TRANSFORMERS_NAMES = TowerNames(
    "model.vision_tower",
    "layers",
    replace(LAYER, attention_out="self_attn.o_proj"),
    "model.multi_modal_projector",
    ("q_proj", "k_proj v_proj", "o_proj"),
    "gate_proj up_proj down_proj",
)


class View(NamedTuple):
    """How a canvas is prepared, and how its tokens are written."""

    resizer: Resizer
    facts: tuple[int, ...]
    delimiters: tuple[str, str]
    ends_rows: bool


class Molmo2Processor(Processor):
    """Plans Molmo2's pictures and clips."""

    placeholders = {"image": "<|image|>", "video": "<|video|>"}
    slot_tokens = (SLOT,)
    bidirectional_tokens = (SLOT, COLUMN, START, END, OVERVIEW, FRAME_START, FRAME_END)
    sees_other_runs = True
    most_frames = 384
    options = {"max_crops": integer(1, MAX_CROPS)}
    low_detail = {"max_crops": 1}
    most = {"video": 1}
    chat_adds_special_tokens = True

    def configure(self, checkpoint: Checkpoint) -> None:
        image, video = checkpoint.preprocessing("image"), checkpoint.preprocessing("video")
        vit, given, named = _vit(checkpoint.config), checkpoint.processor_config, checkpoint.named_tokens
        self.first_token = named.get("bos_token") or named.get("eos_token", "")
        self._side, self._patch = vit["image_size"][0], vit["patch_size"]
        self._most_crops = min(image.get("max_crops", 8), MAX_CROPS)
        self._fps, self._usual_frames = video.get("max_fps", 2), min(video.get("num_frames", 64), self.most_frames)
        margins = image.get("overlap_margins", (4, 4))
        self._overlap = sum(margins) * self._patch
        self._stride = self._side - self._overlap
        sides = {side for one in (image, video) for side in one.get("size", {"height": 378}).values() if side}
        if sides != {self._side} or self._side % self._patch or self._stride <= 0:
            raise ValueError(f"size must be the tower's, {self._side}, and more than the overlap_margins.")

        def view(settings: Mapping[str, Any], pooled: int, delimiters: tuple[str, str], ends_rows: Any) -> View:
            facts = (*margins, *settings.get("pooling_size", (pooled, pooled)))
            return View(Resizer.read(settings, 2, HALVES), facts, delimiters, bool(ends_rows))

        ends_rows, overview_too = given.get("image_use_col_tokens", True), given.get("use_single_crop_col_tokens")
        opening = OVERVIEW if given.get("use_single_crop_start_token", True) else START
        delimiters = (FRAME_START, FRAME_END) if given.get("use_frame_special_tokens", True) else (START, END)
        self._overview = view(image, 2, (opening, END), ends_rows if overview_too is None else overview_too)
        self._detail = view(image, 2, (START, END), ends_rows)
        self._frame = view(video, 3, delimiters, given.get("video_use_col_tokens"))

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        most = options.get("max_crops", self._most_crops)
        canvas = self._canvas(*tiling(picture.size, most, self._stride, self._overlap))
        pieces = self._block(self._overview, self._canvas(1, 1)) + self._block(self._detail, canvas)
        return _plan(pieces, partial(self._cut_picture, canvas))

    def plan_video(self, clip: Any, options: Options, number: int) -> Plan:
        indices, block = self.frames_of(clip, options), self._block(self._frame, self._canvas(1, 1))
        pieces: list[str | Slots] = []
        for index in indices:
            pieces += [f"{' ' if pieces else ''}{clip.seconds(index):.1f} ", *block]
        return _plan(pieces, partial(self._cut_clip, indices))

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        """Picks frames at a steady rate, and always the last. A clip that is too long for that is sampled evenly."""
        fps, most = options.get("fps", self._fps), options.get("num_frames", self._usual_frames)
        last = clip.frame_count - 1
        if clip.frame_count / clip.fps > (most - 1) / fps:
            return np.linspace(0, last, min(most, clip.frame_count)).astype(int).tolist()
        return sorted({*np.arange(0, last, clip.fps / fps).round().astype(int).tolist(), last})

    def largest_tile(self, context: int) -> TileShape:
        """Returns the largest canvas's shape, which has all its crops in one row, where they overlap least."""
        return TileShape(1, self._canvas(1, MAX_CROPS if "image" in self.limits else 1), self._detail.facts)

    def _canvas(self, rows: int, columns: int) -> Size:
        """Returns the size that so many overlapping crops cover."""
        return columns * self._stride + self._overlap, rows * self._stride + self._overlap

    def _block(self, view: View, size: Size) -> list[str | Slots]:
        """Returns the placeholders for a canvas, between their delimiters."""
        rows, columns = (-(-side // (self._patch * n)) for side, n in zip(size[::-1], view.facts[2:], strict=True))
        row = [Slots(SLOT, columns), Slots(COLUMN, 1)] * rows if view.ends_rows else [Slots(SLOT, rows * columns)]
        return [Slots(view.delimiters[0], 1), *row, Slots(view.delimiters[1], 1)]

    def _cut_picture(self, canvas: Size, picture: Any) -> Iterator[Tile]:
        image = np.asarray(picture.decode(), np.float32)
        yield _tile(image, self._overview, self._canvas(1, 1))
        yield _tile(image, self._detail, canvas)

    def _cut_clip(self, indices: list[int], clip: Any) -> Iterator[Tile]:
        for frame in clip.frames(indices):
            yield _tile(np.asarray(frame, np.float32), self._frame, self._canvas(1, 1))


def _plan(pieces: list[str | Slots], cut: "partial[Iterator[Tile]]") -> Plan:
    """Returns a plan whose features go only to `SLOT` tokens.

    Delimiters and the ends of rows are placeholders too, since they are bidirectional.
    """
    tokens = [run.token for run in pieces if isinstance(run, Slots) for _ in range(run.length)]
    return Plan(pieces, cut, [place for place, token in enumerate(tokens) if token == SLOT])


def _tile(image: Array, view: View, size: Size) -> Tile:
    resized = view.resizer.resize(image, size, antialias=False)
    return Tile((view.resizer.pixels(resized.round().clip(0, 255).astype(np.uint8)),), view.facts)


def _settings(given: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config over its defaults, with the published checkpoints' keys renamed to transformers'."""
    return {**defaults, **{AS_PUBLISHED.get(name, name): v for name, v in (given or {}).items() if v is not None}}


def _vit(config: Mapping[str, Any]) -> dict[str, Any]:
    return _settings(config.get("vision_config") or config.get("vit_config"), VIT)


class Molmo2Tower(Tower):
    """Molmo2's vision encoder, which runs one crop at a time and pools the outputs of several layers."""

    adds = True
    values_per_channel = 5  # only one crop is ever in the stack

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        vit, adapter = _vit(config), _settings(config.get("adapter_config"), ADAPTER)
        if not adapter.get("pooling_attention_mask", True):
            raise ValueError("pooling_attention_mask must be true.")
        self._taps = [layer % vit["num_hidden_layers"] + 1 for layer in adapter["vision_feature_layer"]]
        if not config.get("vision_config"):  # as published, the config counts blocks that nothing reads or stores
            vit["num_hidden_layers"] = max(self._taps)
        self.patch, own = vit["patch_size"], vit["hidden_size"]
        self._side = vit["image_size"][0] // self.patch
        is_respelled = load.under(TRANSFORMERS_NAMES.vit).stored_shape("positional_embedding")
        names = TRANSFORMERS_NAMES if is_respelled else PUBLISHED_NAMES
        tower, load = load.under(names.vit), load.under(names.projector)
        self._embed = tower.linear("patch_embedding", own, 3 * self.patch**2)
        self._positions = tower.tensor("positional_embedding", self._side**2, own)
        self.stack = siglip_stack(vit, tower.under(names.layers), names.layer)

        pooling, inner = load.under("image_pooling_2d"), adapter["num_attention_heads"] * adapter["head_dim"]
        sizes, activation = (own, adapter["intermediate_size"], width), adapter.get("hidden_act", "silu")
        self._pool = Pooling(
            pooling.linear(names.pooling[0], inner, len(self._taps) * own),
            pooling.linear(names.pooling[1], inner, len(self._taps) * own),
            pooling.linear(names.pooling[2], own, inner),
            load.under("image_projector").mlp(names.mlp, sizes, activation, bias=False),
            adapter["head_dim"],
        )

    def encode(self, tile: Tile) -> Work[Tensor]:
        (before, after, *pooled), side = tile.facts, self._side
        patches = self.patches(tile.frames[0]).permute(0, 1, 3, 4, 2)
        features = patches.new_empty(*patches.shape[:2], len(self._taps) * self.stack.width)
        for y, x in product(*(range(0, length - side + 1, side - before - after) for length in patches.shape[:2])):
            crop = yield from self._encode_crop(patches[y : y + side, x : x + side].reshape(side**2, -1))
            top, left = before * (y > 0), before * (x > 0)  # and later crops overwrite its other two margins
            features[y + top : y + side, x + left : x + side] = crop.view(side, side, -1)[top:, left:]
        return (yield from self._tokens(features.flatten(0, 1), _groups(patches.shape[:2], pooled)))

    def _encode_crop(self, patches: Tensor) -> Work[Tensor]:
        """Runs one crop through SigLIP, and returns the chosen layers' outputs side by side."""
        self.kernels.add(self._positions, x := self._embed(patches))
        outputs, done = {}, 0
        for end in sorted(self._taps):
            yield from self.stack.run(x, slice(done, end))
            outputs[end], done = x.clone(), end
        return torch.cat([outputs[end] for end in self._taps], dim=1)

    def _tokens(self, features: Tensor, groups: Array) -> Work[Tensor]:
        """Pools each group of patches into a token. Groups at the edges are smaller, and each size is one batch."""
        sizes, tokens = (groups >= 0).sum(axis=1), []
        for size in np.unique(sizes).tolist():
            members = groups[(sizes == size)[:, None] & (groups >= 0)]
            for part in row_chunks(features, 0, len(members) // size, unit=size):
                tokens.append(self._pool(self.pick(features, members[part]).unflatten(0, (-1, size))))
                yield len(tokens[-1]) * (size * self._pool.to_keys.flops + self._pool.project.flops)
        return self.pick(torch.cat(tokens), np.argsort(np.argsort(sizes, kind="stable")))


def _groups(shape: Sequence[int], pooled: Sequence[int]) -> Array:
    """Returns the indices of each token's patches, as [tokens, patches of a token].

    The canvas is centred in whole tokens, and -1 stands for what lies outside it.
    """
    spare = [-length % n for length, n in zip(shape, pooled, strict=True)]
    places = np.pad(np.arange(np.prod(shape)).reshape(shape), [(n // 2, n - n // 2) for n in spare], constant_values=-1)
    rows, columns = pooled
    return places.reshape(len(places) // rows, rows, -1, columns).swapaxes(1, 2).reshape(-1, rows * columns)


PROCESSOR, TOWER = Molmo2Processor, Molmo2Tower
