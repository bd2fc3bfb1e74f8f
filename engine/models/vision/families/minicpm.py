"""The processor and tower of MiniCPM-V 2.5 to 4.5.

A picture becomes an overview and slices that keep their shape, and each is resampled to a fixed number of tokens.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from engine.checkpoints.checkpoint import Checkpoint
from engine.kernels.transfer import upload
from engine.models.layers.loader import Loader
from engine.models.vision.families import minicpm_version
from engine.models.vision.siglip import SiglipTower
from engine.models.vision.slicing import MAX_SLICES, Pieces, Slicing
from engine.models.vision.tower import Work
from engine.multimodal.processor import Item, Options, Plan, Processor, Size, Slots, TileShape, check, integer
from engine.multimodal.resizing import HALVES, Resizer
from engine.types.errors import BadMedia
from engine.types.messages import Pixels, Tile

MAX_GROUP = 6  # frames that 4.5 can pool
USUAL_GROUP = 3
MOST_GROUPS = 180
HEAD_SIZE, EPS = 128, 1e-6  # of the resampler


@dataclass(frozen=True)
class Group:
    """Pictures that the caller wants pooled as frames, at these tenths of a second."""

    pictures: Sequence[Any]
    times: list[int]

    @property
    def digest(self) -> str:
        return hashlib.sha256(" ".join(picture.digest for picture in self.pictures).encode()).hexdigest()


def _check_times(name: str, groups: Any) -> None:
    """Raises `InvalidRequest` unless `temporal_ids` is a list of groups of times."""
    if not isinstance(groups, list) or not all(isinstance(g, list) and 0 < len(g) <= MAX_GROUP for g in groups):
        check.refuse(name, groups, f"a list of lists, each of 1 to {MAX_GROUP} times")
    for group in groups:
        for time in group:
            check.integer(name, time, -1, 2**20)


class MiniCpmProcessor(Processor):
    """Plans MiniCPM-V's pictures and clips, as the checkpoint's version writes them."""

    placeholders = {"image": "(<image>./</image>)", "video": "(<video>./</video>)"}
    slot_tokens = ("<unk>",)
    most_frames = USUAL_GROUP * MOST_GROUPS
    options = {"max_slice_nums": integer(1, MAX_SLICES), "use_image_id": check.boolean}
    low_detail = {"max_slice_nums": 1}
    template_defaults = {"enable_thinking": False}
    eos_tokens = ("<|eot_id|>", "<|im_end|>", "<|endoftext|>")
    chat_adds_special_tokens = True

    def configure(self, checkpoint: Checkpoint) -> None:
        given, version = checkpoint.preprocessing("image"), minicpm_version(checkpoint.config)
        self._oldest, self._pools = version == "2.5", version == "4.5"
        if self._pools:
            self.options = {**self.options, "temporal_ids": _check_times}
        self._resizer = Resizer.read({}, 3, (given.get("norm_mean", HALVES[0]), given.get("norm_std", HALVES[1])))
        self._resolution, self._patch = given.get("scale_resolution", 448), given.get("patch_size", 14)
        self._most_slices = given.get("max_slice_nums", 9) if given.get("slice_mode", True) else 1
        self._numbers = given.get("use_image_id", True)
        self._slots = Slots("<unk>", checkpoint.config["query_num"])

    def place(self, text: str, items: list[Item], options: Options, field: str) -> list[str | Item]:
        """Puts the items at their markers.

        With temporal_ids, each group of pictures takes the place of its first, and the whitespace between them is
        dropped.
        """
        placed = super().place(text, items, options, field)
        if (groups := options.get("temporal_ids")) is None:
            return placed
        pictures = [item for item in items if item.part.modality == "image"]
        if sum(map(len, groups)) != len(pictures):
            check.refuse("mm_processor_kwargs.temporal_ids", groups, f"one time for each of {len(pictures)} pictures")
        places = (i for i, piece in enumerate(list(placed)) if piece in pictures)
        for times in groups:
            first, *others = own = list(islice(places, len(times)))
            members: list[Any] = [placed[place] for place in own]
            placed[first] = replace(members[0], source=Group([member.source for member in members], times))
            for place in others:
                placed[place - 1 : place + 1] = [str(placed[place - 1]).strip(), ""]
        return placed

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        group = picture if isinstance(picture, Group) else Group([picture], [-1])
        slicings = [self._slicing(one.size, options.get("max_slice_nums", self._most_slices)) for one in group.pictures]
        if len({(slicing.columns, slicing.rows) for slicing in slicings}) > 1:
            raise BadMedia("begins a group whose pictures are sliced differently. Set max_slice_nums to 1.")
        numbered = options.get("use_image_id", self._numbers) and not self._oldest
        pieces = [f"<image_id>{number}</image_id>" if numbered else "", *self._pieces(slicings[0])]
        return Plan(pieces, partial(self._cut_pictures, slicings, group.times))

    def plan_video(self, clip: Any, options: Options, number: int) -> Plan:
        indices = self.frames_of(clip, options)
        size = -(-len(indices) // MOST_GROUPS) if self._pools else 1
        times = [round(10 * clip.seconds(index)) if self._pools else -1 for index in indices]
        groups = [times[start : start + size] for start in range(0, len(times), size)]
        slicing = self._slicing(clip.size, options.get("max_slice_nums", 1))
        pieces = [piece for _ in groups for piece in ("\n", *self._pieces(slicing))][1:]
        return Plan(pieces, partial(self._cut_clip, slicing, indices, groups))

    def largest_tile(self, context: int) -> TileShape:
        """Returns the largest slice's shape.

        Rounding a thin picture's short side up adds at most a quarter to its area.
        """
        side = self._resolution // self._patch
        size, frames = (self._patch * -(-side * 5 // 4), self._patch * side), MAX_GROUP if self._pools else 1
        return TileShape(frames, size, (size[0] * size[1] // self._patch**2 * self._oldest, *[0] * frames))

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        """Picks frames as the model cards do: three a second for 4.5, which pools a long clip's, and otherwise one."""
        if self._pools:
            wanted = max(round(clip.duration * options.get("fps", 3)), 1)
            candidates, most = range(clip.frame_count), min(wanted, options.get("num_frames", self.most_frames))
        else:
            step = max(round(clip.fps / options.get("fps", 1)), 1)
            candidates, most = range(0, clip.frame_count, step), options.get("num_frames", 64)
        gap = max(len(candidates) / most, 1)
        return [candidates[int(i * gap + gap / 2)] for i in range(min(most, len(candidates)))]

    def _slicing(self, size: Size, most: int) -> Slicing:
        return Slicing.of(size, most, self._resolution, self._patch)

    def _pieces(self, slicing: Slicing) -> Pieces:
        """Returns the text and placeholders for one picture's overview and slices."""
        whole: Pieces = ["<image>", self._slots, "</image>"]
        part: Pieces = whole if self._oldest else ["<slice>", self._slots, "</slice>"]
        grid = slicing.grid_of(part)
        return [*whole, "<slice>", *grid, "</slice>"] if grid and self._oldest else whole + grid

    def _cut_pictures(self, slicings: list[Slicing], times: list[int], source: Any) -> Iterator[Tile]:
        pictures = source.pictures if isinstance(source, Group) else [source]
        return self._tiles(map(self._slices, (picture.decode() for picture in pictures), slicings), times)

    def _cut_clip(self, slicing: Slicing, indices: list[int], groups: list[list[int]], clip: Any) -> Iterator[Tile]:
        frames = (self._slices(frame, slicing) for frame in clip.frames(indices))
        for times in groups:
            yield from self._tiles(islice(frames, len(times)), times)

    def _slices(self, image: Image.Image, slicing: Slicing) -> list[Pixels]:
        parts = slicing.cut(partial(image.resize, resample=Image.Resampling.BICUBIC))
        return [self._resizer.pixels(part) for part in parts]

    def _tiles(self, frames: Iterable[list[Pixels]], times: list[int]) -> Iterator[Tile]:
        """Returns a tile for each slice, which holds that slice of every frame."""
        tiles = list(zip(*frames, strict=True))
        longest = max(part.width * part.height for tile in tiles for part in tile) // self._patch**2
        return (Tile(tile, (longest * self._oldest, *times)) for tile in tiles)


