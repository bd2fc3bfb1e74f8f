"""The documented limits on media, and checks that raise `BadMedia`. Each runs before the work that it bounds."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.types.errors import BadMedia

MIB = 2**20

MAX_SIDE = 65_535
MAX_PICTURE_BYTES = 64 * MIB
MAX_PICTURE_PIXELS = 128_000_000  # a phone's 108-megapixel mode fits
MAX_GIF_OR_TIFF_PIXELS = 80_000_000  # a little above this, Pillow's readers warn of a decompression bomb

MAX_CLIP_BYTES = 256 * MIB
MAX_CLIP_SECONDS = 4 * 3600
MAX_CLIP_FRAMES = 500_000  # four hours at 30 a second
MAX_LISTED_FRAMES = 10_000  # in a clip that is a list of pictures
MAX_FRAME_PIXELS = 8192 * 4320
MAX_DECODED_PIXELS = 100_000_000_000  # for one sampling of a clip: 48,000 frames of 1080p


def check_bytes(count: int, limit: int) -> None:
    if count > limit:
        stated = f"{limit:,} bytes" if limit % MIB else f"{limit // MIB} MiB"
        raise BadMedia(f"is larger than the limit of {stated}.")


def check_size(size: tuple[int, int], limit: int) -> None:
    width, height = size
    if min(size) < 1:
        raise BadMedia("has no pixels.")
    if width * height > limit or max(size) > MAX_SIDE:
        raise BadMedia(f"is {width} by {height} pixels; the limit is {limit:,} in all and {MAX_SIDE:,} a side.")


def check_frame_count(frames: int) -> None:
    if not frames:
        raise BadMedia("has no frames.")
    if frames > MAX_CLIP_FRAMES:
        raise BadMedia(f"has more frames than the limit of {MAX_CLIP_FRAMES:,}.")


def check_duration(seconds: float) -> None:
    if seconds > MAX_CLIP_SECONDS:
        raise BadMedia(f"is longer than the limit of {MAX_CLIP_SECONDS / 3600:g} hours.")


@contextmanager
def as_bad_media(message: str) -> Iterator[None]:
    """Turns a decoder's exception into a `BadMedia`. Given broken bytes, decoders raise errors of every type."""
    try:
        yield
    except (BadMedia, ImportError):
        raise
    except Exception as error:
        raise BadMedia(message) from error


def most_bytes(modality: str) -> int:
    """Returns the size limit for one file of this modality."""
    return MAX_CLIP_BYTES if modality == "video" else MAX_PICTURE_BYTES
