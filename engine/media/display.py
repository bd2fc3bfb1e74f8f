"""Shows decoded frames as a player does. All come out in RGB and in the size at which the first is shown."""

from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Self

import numpy as np
from PIL import Image, ImageOps

from engine.media import limits
from engine.media.cicp import Cicp
from engine.media.hdr import colour_map
from engine.media.pictures import oriented, oriented_size

if TYPE_CHECKING:
    from av import VideoFrame

KNOWN_MATRICES = (1, 2, 4, 5, 6, 7, 9)  # as ITU-T H.273 numbers them; FFmpeg refuses the others, mostly mistakes


@dataclass(frozen=True)
class DisplayTransform:
    """Turns a clip's decoded frames into upright sRGB images with square pixels."""

    stored: tuple[int, int]  # the first frame's width and height
    scaled: tuple[int, int]  # the same, with square pixels
    orientation: int  # as in EXIF

    @classmethod
    def for_frame(cls, frame: "VideoFrame", pixel_aspect: Fraction | None) -> Self:
        """Returns the transform that a clip's first frame calls for."""
        stored = (frame.width, frame.height)
        scaled = (max(1, round(frame.width * (pixel_aspect or 1))), frame.height)
        for size in (stored, scaled):
            limits.check_size(size, limits.MAX_FRAME_PIXELS)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        return cls(stored, scaled, 1 if matrix is None else _orientation(bytes(matrix)))

    @property
    def size(self) -> tuple[int, int]:
        return oriented_size(self.scaled, self.orientation)

    def apply(self, frame: "VideoFrame") -> Image.Image:
        matrix = None if frame.colorspace in KNOWN_MATRICES or frame.format.is_rgb else "ITU601"
        image = Image.fromarray(frame.to_ndarray(format="rgb24", src_colorspace=matrix, threads=1))
        if table := colour_map(Cicp(frame.color_primaries, frame.color_trc)):
            image = image.filter(table)
        image = letterbox(image, self.stored)
        return oriented(image.resize(self.scaled, Image.Resampling.BICUBIC), self.orientation)


def letterbox(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Fits an image to a size. One of another shape gets black bars."""
    return image if image.size == size else ImageOps.pad(image, size)


def _orientation(display_matrix: bytes) -> int:
    """Returns the EXIF orientation nearest to a display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = np.frombuffer(display_matrix, np.int32)[:5].tolist()
    if abs(a) + abs(d) >= abs(b) + abs(c):
        return {(False, False): 1, (True, False): 2, (True, True): 3, (False, True): 4}[a < 0, d < 0]
    return {(False, False): 5, (True, False): 6, (True, True): 7, (False, True): 8}[c < 0, b < 0]
