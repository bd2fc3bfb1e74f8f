import hashlib
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from engine.media import limits
from engine.media.pictures import Picture
from engine.types.errors import BadMedia
from tests.engine.media.mutations import mutated
from tests.media import clip, encoded, picture

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIC", "AVIF"]
PHOTO = picture(48, 32)
WHITE, BLACK = [255] * 3, [0] * 3
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def shown(source):
    read = Picture(source)
    image = read.decode()
    assert (image.mode, image.size, image.info) == ("RGB", read.size, {})
    return np.asarray(image).astype(int)


def distance(pixels, image):
    assert pixels.shape == np.shape(image)
    return np.abs(pixels - np.asarray(image)).mean()


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    for x, pixel in enumerate(pixels):
        image.putpixel((x, 0), pixel)
    return image


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def png(width, height, depth=8, colour=2, line=b"", before=(), after=()):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    chunks = [(b"IHDR", header), *before, (b"IDAT", zlib.compress(b"\0" + line)), *after, (b"IEND", b"")]
    parts = (struct.pack(">I", len(data)) + name + data + zlib.crc32(name + data).to_bytes(4) for name, data in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def profile(space, tags):
    table, data = b"", b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(data), len(content))
        data += content
    header = SRGB[4:8] + b"\2\x10\0\0" + (b"prtrCMYKLab " if space == b"CMYK" else b"mntr" + space + b"XYZ ")
    body = header + SRGB[24:128] + len(tags).to_bytes(4) + table + data
    return (len(body) + 4).to_bytes(4) + body


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [(48, 32), (1, 1), (300, 5)])
def test_every_format_is_read(format, size):
    content = encoded(picture(*size), format)
    read = Picture(content)
    assert (read.size, read.mime_type) == (size, f"image/{format.lower()}")
    assert read.digest == hashlib.sha256(content).hexdigest()
    assert distance(shown(content), picture(*size)) <= (0 if format in ("PNG", "BMP", "TIFF") else 16)


