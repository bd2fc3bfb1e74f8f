"""Gets the bytes that a URL stands for. Only data: and http(s): are read, and any fault is a `BadMedia`."""

import base64
import binascii
import re
from urllib.parse import unquote_to_bytes

from engine.media.fetch_rule import FetchRule
from engine.media.frame_lists import join_frames
from engine.media.limits import MAX_LISTED_FRAMES, check_bytes
from engine.media.signatures import FRAME_LIST, picture_type
from engine.types.errors import BadMedia

URL_SAFE = bytes.maketrans(b"-_", b"+/")
WHITESPACE = b" \t\r\n\f\v"
BARE_BASE64 = re.compile(r"[\w+/=\r\n-]{40,}", re.ASCII)
CHUNK_BYTES = 2**20
PUBLIC_ONLY = FetchRule()


def read_url(url: str, rule: FetchRule = PUBLIC_ONLY) -> bytes:
    """Returns the bytes of a data URL, or downloads those of an http(s) URL within the rule's limits."""
    url = url.strip()
    start = url[:256].lower()
    if start.startswith("data:"):
        return _read_data(url, rule.max_bytes)
    if start.startswith(("http://", "https://")):
        from engine.media.download import download

        return download(url, rule)
    if BARE_BASE64.fullmatch(start):
        raise BadMedia('looks like bare base64. Put its type before it, as in "data:image/jpeg;base64,".')
    raise BadMedia("must be a data:, http:// or https:// URL.")


def _read_data(url: str, max_bytes: int) -> bytes:
    """Decodes a data URL. Its stated type is often wrong, so it counts only where it announces a list of frames."""
    head, comma, text = url.partition(",")
    if not comma:
        raise BadMedia('is a data URL without a comma. It must begin as "data:image/jpeg;base64," does.')
    check_bytes(len(text) // 5, max_bytes)  # no encoding is more wasteful than percent-encoded base64
    content = _unquoted(text.encode(errors="replace"))
    if re.search(r"\bbase64\s*(;|$)", head, re.IGNORECASE):
        is_list = head.lower().startswith(f"data:{FRAME_LIST};")
        content = _read_frames(content, max_bytes) if is_list else _from_base64(content, max_bytes)
    elif text.isascii() and BARE_BASE64.fullmatch(text):
        raise BadMedia('is a data URL that seems to hold base64. Put ";base64" before the comma.')
    check_bytes(len(content), max_bytes)
    if not content:
        raise BadMedia("is a data URL with nothing in it.")
    return content


def _read_frames(text: bytes, max_bytes: int) -> bytes:
    """Decodes vLLM's form of a clip, which is pictures in base64 with commas between them, to one file."""
    if text.count(b",") >= MAX_LISTED_FRAMES:
        raise BadMedia(f"has more frames than the limit of {MAX_LISTED_FRAMES:,}.")
    frames = [_from_base64(frame, max_bytes) for frame in text.rstrip(b",").split(b",")]
    return frames[0] if len(frames) == 1 and not picture_type(frames[0]) else join_frames(frames)


def _from_base64(text: bytes, max_bytes: int) -> bytes:
    digits = text.translate(URL_SAFE, WHITESPACE).rstrip(b"=")
    check_bytes(len(digits) * 3 // 4, max_bytes)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        raise BadMedia("is a data URL whose base64 is broken.") from error


def _unquoted(text: bytes) -> bytes:
    """Undoes percent-encoding a chunk at a time, since `unquote_to_bytes` makes an object of every escape."""
    chunks, start = [], 0
    while start < len(text):
        stop = text.find(b"%", start + CHUNK_BYTES)
        stop = len(text) if stop < 0 else stop
        chunks.append(unquote_to_bytes(text[start:stop]))
        start = stop
    return b"".join(chunks)
