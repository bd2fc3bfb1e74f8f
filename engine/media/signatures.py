"""Tells a file's type from its first bytes. It imports no decoder, so a process that only stores media loads none."""

import re

from engine.types.errors import BadMedia

NO_PICTURE = "isn't a picture in a format that we read (JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or AVIF)."
NO_CLIP = "isn't a clip in a format that we read (MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, WMV, Ogg, MXF or GIF)."
FRAME_LIST = "video/jpeg"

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
    "video/x-msvideo": rb"RIFF....AVI ",
    "video/mpeg": rb"\0\0\x01\xba",
    "video/mpv": rb"\0\0\x01\xb3",
    "video/x-flv": rb"FLV\x01",
    "video/x-ms-asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "video/ogg": rb"OggS",
    "application/mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02",
    "video/dv": rb"\x1f\x07\0[\x3f\xbf]",
    "video/x-yuv4mpeg": rb"YUV4MPEG2 ",
    "video/h265": rb"\0?\0\0\x01[\x40\x46]\x01",
    "video/h264": rb"\0?\0\0\x01[\x06\x09\x27\x47\x67]",
    FRAME_LIST: rb"--frame\r\nContent-Length: ",
    # Packets of 188 bytes, or of 192 from a camcorder. A recording may begin in the middle of one.
    "video/mp2t": rb".{,191}?\x47((.{187}\x47){3}|(.{191}\x47){3})",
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