@pytest.mark.parametrize("format, options", [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {})])
@pytest.mark.parametrize("icc", [None, SRGB, SRGB[:200], b"junk"], ids=["none", "srgb", "cut", "junk"])
def test_an_ordinary_picture_is_what_pillow_reads(format, options, icc):
    content = encoded(PHOTO, format, icc_profile=icc, **options)
    assert distance(shown(content), Image.open(io.BytesIO(content)).convert("RGB")) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIC", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_once(format, orientation):
    tagged = PHOTO.copy()
    tagged.info["exif"] = exif(orientation)
    upright = ImageOps.exif_transpose(tagged)
    content = encoded(PHOTO, format, exif=exif(orientation), **({} if format == "TIFF" else {"quality": 95}))
    assert distance(shown(content), upright) < 8
    assert distance(shown(Picture(content).decode()), upright) < 8
    if format != "HEIC":
        assert distance(shown(Image.open(io.BytesIO(content))), upright) < 8


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("garbage", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", exif(6)[:20], exif(0), exif(9)])
def test_garbage_exif_is_ignored(format, garbage):
    assert distance(shown(encoded(PHOTO, format, exif=garbage)), shown(encoded(PHOTO, format))) == 0


def test_an_orientation_out_of_its_place_is_ignored():
    assert shown(png(2, 1, line=bytes(6), after=[(b"eXIf", exif(6)[6:])])).shape == (1, 2, 3)
    assert distance(shown(encoded(PHOTO, "TIFF", tiffinfo={700: b'<x tiff:Orientation="6"/>'})), PHOTO) == 0


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_the_first_of_several_frames_is_shown(format):
    content = encoded(PHOTO, format, save_all=True, append_images=[picture(48, 32, seed=1)])
    assert distance(shown(content), PHOTO) < 12


@pytest.mark.parametrize(
    "image, format",
    [
        (row("RGBA", (0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)), "PNG"),
        (row("RGBA", (0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)), "WEBP"),
        (row("RGBa", (0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)), None),
        (row("LA", (0, 0), (0, 128), (0, 255)), "PNG"),
        (row("La", (0, 0), (0, 128), (0, 255)), None),
        (row("LA", (0, 0), (0, 128), (0, 255)).convert("RGBA").quantize(), "PNG"),
        (row("LA", (0, 0), (0, 128), (0, 255)).convert("RGBA").quantize().convert("PA"), "TIFF"),
    ],
)
def test_black_on_transparent_lies_on_white(image, format):
    for source in [image, encoded(image, format)] if format else [image]:
        assert shown(source).tolist() == [[WHITE, [127] * 3, BLACK]]


@pytest.mark.parametrize("format", ["HEIC", "AVIF", "GIF"])
def test_a_transparent_picture_is_white(format):
    assert shown(encoded(Image.new("RGBA", (16, 16)), format)).min() >= 254


@pytest.mark.parametrize(
    "depth, colour, line, key, other",
    [
        (1, 0, b"\x40", b"\0\0", 255),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x12", b"\0\1", 34),
        (8, 0, b"\1\2", b"\0\1", 2),
        (16, 0, b"\1\0\1\1", b"\1\0", 1),
        (8, 2, b"\1\1\1\2\2\2", b"\0\1" * 3, 2),
        (16, 2, b"\1\2" * 3 + b"\2\2" * 3, b"\1\2" * 3, 2),
    ],
)
def test_a_colour_key_is_transparent_at_every_depth(depth, colour, line, key, other):
    assert shown(png(2, 1, depth, colour, line, before=[(b"tRNS", key)])).tolist() == [[WHITE, [other] * 3]]


@pytest.mark.parametrize(
    "mode, samples, format",
    [
        ("L", (0, 102, 255), "PNG"),
        ("I;16", (0, 26214, 65535), "PNG"),
        ("I;16", (0, 26214, 65535), "TIFF"),
        ("I;16B", (0, 26214, 65535), "TIFF"),
        ("I", (0, 102, 255), "TIFF"),
        ("I", (0, 26214, 65535), "TIFF"),
        ("I", (0, 400_000, 1_000_000), "TIFF"),
        ("I", (-400, 0, 600), "TIFF"),
        ("F", (0, 0.4, 1), "TIFF"),
        ("F", (-0.02, 0.4, 1.03), "TIFF"),
        ("F", (0, 102, 255), "TIFF"),
        ("F", (float("nan"), 0.4, float("inf")), "TIFF"),
    ],
)
def test_deep_greys_are_scaled(mode, samples, format):
    for source in (row(mode, *samples), encoded(row(mode, *samples), format)):
        assert shown(source).tolist() == [[BLACK, [102] * 3, WHITE]]


def test_a_deep_tiff_may_call_zero_white():
    assert shown(encoded(row("I;16", 0, 65535), "TIFF", tiffinfo={262: 0})).tolist() == [[WHITE, BLACK]]


@pytest.mark.parametrize("mode, format", [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "JPEG"), ("LAB", "TIFF")])
def test_other_colour_modes_keep_their_colours(mode, format):
    image = PHOTO.convert(mode)
    assert distance(shown(image), PHOTO) < 2
    assert distance(shown(encoded(image, format)), PHOTO) < 12


def test_one_bit_is_black_and_white():
    assert shown(encoded(row("1", 0, 1))).tolist() == [[BLACK, WHITE]]


def test_a_colour_profile_is_applied_before_the_page_shows_through():
    swapped = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert distance(shown(encoded(PHOTO, icc_profile=swapped)), np.asarray(PHOTO)[..., ::-1]) < 0.5
    content = encoded(row("RGBA", (255, 0, 0, 255), (255, 0, 0, 0)), icc_profile=swapped)
    assert shown(content).tolist() == [[[0, 0, 255], WHITE]]


