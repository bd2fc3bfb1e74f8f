"""Reads a picture. Its pixels are those that a viewer shows on a white page."""

import hashlib
import io

from PIL import Image, ImageOps

from engine.errors import BadMedia

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


class Picture:
    def __init__(self, source: bytes | Image.Image) -> None:
        try:
            image = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
            self._image = ImageOps.exif_transpose(image).convert("RGBA")
        except Exception as error:
            raise BadMedia("isn't a picture in a format that we read.") from error
        self.size = self._image.size
        content = source if isinstance(source, bytes) else repr(self.size).encode() + self._image.tobytes()
        self.digest = hashlib.sha256(content).hexdigest()
        self.mime_type = Image.MIME.get(image.format or "", "image/png")

    def decode(self) -> Image.Image:
        page = Image.new("RGB", self.size, "white")
        page.paste(self._image, mask=self._image)
        return page
