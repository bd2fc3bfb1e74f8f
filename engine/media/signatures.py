"""Tells a file's type from its first bytes. It imports no decoder, so a process that only stores media loads none."""

import re

from engine.types.errors import BadMedia

NO_PICTURE = "isn't a picture in a format that we read (JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or AVIF)."
NO_CLIP = "isn't a clip in a format that we read (MP4, MOV, WebM, Matroska or GIF)."

# In each table, the first match counts.
PICTURES = {
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/webp": rb"RIFF....WEBP",
    "image/gif": rb"GIF8[79]a",
    "image/bmp": rb"BM.{13}\0\0\0",
    "image/tiff": rb"II[*+]\0|MM\0[*+]",
    "image/avif": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
    "image/heic": rb"....ftyp(he[iv][cxms]|m[is]f1)",
}
CLIPS = {
    "video/quicktime": rb"....(ftypqt  |moov|mdat|wide|free|skip)",
    "video/mp4": rb"....ftyp",
    "video/webm": rb"\x1a\x45\xdf\xa3.{,64}webm",
    "video/x-matroska": rb"\x1a\x45\xdf\xa3",
    "image/gif": rb"GIF8[79]a",
}


def picture_type(content: bytes) -> str | None:
    """Returns the MIME type of a picture in a format that we read, or None."""
    return _first_match(PICTURES, content)


def media_type(content: bytes, modality: str) -> str:
    """Returns the MIME type of an "image" or a "video". Raises `BadMedia` unless it begins as one that we read."""
    picture = picture_type(content)
    if modality == "image":
        if picture is None:
            raise BadMedia(NO_PICTURE)
        return picture
    if picture not in (None, "image/gif"):  # HEIC and AVIF begin as MP4 does
        raise BadMedia("is a picture, not a clip. Send it as an image.")
    if (clip := _first_match(CLIPS, content)) is None:
        raise BadMedia(NO_CLIP)
    return clip


def _first_match(signatures: dict[str, bytes], content: bytes) -> str | None:
    return next((name for name, start in signatures.items() if re.match(start, content, re.DOTALL)), None)
