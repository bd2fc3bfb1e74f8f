"""Finds the colour code points (CICP, of ITU-T H.273) that a picture states. Pillow skips a PNG's and an AVIF's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

UNSPECIFIED = 2
PROFILE_TAG = re.compile(rb"cicp\0\0\0\0(..)", re.DOTALL)
MAX_BOXES = 2**16  # the most that are read of one list; a phone's picture has dozens


class Cicp(NamedTuple):
    """A picture's colour primaries and transfer curve, as ITU-T H.273 numbers them."""

    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED
    full_range: bool = True  # of the decoded RGB samples


def read_cicp(image: Image.Image, content: bytes = b"") -> Cicp:
    """Returns an image's code points, from its file's bytes if they are given, or else from what Pillow kept."""
    stated = Cicp()
    if content and image.format == "PNG":
        stated = _of_png(content)
    elif content and image.format in ("HEIF", "AVIF"):
        stated = _of_heif(memoryview(content))  # pillow_heif leaves them out when there is a profile too
    elif nclx := image.info.get("nclx_profile"):
        stated = Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    profile = image.info.get("icc_profile")
    if stated.transfer == UNSPECIFIED and isinstance(profile, bytes) and (tag := PROFILE_TAG.search(profile)):
        return Cicp(tag[1][0], tag[1][1])
    return stated


def _of_png(content: bytes) -> Cicp:
    start = 8
    while (kind := content[start + 4 : start + 8]) not in (b"IDAT", b""):
        length = int.from_bytes(content[start : start + 4])
        if kind == b"cICP" and length == 4:
            primaries, transfer, _, full_range = content[start + 8 : start + 12]
            return Cicp(primaries, transfer, bool(full_range))
        start += length + 12
    return Cicp()


def _of_heif(content: memoryview) -> Cicp:
    """Returns the code points of the primary item, or else of its first tile.

    Other items, such as a gain map's HDR rendition, state their own.
    """
    meta = _box(content, b"meta")[4:]
    primary, groups = int.from_bytes(_box(meta, b"pitm")[4:]), _box(meta, b"iprp")
    properties = dict(enumerate(_boxes(_box(groups, b"ipco")), 1))
    associations = dict(_associations(_box(groups, b"ipma")))
    for item in (primary, _first_tile(_box(meta, b"iref"), primary)):
        for kind, body in (properties[index] for index in associations.get(item, ()) if index in properties):
            if kind == b"colr" and body[:4] == b"nclx":
                return Cicp(int.from_bytes(body[4:6]), int.from_bytes(body[6:8]))  # the decoder widens the range
    return Cicp()


def _associations(ipma: memoryview) -> Iterator[tuple[int, list[int]]]:
    """Yields each item's id, with the indices of its properties."""
    id_bytes, index_bytes = _id_bytes(ipma), 1 + int.from_bytes(ipma[3:4]) % 2
    essential, start = 1 << (8 * index_bytes - 1), 8
    for _ in range(min(int.from_bytes(ipma[4:8]), MAX_BOXES)):
        first = start + id_bytes + 1
        item, count = int.from_bytes(ipma[start : first - 1]), int.from_bytes(ipma[first - 1 : first])
        start = first + count * index_bytes
        yield item, [int.from_bytes(ipma[i : i + index_bytes]) % essential for i in range(first, start, index_bytes)]


def _first_tile(iref: memoryview, item: int) -> int:
    """Returns the id of an item's first tile, or its own if it isn't made of tiles."""
    width = _id_bytes(iref)
    for kind, body in _boxes(iref[4:]):
        if kind == b"dimg" and int.from_bytes(body[:width]) == item:
            return int.from_bytes(body[width + 2 : 2 * width + 2])
    return item


def _id_bytes(box: memoryview) -> int:
    return 4 if int.from_bytes(box[:1]) else 2  # by its version


def _box(content: memoryview, wanted: bytes) -> memoryview:
    """Returns the body of the first box of a kind, which is empty if there is none."""
    return next((body for kind, body in _boxes(content) if kind == wanted), content[:0])


def _boxes(content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the kind and the body of each ISO media box in a list."""
    for _ in range(MAX_BOXES):
        size, header = int.from_bytes(content[:4]) or len(content), 8
        if size == 1:
            size, header = int.from_bytes(content[8:16]), 16
        if size < header:
            return
        yield bytes(content[4:8]), content[header:size]
        content = content[size:]