def test_a_grey_profile_is_applied_to_grey_alone():
    linear = profile(b"GRAY", {b"kTRC": b"curv" + bytes(8)})
    assert distance(shown(encoded(row("L", 128), icc_profile=linear)), [[[188] * 3]]) <= 1
    assert distance(shown(encoded(PHOTO, icc_profile=linear)), PHOTO) == 0


def test_a_printers_profile_is_applied():
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = bytes([255, 128, 128] + [0, 128, 128] * 15)  # any ink is black
    inks = profile(b"CMYK", {b"A2B0": b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3})
    content = encoded(row("CMYK", (0, 0, 0, 0), (255, 0, 0, 0)), "TIFF", icc_profile=inks)
    assert distance(shown(content), [[WHITE, BLACK]]) < 3


def test_a_callers_image_is_neither_changed_nor_shared():
    image = PHOTO.copy()
    image.info["note"] = "kept"
    read = Picture(image)
    assert image.info == {"note": "kept"}
    read.decode().paste("blue", (0, 0, 48, 32))
    assert read.decode().tobytes() == image.tobytes() == PHOTO.tobytes()


def test_an_images_digest_is_of_what_is_seen():
    assert Picture(Image.new("RGBA", (2, 3))).digest == Picture(Image.new("L", (2, 3), 255)).digest
    assert len({Picture(image).digest for image in (row("L", 0, 0), row("L", 0, 1), Image.new("L", (1, 2)))}) == 3


def test_other_formats_are_refused():
    others = [encoded(PHOTO, format) for format in ("EPS", "PPM", "ICO", "TGA", "PCX")]
    for content in [b"", b"<svg/>", b"BMW is a make of car", clip(1), *others]:
        with pytest.raises(BadMedia, match="isn't a picture in a format"):
            Picture(content)


@pytest.mark.parametrize("format", FORMATS)
def test_a_picture_cut_short_is_refused(format):
    content = encoded(picture(96, 64), format)
    with pytest.raises(BadMedia, match="cut short"):
        Picture(content[: len(content) * 4 // 5]).decode()


@pytest.mark.filterwarnings("error")
def test_limits_are_checked_on_the_header_alone(monkeypatch):
    assert Picture(png(12_000, 9_000)).size == (12_000, 9_000)
    for width, height in [(20_000, 20_000), (1, 70_000)]:
        with pytest.raises(BadMedia, match=f"is {width} by {height} pixels; the limit is 128,000,000"):
            Picture(png(width, height))
    with pytest.raises(BadMedia, match="has no pixels"):
        Picture(Image.new("RGB", (0, 3)))
    monkeypatch.setattr(limits, "MAX_PICTURE_BYTES", 50)
    with pytest.raises(BadMedia, match="larger than the limit of 50 bytes"):
        Picture(encoded(PHOTO))


def test_a_jpeg_of_endless_scans_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICTURE_PIXELS", 48 * 32)
    content = encoded(PHOTO, "JPEG", progressive=True)
    Picture(content)
    with pytest.raises(BadMedia, match="too many scans"):
        Picture(content[:-2] + content[content.rindex(b"\xff\xda") : -2] * 100 + content[-2:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_mutated_file_is_read_or_refused(format, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICTURE_PIXELS", 100_000)
    monkeypatch.setattr(limits, "MAX_GIF_OR_TIFF_PIXELS", 100_000)
    refused = 0
    for content in mutated(encoded(PHOTO, format, exif=exif(6), icc_profile=SRGB), 60):
        try:
            shown(content)
        except BadMedia:
            refused += 1
    assert 0 < refused < 60


def test_importing_loads_no_decoder_and_changes_no_setting():
    script = """
import sys
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
import engine.media.clips, engine.media.pictures, engine.media.urls
assert not {"av", "pillow_heif", "torch", "django", "msgspec", "http.client"} & set(sys.modules)
assert Image.MAX_IMAGE_PIXELS == limit and not Image.OPEN
"""
    subprocess.run([sys.executable, "-c", script], check=True)
