"""Resizes and normalizes pixels as a checkpoint's preprocessor config says. Arrays are [height, width, 3]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from engine.types.messages import Pixels

Array = NDArray[Any]
Colours = tuple[float, float, float]

FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
# Two common pairs of mean and standard deviation.
HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Resizer:
    """A model's image preprocessing: its resampling filter, and the mean and standard deviation of each colour."""

    filter: str
    mean: tuple[float, ...]  # both on a scale from 0 to 255
    std: tuple[float, ...]

    @classmethod
    def read(cls, settings: Mapping[str, Any], default_filter: int, defaults: tuple[Colours, Colours]) -> Self:
        """Reads a preprocessor config. `defaults` are the family's mean and standard deviation."""
        if not settings.get("do_resize", True) or settings.get("resample", default_filter) not in FILTERS:
            raise ValueError(f"do_resize must be true, and resample one of {FILTERS}.")
        mean, std = settings.get("image_mean", defaults[0]), settings.get("image_std", defaults[1])
        if not settings.get("do_normalize", True):
            mean, std = 0, 1
        unit = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        mean, std = (tuple((np.broadcast_to(values, 3) / unit).tolist()) for values in (mean, std))
        return cls(FILTERS[settings.get("resample", default_filter)], mean, std)

    def resize(self, image: Any, size: tuple[int, int], *, antialias: bool = True) -> Array:
        """Resizes to a width and height with torch's filters, as transformers does.

        Pillow's round differently, which is enough to move logprobs.
        """
        array = np.require(image, requirements="W")  # torch wants it writable; this copies only if it isn't
        if array.shape[1::-1] == size:
            return array
        planes = torch.from_numpy(array)[None].permute(0, 3, 1, 2)
        resized = functional.interpolate(planes, size[::-1], mode=self.filter, antialias=antialias)
        return resized[0].permute(1, 2, 0).numpy()

    def pixels(self, array: Array) -> Pixels:
        """Packs an array for the engine, with the mean and standard deviation by which the tower normalizes it."""
        return Pixels(array.tobytes(), array.dtype.name, array.shape[0], array.shape[1], self.mean, self.std)
