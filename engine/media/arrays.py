"""Reads a picture that an offline caller holds as a numpy array or a torch tensor."""

from typing import Any

import numpy as np
from PIL import Image

from engine.media.limits import MAX_PICTURE_PIXELS, as_bad_media, check_size
from engine.types.errors import BadMedia

NOT_PIXELS = "must be a PIL image, an array of [height, width, 3] or [3, height, width], a file's bytes, or a URL."
NOT_LEVELS = "must hold whole numbers from 0 to 255, as a uint8 array does. Embeddings aren't taken."


def as_image(given: Any) -> Image.Image:
    """Returns an array or tensor as a PIL image, or raises `BadMedia`.

    It takes grey, RGB and RGBA, in whole numbers from 0 to 255. Fractions are refused, since their scale could only be
    guessed.
    """
    if isinstance(given, Image.Image):
        return given
    if getattr(given, "ndim", None) not in (2, 3):
        raise BadMedia(NOT_PIXELS)
    with as_bad_media(NOT_PIXELS):
        values = np.atleast_3d(np.asarray(given))
        if given.ndim == 3 and values.shape[0] == 3 != values.shape[2]:
            values = values.transpose(1, 2, 0)
        height, width, channels = values.shape
        if channels not in (1, 3, 4):
            raise BadMedia(NOT_PIXELS)
        check_size((width, height), MAX_PICTURE_PIXELS)
        is_number = values.dtype.kind in "iuf"
        if values.dtype != np.uint8 and (not is_number or (values != values.clip(0, 255).round()).any()):
            raise BadMedia(NOT_LEVELS)
        return Image.fromarray((values[:, :, 0] if channels == 1 else values).astype(np.uint8, copy=False))
