import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from engine.media import limits
from engine.media.clips import Clip
from engine.types.errors import BadMedia
from tests.engine.media.mutations import mutated
from tests.media import clip, encoded, filmed, picture

IMAGES = [picture(64, 48, seed) for seed in range(3)]
PAN = [picture(128, 48).crop((left, 0, left + 64, 48)) for left in range(40)]  # motion that encoders predict
OPEN_GOP = {"x264-params": "keyint=8:scenecut=0:open-gop=1:bframes=3:b-adapt=0"}
KINDS = {
    "h264": {"g": 8, "bf": 3},
    "open gop": OPEN_GOP,
    "fragmented": {"g": 8, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "mov": {"format": "mov", "g": 8},
    "matroska": {"format": "matroska", **OPEN_GOP},
    "hevc": {"codec": "libx265", "x265-params": "keyint=8:log-level=none:pools=none"},
    "mpeg4": {"codec": "mpeg4", "g": 8, "bf": 2},
    "vp8": {"format": "webm", "g": 8},
    "vp9": {"format": "webm", "codec": "libvpx-vp9", "g": 8, "cpu-used": 8},
    "live": {"format": "webm", "g": 8, "muxer": {"live": "1"}},
}


def plainly_decoded(content):
    with av.open(io.BytesIO(content)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def assert_plain(content, *samplings):
    expected, read = plainly_decoded(content), Clip(content)
    assert read.frame_count == len(expected)
    for indices in (range(len(expected)), *samplings):
        for index, image in zip(indices, read.frames(indices), strict=True):
            assert (image.mode, image.size) == ("RGB", read.size)
            assert np.array_equal(image, expected[index]), index


def distance(image, other):
    assert image.size == other.size
    return np.abs(np.asarray(image, int) - np.asarray(other)).mean()


def remuxed(contents, format, edit=lambda packets: packets):
    """Joins clips of one rate without decoding them."""
    file, packets, start = io.BytesIO(), [], 0
    with av.open(file, "w", format=format) as output:
        sources = [av.open(io.BytesIO(content)) for content in contents]
        stream = output.add_stream_from_template(sources[0].streams.video[0])
        for source in sources:
            added = [packet for packet in source.demux(video=0) if packet.size]
            for packet in added:
                packet.pts, packet.dts, packet.stream = packet.pts + start, packet.dts + start, stream
            start += sum(packet.duration for packet in added)
            packets += added
        output.mux(edit(packets))
    return file.getvalue()


def setting(**values):
    return lambda stream: [setattr(stream.codec_context, name, value) for name, value in values.items()]


@pytest.mark.parametrize("format", ["mp4", "webm"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_shortest_clips_are_read(format, count):
    content = clip(count, fps=10, format=format)
    read = Clip(content)
    assert (read.size, read.frame_count, read.fps, read.duration) == ((64, 48), count, 10, count / 10)
    assert (read.mime_type, read.digest) == (f"video/{format}", hashlib.sha256(content).hexdigest())
    assert_plain(content, [count - 1] * 4, [])


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_frames_are_those_of_a_plain_decode(kind):
    assert_plain(filmed(PAN, **KINDS[kind]), [0, 0, 7, 8, 23, 39, 39], [6, 15, 31], [9, 10, 30], [22], [16, 24])


def test_av1_is_read(monkeypatch):
    monkeypatch.setenv("SVT_LOG", "0")
    images = [image.resize((64, 64)) for image in PAN[:12]]
    # As root, this encoder gives its caller's thread real-time priority, and later tests' processes would inherit it.
    with ThreadPoolExecutor(1) as thread:
        assert_plain(thread.submit(filmed, images, codec="libsvtav1", g=4, preset=12).result(), [2, 9])


@pytest.mark.parametrize("format", ["mp4", "webm"])
@pytest.mark.parametrize("rate", [Fraction(30000, 1001), 24, Fraction(1, 2)])
def test_a_constant_rate_gives_exact_times(format, rate):
    read = Clip(filmed(PAN[:9], rate, format))
    assert (read.fps, read.duration) == (float(rate), 9 / float(rate))
    assert [read.seconds(index) for index in range(9)] == [index / float(rate) for index in range(9)]


@pytest.mark.parametrize("format", ["mp4", "webm"])
def test_a_variable_rate_gives_real_times(format):
    read = Clip(filmed(PAN[:5], 10, format, ticks=[0, 1, 2, 30, 31], bf=0))
    assert [read.seconds(index) for index in range(5)] == pytest.approx([0, 0.1, 0.2, 3, 3.1])
    assert (read.duration, read.fps) == pytest.approx((3.2, 5 / 3.2))


@pytest.mark.parametrize("ticks", [[0], [0, 33, 67, 100], [7, 38, 77, 104, 144, 172]])
def test_a_browsers_recording_gets_a_sane_rate(ticks):
    content = filmed(PAN[: len(ticks)], 1000, "webm", ticks=ticks, muxer={"live": "1"})  # states no rate or length
    read = Clip(content)
    assert 25 <= read.fps <= 31
    assert read.seconds(len(ticks) - 1) == pytest.approx((ticks[-1] - ticks[0]) / 1000)
    assert_plain(content)


def test_frames_that_share_a_time_are_told_apart():
    def stall(packets):
        packets[2].pts = packets[2].dts = packets[1].pts
        return packets

    assert_plain(remuxed([clip(5, format="webm")], "webm", stall), [2], [1, 3])


def test_frames_that_an_edit_list_drops_are_not_counted():
    content = filmed(PAN[:20], ticks=range(-5, 15), g=8)
    read = Clip(content)
    assert (read.frame_count, read.fps, read.seconds(0)) == (15, 10, 0)
    assert_plain(content, [1, 14])


@pytest.mark.parametrize("cut", [3, 5])
def test_frames_that_depend_on_what_was_cut_off_are_not_counted(cut):
    content = remuxed([filmed(PAN, **OPEN_GOP)], "matroska", lambda packets: packets[cut:])
    assert Clip(content).frame_count == 32
    assert_plain(content, [0, 20])


def test_hidden_vp8_frames_are_not_counted():
    def hide(packets):
        first, *rest = bytes(packets[2])
        packets[2].update(bytes([first & ~0x10, *rest]))
        return packets

    content = remuxed([clip(5, format="webm")], "webm", hide)
    assert Clip(content).frame_count == 4
    assert_plain(content, [2])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_clip_is_turned_upright(degrees, mirrored):
    read = Clip(filmed(IMAGES, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)))
    upright = IMAGES[2].rotate(degrees, expand=True)
    assert read.size == upright.size
    assert distance(next(read.frames([2])), ImageOps.mirror(upright) if mirrored else upright) < 10


def test_wide_pixels_are_made_square():
    read = Clip(filmed(IMAGES, prepare=setting(sample_aspect_ratio=Fraction(3, 2))))
    assert read.size == (96, 48)
    assert distance(next(read.frames([1])), IMAGES[1].resize((96, 48))) < 10


def flat(yuv, **tags):
    """Returns the colour in which a clip of these samples and tags is shown."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0"}, width=16, height=16, pix_fmt="yuv444p")
        setting(**tags)(stream)
        frame = av.VideoFrame.from_ndarray(np.tile(np.uint8(yuv)[:, None, None], (1, 16, 16)), "yuv444p")
        container.mux(stream.encode(frame) + stream.encode())
    return next(Clip(file.getvalue()).frames([0])).getpixel((8, 8))


@pytest.mark.parametrize(
    "yuv, tags",
    [
        ((100, 99, 192), {}),
        ((100, 99, 192), {"colorspace": 3}),
        ((88, 107, 191), {"colorspace": 1}),
        ((84, 104, 200), {"colorspace": 1, "color_range": 2}),
    ],
)
def test_colour_tags_are_honoured(yuv, tags):
    assert flat(yuv, **tags) == pytest.approx((198, 56, 40), abs=3)


@pytest.mark.parametrize("curve, grey, white", [(16, 99, 143), (18, 99, 180)], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped(curve, grey, white):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": curve}
    shown = [flat((luma, 128, 128), **tags)[0] for luma in (16, grey, white, white + 30)]
    assert shown[:3] == pytest.approx([0, 108, 226], abs=3)  # 0, 26 and 203 nits
    assert 235 < shown[3] < 255
    red, green, blue = flat((90, 120, 145), **tags)
    assert red > 125 and green < 90 and blue < 85


def test_a_change_of_size_is_fitted_to_the_first():
    sizes = [(64, 48), (128, 96), (24, 48)]
    read = Clip(remuxed([filmed([IMAGES[0].resize(size)] * 2, format="webm") for size in sizes], "webm"))
    first, larger, narrow = read.frames([0, 3, 5])
    assert distance(first, IMAGES[0]) < 10 and distance(larger, IMAGES[0]) < 10
    assert distance(narrow, ImageOps.pad(IMAGES[0].resize((24, 48)), (64, 48))) < 10


def test_new_settings_in_a_skipped_packet_still_count():
    first, second = clip(2, bf=0), filmed(PAN[:8], bf=0, g=4, coder="cavlc")

    def announce(packets):
        with av.open(io.BytesIO(second)) as container:
            settings = container.streams.video[0].codec_context.extradata
        side = av.packet.PacketSideData(av.packet.packet_sidedata_type_from_literal("new_extradata"), len(settings))
        side.update(settings)
        packets[2].set_sidedata(side)
        return packets

    assert_plain(remuxed([first, second], "mp4", announce), [0, 8])


def test_an_animated_gif_is_a_clip():
    images = [Image.new("RGBA", (8, 8)), *(Image.new("RGBA", (8, 8), colour) for colour in ("red", "blue"))]
    read = Clip(encoded(images[0], "GIF", save_all=True, append_images=images[1:], duration=[100, 500, 200], loop=0))
    assert (read.frame_count, read.seconds(2), read.duration) == pytest.approx((3, 0.6, 0.8))
    assert [image.getpixel((0, 0)) for image in read.frames([0, 2])] == [(255, 255, 255), (0, 0, 255)]


def test_sampling_decodes_only_from_the_keyframes_that_it_needs(monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECODED_PIXELS", 6 * 64 * 48)
    assert len(list(Clip(filmed(PAN, g=8, bf=0, sc_threshold=0)).frames([1, 17, 33]))) == 3
    with pytest.raises(BadMedia, match="too much decoding"):
        next(Clip(filmed(PAN, g=100, sc_threshold=0)).frames([1, 17, 33]))


def test_frames_that_grow_count_at_their_real_size(monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECODED_PIXELS", 30 * 64 * 48)
    content = remuxed([clip(1, format="webm"), filmed([picture(256, 192)] * 12, format="webm")], "webm")
    with pytest.raises(BadMedia, match="too much decoding"):
        list(Clip(content).frames([12]))


@pytest.mark.parametrize("format", ["mp4", "webm"])
@pytest.mark.parametrize(
    "limit, value, message",
    [
        ("MAX_CLIP_BYTES", 100, "larger than the limit of 100 bytes"),
        ("MAX_CLIP_FRAMES", 2, "more frames than the limit of 2"),
        ("MAX_FRAME_PIXELS", 1000, "is 64 by 48 pixels; the limit is 1,000"),
        ("MAX_CLIP_SECONDS", 0.25, "longer than the limit"),
    ],
)
def test_limits_are_kept(format, limit, value, message, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(BadMedia, match=message):
        Clip(clip(3, format=format))


@pytest.mark.parametrize("options", [{}, {"muxer": {"movflags": "frag_keyframe+empty_moov"}}, {"format": "webm"}])
def test_a_clip_cut_short_is_refused(options):
    content = clip(6, **options)
    for length in (40, len(content) // 2, len(content) * 3 // 4):
        with pytest.raises(BadMedia, match="cut short"):
            Clip(content[:length])


def test_a_clip_cut_between_two_frames_is_refused():
    content = clip(6, muxer={"movflags": "frag_keyframe+empty_moov"})
    with av.open(io.BytesIO(content)) as container:
        end = list(container.demux(video=0))[4].pos
    with pytest.raises(BadMedia, match="cut short"):
        Clip(content[:end])


@pytest.mark.parametrize("format, codec", [("mp4", "aac"), ("webm", "libopus")])
def test_sound_alone_is_refused(format, codec):
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, 48000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4800), np.float32), "fltp", "mono")
        silence.sample_rate = 48000
        container.mux(stream.encode(silence) + stream.encode())
    with pytest.raises(BadMedia, match="has no video track"):
        Clip(file.getvalue())


def test_tables_that_claim_more_samples_than_bytes_never_reach_ffmpeg(monkeypatch):
    content = bytearray(clip(1))
    count = content.index(b"stsz") + 12
    content[count : count + 4] = (20_000_000).to_bytes(4)
    monkeypatch.setattr(av, "open", lambda *args, **options: pytest.fail("opened"))
    with pytest.raises(BadMedia, match="damaged"):
        Clip(bytes(content))


def test_a_track_without_frames_is_refused():
    content = clip(1, muxer={"movflags": "frag_keyframe+empty_moov"})
    with pytest.raises(BadMedia, match="has no frames"):
        Clip(content[: content.index(b"moof") - 4])


def test_other_formats_are_refused(tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(clip(1))
    lists = [f"ffconcat version 1.0\nfile '{path}'\n", f"#EXTM3U\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n"]
    for content in [b"", filmed(IMAGES, format="nut", codec="mpeg4"), *(text.encode() for text in lists)]:
        with pytest.raises(BadMedia, match="isn't a clip in a format"):
            Clip(content)
    with pytest.raises(BadMedia, match="is a picture, not a clip"):
        Clip(encoded(IMAGES[0], "HEIC"))
    with pytest.raises(BadMedia, match="video codec that we don't read"):
        Clip(filmed(IMAGES, format="avi", codec="utvideo"))


@pytest.mark.parametrize("kind", ["h264", "fragmented", "vp8", "live"])
def test_a_mutated_file_is_read_or_refused(kind):
    refused = 0
    for content in mutated(filmed(PAN[:10], **KINDS[kind]), 50):
        try:
            read = Clip(content)
            last = read.frame_count - 1
            assert [image.size for image in read.frames([0, last // 2, last])] == [read.size] * 3
            assert read.fps > 0 and 0 == read.seconds(0) <= read.seconds(last) < read.duration
        except BadMedia:
            refused += 1
    assert 0 < refused < 50
