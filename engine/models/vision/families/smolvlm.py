"""The processor and tower of SmolVLM and Idefics3. A picture becomes square tiles and then an overview."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.layers.loader import Loader
from engine.models.vision.siglip import SiglipTower
from engine.models.vision.tower import Work
from engine.multimodal.processor import Options, Plan, Processor, Size, Slots, TileShape, check, integer
from engine.multimodal.resizing import HALVES, Array, Resizer
from engine.types.messages import Tile

DELIMITER, OVERVIEW, SLOT = "<fake_token_around_image>", "<global-img>", "<image>"
LONGEST_EDGE = 4096
DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


class SmolProcessor(Processor):
    """Plans SmolVLM's pictures and clips."""

    placeholders = {"image": SLOT, "video": "<video>"}
    slot_tokens = (SLOT,)
    most_frames = 256
    options = {"do_image_splitting": check.boolean, "size.longest_edge": integer(1, LONGEST_EDGE)}
    low_detail = {"do_image_splitting": False}

    def configure(self, checkpoint: Checkpoint) -> None:
        image, video = checkpoint.preprocessing("image"), checkpoint.preprocessing("video")
        self._side = image["max_image_size"]["longest_edge"]
        self._resizers = Resizer.read(image, 1, HALVES), Resizer.read(video, 1, HALVES)
        self._splits = image.get("do_image_splitting", True)
        self._edge, self._frame_edge = (min(given["size"]["longest_edge"], LONGEST_EDGE) for given in (image, video))
        sampling = video.get("video_sampling", {"fps": video.get("fps", 1), "max_frames": video.get("num_frames", 64)})
        self._fps, self._usual_frames = sampling["fps"], sampling["max_frames"]
        patches = self._side // {**DEFAULTS, **checkpoint.config["vision_config"]}["patch_size"]
        self._slots = Slots(SLOT, (patches // checkpoint.config.get("scale_factor", 2)) ** 2)
        self._whole: list[str | Slots] = [DELIMITER + OVERVIEW, self._slots, DELIMITER]

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        size = _fitted(picture.size, options.get("size.longest_edge", self._edge))
        columns, rows = self._tiling(size) if options.get("do_image_splitting", self._splits) else (1, 1)
        pieces: list[str | Slots] = []
        if rows * columns > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    pieces += [f"{DELIMITER}<row_{row}_col_{column}>", self._slots]
                pieces.append("\n")
            pieces.append("\n")
        return Plan(pieces + self._whole, partial(self._cut_picture, size, columns, rows))

    def plan_video(self, clip: Any, options: Options, number: int) -> Plan:
        from num2words import num2words  # only clips need it

        indices = self.frames_of(clip, options)
        count, length = num2words(len(indices)), timedelta(seconds=int(clip.duration))
        pieces: list[str | Slots] = [
            f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        ]
        for index in indices:
            pieces += ["\nFrame from {:02d}:{:02d}:".format(*divmod(int(clip.seconds(index)), 60)), *self._whole]
        return Plan([*pieces, "\n\n"], partial(self._cut_clip, _fitted(clip.size, self._frame_edge), indices))

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        """Picks frames evenly, leaving out the first and the last second of a long clip."""
        fps, most = options.get("fps", self._fps), options.get("num_frames", self._usual_frames)
        first, last = 0, clip.frame_count - 1
        if clip.duration - 2 > most * fps:
            first, last = int(clip.fps), min(int(clip.frame_count - clip.fps), last)
        count = max(min(round(fps * clip.duration), most), 1)
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def largest_tile(self, context: int) -> TileShape:
        return TileShape(1, (self._side, self._side))

    def _tiling(self, size: Size) -> Size:
        """Returns the columns and rows of tiles that cover a picture of this size."""
        aspect, side = size[0] / size[1], self._side
        longer = -(-max(size) // side)
        shorter = -(-max(int(longer * side / aspect if aspect >= 1 else longer * side * aspect), 1) // side)
        return (longer, shorter) if aspect >= 1 else (shorter, longer)

    def _cut_picture(self, size: Size, columns: int, rows: int, picture: Any) -> Iterator[Tile]:
        resizer, side = self._resizers[0], self._side
        whole: Array = resizer.resize(resizer.resize(picture.decode(), size), (columns * side, rows * side))
        if rows * columns > 1:
            yield from (
                Tile((resizer.pixels(part),)) for band in np.vsplit(whole, rows) for part in np.hsplit(band, columns)
            )
        yield Tile((resizer.pixels(resizer.resize(whole, (side, side))),))

    def _cut_clip(self, size: Size, indices: list[int], clip: Any) -> Iterator[Tile]:
        resizer = self._resizers[1]
        for frame in clip.frames(indices):
            yield Tile((resizer.pixels(resizer.resize(resizer.resize(frame, size), (self._side, self._side))),))


def _fitted(size: Size, edge: int) -> Size:
    """Returns the size whose longer side is `edge`, with the shorter one in proportion and made even."""
    aspect = size[0] / size[1]
    shorter = int(edge / aspect if aspect >= 1 else edge * aspect)
    shorter = max(shorter + shorter % 2, 1)
    return (edge, shorter) if aspect >= 1 else (shorter, edge)


class SmolTower(SiglipTower):
    """SmolVLM's vision encoder: SigLIP, with neighbouring patches merged into one token."""

    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        self.load_siglip({**DEFAULTS, **config["vision_config"]}, load.under("model.vision_model"))
        self._merge = config.get("scale_factor", 2)
        merged = self.stack.width * self._merge**2
        self._project = load.linear("model.connector.modality_projection.proj", width, merged, bias=False)

    def encode(self, tile: Tile) -> Work[Tensor]:
        patches = self.patches(tile.frames[0])
        fractions, side = torch.arange(len(patches)) * (1 / torch.tensor(len(patches))), len(patches) // self._merge
        x = yield from self.run_siglip(patches.flatten(0, 1).flatten(1), fractions, fractions)
        return self._project(x.view(side, self._merge, side, -1).transpose(1, 2).reshape(side * side, -1))


PROCESSOR, TOWER = SmolProcessor, SmolTower
