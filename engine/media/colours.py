"""Converts pixels of any mode, depth and profile to 8-bit sRGB. Those that already are stay the same."""

import io
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from engine.media.cicp import Cicp
from engine.media.hdr import colour_map, is_hdr

HIGH_DEPTH_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")
GREY_MODES = ("1", "L", "LA")
STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
SRGB_TOLERANCE = 2  # levels by which the many profiles of sRGB differ
BITS_PER_SAMPLE, PHOTOMETRIC, SAMPLE_FORMAT = 258, 262, 339  # TIFF tags


def to_srgb(image: Image.Image, cicp: Cicp) -> Image.Image:
    """Returns the image in 8-bit sRGB, with white behind any transparency. It may be `image` itself, unchanged."""
    profile = image.info.get("icc_profile")
    if image.mode in HIGH_DEPTH_MODES:
        image = _eight_bit(image)
    if image.mode in STRAIGHT_ALPHA:
        image = image.convert(STRAIGHT_ALPHA[image.mode])
    mode = "L" if image.mode in GREY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
    if mode == "CMYK" or not image.has_transparency_data:
        return _srgb(_in_mode(image, mode), profile, cicp)
    image = _in_mode(image, mode + "A")
    background = Image.new("RGB", image.size, "white")
    background.paste(_srgb(image.convert(mode), profile, cicp), mask=image.getchannel("A"))
    return background


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales a grey image of 16 or 32 bits to 8, keeping its transparent colour as alpha."""
    tags = getattr(image, "tag_v2", {})
    samples = np.asarray(image)
    if image.mode == "I" and tags and tags.get(SAMPLE_FORMAT, (1,))[0] == 1:
        samples = samples.view(np.uint32)  # Pillow reads them as signed
    if image.mode in ("I", "F"):
        black, white = _likely_range(samples)
    else:
        black, white = 0, 2 ** tags.get(BITS_PER_SAMPLE, (16,))[0] - 1
    if tags.get(PHOTOMETRIC) == 0:
        black, white = white, black
    levels = np.nan_to_num(samples.astype(np.float32), copy=False)
    levels.clip(min(black, white), max(black, white), out=levels)
    levels *= 255 / (white - black)
    levels -= black * 255 / (white - black)
    grey = Image.fromarray(levels.round(out=levels).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return grey


def _likely_range(samples: np.ndarray) -> tuple[float, float]:
    """Returns the black and white of 32-bit samples, which state neither.

    It is the first usual range that holds them, or else their own.
    """
    finite = np.isfinite(samples)
    low, high = float(samples.min(initial=0, where=finite)), float(samples.max(initial=0, where=finite))
    for white in (1, 255, 65_535) if samples.dtype.kind == "f" else (255, 65_535):
        overshoot = white / 4 if samples.dtype.kind == "f" else 0  # as resampling and sharpening leave
        if -overshoot <= low and high <= white + overshoot:
            return 0, white
    return low, high


def _srgb(image: Image.Image, profile: bytes | None, cicp: Cicp) -> Image.Image:
    """Converts an opaque image's colours to sRGB, by its ICC profile or else by its code points.

    Code points that say HDR outrank a profile, which would give no tone mapping, or a different one.
    """
    if (is_hdr(cicp) or not profile) and (table := colour_map(cicp)):
        return _in_mode(image, "RGB").filter(table)
    transform = _transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else _in_mode(image, "RGB")


def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns a profile's transform to sRGB. None if it is broken, is for another mode, or already behaves as sRGB."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, TypeError):
        return None
    colours = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > SRGB_TOLERANCE else None
