"""Stills in HDR or with wide primaries get the colours that a clip of the same light gets."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from engine.media.clips import Clip
from tests.engine.media.test_pictures import PHOTO, SRGB, distance, png, profile, shown
from tests.media import encoded

FILES = Path(__file__).parent / "files"
SDR, PQ, HLG = 13, 16, 18
BT709, BT2020, P3 = 1, 9, 12
FROM_BT709 = {  # of linear light, as published
    BT709: np.eye(3),
    BT2020: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
    P3: np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
}
LIGHT = np.array([[1, 1, 1], [0.18, 0.18, 0.18], [0.5, 0.1, 0.1], [0.1, 0.4, 0.2]])  # 1 is paper white
TONE_MAPPED = [[226] * 3, [125] * 3, [191, 98, 98], [98, 174, 130]]
IN_SRGB = [[255] * 3, [118] * 3, [188, 89, 89], [89, 170, 124]]


def signal(primaries, transfer):
    """Returns `LIGHT` encoded from 0 to 1, as four squares of 16 pixels."""
    light = LIGHT @ FROM_BT709[primaries].T
    if transfer == PQ:
        power = (light * 203 / 10_000) ** (2610 / 16384)
        coded = ((3424 + 77_216 * power) / (4096 + 76_544 * power)) ** (2523 / 32)
    elif transfer == HLG:
        scene = light * 0.203 / (0.203 * LIGHT @ [0.2126, 0.7152, 0.0722])[:, None] ** (1 / 6)
        coded = np.where(scene <= 1 / 12, (3 * scene) ** 0.5, 0.17883 * np.log(abs(12 * scene - 0.28467)) + 0.55991)
    else:
        coded = 1.055 * light ** (1 / 2.4) - 0.055
    return np.tile(coded.clip(0, 1).repeat(16, 0), (16, 1, 1))


def deep(values):
    return (values * 65535).round().astype(np.uint16)


def eight_bit(primaries, transfer):
    return Image.fromarray((signal(primaries, transfer) * 255).round().astype(np.uint8))


def squares(pixels):
    return np.asarray(pixels)[8, 8::16].astype(int)


def assert_colours(pixels, transfer):
    """Asserts that the squares have the expected colours, within what rounding to 8 bits allows.

    One level of PQ is 4% of the light, which a weak channel shows most.
    """
    errors = np.abs(squares(pixels) - (IN_SRGB if transfer == SDR else TONE_MAPPED))
    assert errors.mean() < 4 and errors.max() <= (16 if transfer == PQ else 6), squares(pixels)


def heic(primaries, transfer, *, bits=10, **options):
    mode, samples = (
        ("RGB", eight_bit(primaries, transfer)) if bits == 8 else ("RGB;16", deep(signal(primaries, transfer)))
    )
    tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    file = io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pillow_heif.options, "SAVE_HDR_TO_12_BIT", bits == 12)
        pillow_heif.encode(mode, (64, 16), samples.tobytes(), file, quality=100, **tags, **options)
    assert pillow_heif.open_heif(file).info["bit_depth"] == bits
    return file.getvalue()


def by_ffmpeg(primaries, transfer, format, codec):
    """Encodes the squares with FFmpeg, in 10 bits of the narrow range."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, 1, {"crf": "1"}, width=64, height=16, pix_fmt="yuv420p10le")
        context = stream.codec_context
        context.color_primaries, context.color_trc, context.colorspace, context.color_range = primaries, transfer, 1, 1
        frame = av.VideoFrame.from_ndarray(deep(signal(primaries, transfer)), "rgb48le")
        frame = frame.reformat(format="yuv420p10le", dst_colorspace="ITU709", dst_color_range="MPEG")
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def avif(primaries, transfer):
    with ThreadPoolExecutor(1) as thread:  # as root, this encoder gives its caller's thread real-time priority
        return thread.submit(by_ffmpeg, primaries, transfer, "avif", "libsvtav1").result()


def tagged_png(primaries, transfer, *, full_range=True):
    values = signal(primaries, transfer)[0]
    line = deep(values if full_range else (16 + 219 * values) / 256).astype(">u2").tobytes()
    chunk = (b"cICP", bytes([primaries, transfer, 0, full_range]))
    return png(64, 16, 16, line=b"\0".join([line] * 16), before=[chunk])


STILLS = {
    "HEIC of 8 bits": lambda *tags: heic(*tags, bits=8),
    "HEIC of 10 bits": heic,
    "HEIC of 12 bits": lambda *tags: heic(*tags, bits=12),
    "AVIF": avif,
    "PNG": tagged_png,
    "PNG of the narrow range": lambda *tags: tagged_png(*tags, full_range=False),
}
SPACES = [(BT2020, PQ), (BT2020, HLG), (P3, PQ), (P3, HLG), (BT709, PQ), (P3, SDR), (BT2020, SDR)]