class ResamplerTower(SiglipTower):
    """MiniCPM-V's vision encoder: SigLIP, and then one cross-attention from learned queries.

    A tile's facts are the length of the strip that 2.5 pads it to (0 for later versions), and each frame's time in
    tenths of a second (-1 for none).
    """

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        layers = config["vision_config"]["num_hidden_layers"] - bool(config.get("drop_vision_last_layer"))
        self.load_siglip({**config["vision_config"], "num_hidden_layers": layers}, load.under("vpm"))
        load = load.under("resampler")
        self._widen = load.linear("kv_proj", width, self.stack.width, bias=False)
        self._queries = load.tensor("query", config["query_num"], width)
        self._norms = {name: load.layer_norm(f"ln_{name}", width, EPS) for name in ("q", "kv", "post")}
        weights, biases = load.read("attn.in_proj_weight", 3 * width, width), load.read("attn.in_proj_bias", 3 * width)
        self._to_query, self._to_key, self._to_value = map(load.pack, weights.chunk(3), biases.chunk(3))
        self._out = load.linear("attn.out_proj", width, width)
        self._project = load.pack(load.read("proj", width, width).T)

    def encode(self, tile: Tile) -> Work[Tensor]:
        (strip, *times), keys, values = tile.facts, [], []
        for frame, time in zip(tile.frames, times, strict=True):
            x = self._norms["kv"](self._widen((yield from self._encode_frame(frame, strip))))
            values.append(self._to_value(x))
            self.kernels.add(self._position_embeddings(frame, time), x)
            keys.append(self._to_key(x))
            yield 2 * len(x) * self._to_key.flops
        queries = self._to_query(self._norms["q"](self._queries))
        self.kernels.dense_attention(
            queries, torch.cat(keys), torch.cat(values), HEAD_SIZE, 1, out := torch.empty_like(queries)
        )
        return self._project(self._norms["post"](self._out(out)))

    def _encode_frame(self, frame: Pixels, strip: int) -> Work[Tensor]:
        """Runs one frame through SigLIP, padded to a single row of `strip` patches unless that is 0."""
        patches = self.patches(frame)
        flat = patches.flatten(0, 1).flatten(1)
        rows, columns = (1, strip) if strip else patches.shape[:2]
        padded = functional.pad(flat, (0, 0, 0, rows * columns - len(flat)))  # 2.5 was trained to attend to it
        return (yield from self.run_siglip(padded, _fractions(rows), _fractions(columns)))[: len(flat)]

    def _position_embeddings(self, frame: Pixels, time: int) -> Tensor:
        """Returns what is added to the keys: sinusoids of the column, then of the row, plus those of the time."""
        rows, columns = frame.height // self.patch, frame.width // self.patch
        across, down = self._sinusoids(range(columns), self.width // 2), self._sinusoids(range(rows), self.width // 2)
        places = torch.cat([across.expand(rows, -1, -1), down[:, None].expand(-1, columns, -1)], dim=2).flatten(0, 1)
        return (places + self._sinusoids([time], self.width) if time >= 0 else places).to(self.kernels.dtype)

    def _sinusoids(self, positions: Any, width: int) -> Tensor:
        rates = 1 / 10000 ** (np.arange(width // 2, dtype=np.float32) / np.float32(width / 2))
        angles = np.array(positions, np.float32)[:, None] * rates
        return upload(np.concatenate([np.sin(angles), np.cos(angles)], axis=1), torch.float32, self.kernels.device)


def _fractions(side: int) -> Tensor:
    """Returns how far along a side each patch lies, from 0 to 1.

    The step must be rounded to float32 first, or some sides put a patch in another bucket than training did.
    """
    return torch.arange(0, 1 - 1e-6, float(np.float32(1) / np.float32(side)))


PROCESSOR, TOWER = MiniCpmProcessor, ResamplerTower
