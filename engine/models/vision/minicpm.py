"""MiniCPM-V 2.5 to 4.5: an overview and slices that keep their shape, each resampled to a fixed number of tokens."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from PIL import Image

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.vision.families import minicpm_version
from engine.models.vision.resampler import ResamplerTower
from engine.models.vision.slicing import MAX_SLICES, Pieces, Slicing
from engine.multimodal.processor import (
    Item,
    Options,
    Plan,
    Processor,
    Size,
    Slots,
    TileShape,
    check,
    frame_options,
    integer,
)
from engine.multimodal.resizing import HALVES, Look
from engine.types.errors import BadMedia
from engine.types.messages import Pixels, Tile

MAX_GROUP = 6  # frames that 4.5 can pool
USUAL_GROUP = 3
MOST_GROUPS = 180


@dataclass(frozen=True)
class Group:
    """Pictures that the caller wants pooled as frames, at these tenths of a second."""

    pictures: Sequence[Any]
    times: list[int]

    @property
    def digest(self) -> str:
        return hashlib.sha256(" ".join(picture.digest for picture in self.pictures).encode()).hexdigest()


def _check_times(name: str, groups: Any) -> None:
    if not isinstance(groups, list) or not all(isinstance(g, list) and 0 < len(g) <= MAX_GROUP for g in groups):
        check.refuse(name, groups, f"a list of lists, each of 1 to {MAX_GROUP} times")
    for group in groups:
        for time in group:
            check.integer(name, time, -1, 2**20)


class MiniCpmProcessor(Processor):
    placeholders = {"image": "(<image>./</image>)", "video": "(<video>./</video>)"}
    markers = {text: modality for modality, text in placeholders.items()}
    slot_tokens = ("<unk>",)
    most_frames = USUAL_GROUP * MOST_GROUPS
    options = {"max_slice_nums": integer(1, MAX_SLICES), "use_image_id": check.boolean, **frame_options(most_frames)}
    cheapest = {"max_slice_nums": 1}
    template_defaults = {"enable_thinking": False}
    eos_tokens = ("<|eot_id|>", "<|im_end|>", "<|endoftext|>")
    chat_adds_special_tokens = True

    def __init__(self, checkpoint: Checkpoint, limits: Mapping[str, int]) -> None:
        super().__init__(checkpoint, limits)
        given, version = checkpoint.preprocessing("image"), minicpm_version(checkpoint.config)
        self._oldest, self._pools = version == "2.5", version == "4.5"
        if self._pools:
            self.options = {**self.options, "temporal_ids": _check_times}
        self._look = Look.read({}, 3, (given.get("norm_mean", HALVES[0]), given.get("norm_std", HALVES[1])))
        self._resolution, self._patch = given.get("scale_resolution", 448), given.get("patch_size", 14)
        self._most_slices = given.get("max_slice_nums", 9) if given.get("slice_mode", True) else 1
        self._numbers = given.get("use_image_id", True)
        self._slots = Slots("<unk>", checkpoint.config["query_num"])

    def place(self, text: str, items: list[Item], options: Options, field: str) -> list[str | Item]:
        """With temporal_ids, each group of pictures takes the place of its first, and the blanks between them go."""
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
        """Rounding a thin picture's short side up adds at most a quarter to its area."""
        side = self._resolution // self._patch
        size, frames = (self._patch * -(-side * 5 // 4), self._patch * side), MAX_GROUP if self._pools else 1
        return TileShape(frames, size, (size[0] * size[1] // self._patch**2 * self._oldest, *[0] * frames))

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        """As the model cards do: 4.5 takes three frames a second and pools a long clip's, and the others take one."""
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
        return [self._look.pixels(part) for part in parts]

    def _tiles(self, frames: Iterable[list[Pixels]], times: list[int]) -> Iterator[Tile]:
        """A tile is the same slice of each frame."""
        tiles = list(zip(*frames, strict=True))
        longest = max(part.width * part.height for tile in tiles for part in tile) // self._patch**2
        return (Tile(tile, (longest * self._oldest, *times)) for tile in tiles)


PROCESSOR, TOWER = MiniCpmProcessor, ResamplerTower
