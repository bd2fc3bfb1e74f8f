"""Keeps a clip that came as a list of pictures in one file, a multipart stream such as network cameras send."""

import re
from collections.abc import Sequence

from engine.media.limits import MAX_LISTED_FRAMES
from engine.media.signatures import picture_type
from engine.types.errors import BadMedia

HEAD = b"--frame\r\nContent-Length: %b\r\nContent-Type: %b\r\n\r\n"
ANY_HEAD = re.compile(HEAD % (rb"(\d{1,10})", rb"image/\w+"))


def join_frames(frames: Sequence[bytes]) -> bytes:
    """Returns the file for these pictures' bytes. Raises `BadMedia` if one is no picture."""
    pieces = []
    for number, frame in enumerate(frames, 1):
        if (mime_type := picture_type(frame)) is None:
            raise BadMedia(f"is a list of frames, and frame {number} isn't a picture in a format that we read.")
        pieces += [HEAD % (b"%d" % len(frame), mime_type.encode()), frame, b"\r\n"]
    return b"".join(pieces)


def split_frames(content: bytes) -> list[bytes]:
    """Returns the pictures that `join_frames` was given. Raises `BadMedia` for any other file."""
    frames: list[bytes] = []
    start = 0
    while len(frames) < MAX_LISTED_FRAMES and (head := ANY_HEAD.match(content, start)):
        frames.append(content[head.end() : head.end() + int(head[1])])
        start = head.end() + int(head[1]) + 2
    if start != len(content):
        raise BadMedia(f"is a list of frames that is damaged, or longer than {MAX_LISTED_FRAMES:,}.")
    return frames