def test_a_phones_still_has_the_colours_of_its_clip():
    frame = next(Clip((FILES / "pq.mp4").read_bytes()).frames([0]))
    content = (FILES / "pq.heic").read_bytes()
    for source in (content, pillow_heif.HeifImageFile(io.BytesIO(content))):
        white, *_, red = squares(shown(source))
        assert white == pytest.approx(squares(frame)[0], abs=3)
        assert red[0] == pytest.approx(squares(frame)[3, 0], abs=3) and max(red[1:]) < 30


@pytest.mark.parametrize("kind", [*STILLS, "clip"])
@pytest.mark.parametrize(("primaries", "transfer"), SPACES)
def test_the_same_light_has_the_same_colours_however_it_is_stored(kind, primaries, transfer):
    if kind == "clip":
        pixels = next(Clip(by_ffmpeg(primaries, transfer, "mp4", "libx264")).frames([0]))
    else:
        pixels = shown(STILLS[kind](primaries, transfer))
    assert_colours(pixels, transfer)


def test_hdr_outranks_a_profile_and_a_profile_outranks_wide_primaries():
    def with_both(primaries, transfer):
        content = encoded(eight_bit(primaries, transfer), "AVIF", icc_profile=SRGB, quality=100)
        start = content.index(b"nclx") + 4
        return content[:start] + struct.pack(">HH", primaries, transfer) + content[start + 4 :]

    assert_colours(shown(with_both(BT2020, PQ)), PQ)
    assert distance(shown(with_both(P3, SDR)), eight_bit(P3, SDR)) < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "AVIF"])
def test_a_profile_can_state_hdr(format):
    stating = profile(b"RGB ", {b"cicp": b"cicp" + bytes(4) + bytes([BT2020, PQ, 0, 1])})
    content = encoded(
        eight_bit(BT2020, PQ), format, icc_profile=stating, **({} if format == "TIFF" else {"quality": 100})
    )
    assert_colours(shown(content), PQ)


def test_grey_and_transparent_hdr_are_mapped_before_the_page_shows_through():
    tag, white = [(b"cICP", bytes([BT2020, PQ, 0, 1]))], 38_055
    assert distance(shown(png(1, 1, 16, 0, struct.pack(">H", white), tag)), [[[226] * 3]]) < 2
    line = struct.pack(">8H", *[white] * 3, 65535, *[white] * 3, 0)
    assert distance(shown(png(2, 1, 16, 6, line, tag)), [[[226] * 3, [255] * 3]]) < 2


@pytest.mark.parametrize("on_tiles_alone", [False, True])
def test_a_picture_of_tiles_is_mapped(on_tiles_alone):
    content = heic(BT2020, PQ, tile_size=32)
    assert b"grid" in content
    if on_tiles_alone:
        content = _without_colours_on_the_primary_item(content)
    assert_colours(shown(content), PQ)


def _without_colours_on_the_primary_item(content):
    """Points the primary item's association with its colour property at no property."""
    primary, start = content[content.index(b"pitm") + 8 :][:2], content.index(b"ipco") + 4
    index = 1
    while content[start + 4 : start + 8] != b"colr":
        index, start = index + 1, start + int.from_bytes(content[start : start + 4])
    start = content.index(b"ipma") + 12
    while content[start : start + 2] != primary:
        start += 3 + content[start + 2]
    own = slice(start + 3, start + 3 + content[start + 2])
    return content[: own.start] + bytes(0 if one % 128 == index else one for one in content[own]) + content[own.stop :]


def test_hdr_in_another_item_leaves_the_picture_alone():
    """A picture with a gain map is like this: it is SDR itself, beside an HDR item."""
    both, file = pillow_heif.open_heif(io.BytesIO(heic(BT2020, PQ))), io.BytesIO()
    both.add_from_pillow(PHOTO)
    both.save(file, primary_index=1, quality=100)
    assert b"nclx\0\x09\0\x10" in file.getvalue()
    assert distance(shown(file.getvalue()), pillow_heif.HeifImageFile(file)) == 0


@pytest.mark.parametrize("kind", STILLS)
@pytest.mark.parametrize("transfer", [1, SDR])
def test_ordinary_colours_are_left_as_they_are_decoded(kind, transfer):
    content = STILLS[kind](BT709, transfer)
    decoded = (pillow_heif.HeifImageFile if "HEIC" in kind else Image.open)(io.BytesIO(content))
    assert distance(shown(content), decoded) == 0
