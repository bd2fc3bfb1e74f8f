"""Decodes a picture to the pixels that a viewer shows on a white page. Any fault in it is a `BadMedia`."""

import hashlib
import io
from importlib import import_module
from typing import Any

from PIL import ExifTags, Image, ImageFile

from engine.media import limits
from engine.media.arrays import as_image
from engine.media.cicp import Cicp, read_cicp
from engine.media.colours import to_srgb
from engine.media.limits import as_bad_media, check_bytes, check_size
from engine.media.signatures import media_type
from engine.types.errors import BadMedia

DAMAGED = "is a picture that is damaged or cut short."

# Readers are called directly: `Image.open` has a pixel limit of its own, which only a global can lift.
READERS = {
    "image/jpeg": ("PIL.JpegImagePlugin", "JpegImageFile"),  # of an MPO, the first picture
    "image/png": ("PIL.PngImagePlugin", "PngImageFile"),
    "image/webp": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "image/gif": ("PIL.GifImagePlugin", "GifImageFile"),
    "image/bmp": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "image/tiff": ("PIL.TiffImagePlugin", "TiffImageFile"),
    "image/avif": ("PIL.AvifImagePlugin", "AvifImageFile"),
    "image/heic": ("pillow_heif", "HeifImageFile"),
}
TRANSPOSES = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MAX_SCANS = 100  # of the largest progressive JPEG; each is a pass over all pixels, and encoders write about ten


class Picture:
    """A file's bytes, a PIL image or an array, with its upright size and its digest. Only a file has a `mime_type`.

    Only a file's header is read at first, so `decode` can still raise `BadMedia`. No pixels are kept: a PIL image or an
    array isn't copied, and mustn't change while in use.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        with as_bad_media(DAMAGED):
            if not isinstance(source, bytes):
                shown = self.decode()
                self.size = shown.size
                self.digest = hashlib.sha256(b"%d %d " % shown.size + shown.tobytes()).hexdigest()
            else:
                check_bytes(len(source), limits.MAX_PICTURE_BYTES)
                self.mime_type = media_type(source, "image")
                image = _open(source, self.mime_type)
                self.size = oriented_size(image.size, _orientation(image))
                self.digest = hashlib.sha256(source).hexdigest()

    def decode(self) -> Image.Image:
        """Returns a new 8-bit RGB image of `size`, without metadata."""
        if not isinstance(self._source, bytes):
            given = as_image(self._source)
            check_size(given.size, limits.MAX_PICTURE_PIXELS)
            given.load()
            return _for_display(given.copy() if given.mode == "RGB" else given, _orientation(given), read_cicp(given))
        with as_bad_media(DAMAGED):
            image = _open(self._source, self.mime_type)
            orientation = _orientation(image)  # loading may find another, too late for `size`
            image.load()
            shown = _for_display(image, orientation, read_cicp(image, self._source))
        if shown.size != self.size:
            raise BadMedia(DAMAGED)
        return shown


def oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Returns a width and height as they are after an EXIF orientation is applied."""
    return (size[1], size[0]) if orientation >= 5 else size


def oriented(image: Image.Image, orientation: int) -> Image.Image:
    """Returns the image with an EXIF orientation applied."""
    return image.transpose(TRANSPOSES[orientation]) if orientation in TRANSPOSES else image


def _open(content: bytes, mime_type: str) -> ImageFile.ImageFile:
    """Reads a picture's header, and checks it against the limits."""
    module, reader = READERS[mime_type]
    limit = limits.MAX_GIF_OR_TIFF_PIXELS if mime_type in ("image/gif", "image/tiff") else limits.MAX_PICTURE_PIXELS
    try:
        image = getattr(import_module(module), reader)(io.BytesIO(content))
    except Image.DecompressionBombError as error:
        raise BadMedia(f"has more pixels than the limit of {limit:,}.") from error
    check_size(image.size, limit)
    if image.format == "JPEG" and image.info.get("progressive"):
        if content.count(b"\xff\xda") * image.width * image.height > MAX_SCANS * limit:
            raise BadMedia("is a progressive JPEG with too many scans.")
    elif image.format == "PNG" and "transparency" in image.info:
        image.info["transparency"] = _eight_bit_key(image.info["transparency"], image.tile[0].args)
    elif image.format == "TIFF":
        check_size((image.tag_v2.get(ExifTags.Base.TileWidth, 1), image.tag_v2.get(ExifTags.Base.TileLength, 1)), limit)
    if image.format in ("TIFF", "AVIF"):
        image.info.pop("xmp", None)  # these state their own orientation, and a copy in XMP may be stale
    return image


def _eight_bit_key(key: Any, layout: str) -> Any:
    """Scales a PNG's transparent colour to 8 bits. Pillow does that to its samples, but not to this colour."""
    if layout == "RGB;16B":
        return tuple(sample >> 8 for sample in key)
    return key * {"L;2": 85, "L;4": 17}.get(layout, 1)


def _orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):
        return 1  # their readers apply it themselves
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method would decode
        return int(orientation) if orientation in TRANSPOSES else 1
    except Exception:
        return 1  # a viewer ignores garbage


def _for_display(image: Image.Image, orientation: int, cicp: Cicp) -> Image.Image:
    # A plain image on the same pixels: a reader would keep the file, and its EXIF would rotate it again.
    upright = oriented(to_srgb(image, cicp), orientation)
    shown = upright._new(upright.im)
    shown.info = {}
    return shown
