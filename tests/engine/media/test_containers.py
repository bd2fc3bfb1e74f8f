import base64
import io
import random
from fractions import Fraction

import numpy as np
import pytest

from engine.media.clips import Clip
from engine.media.containers import video_stream
from engine.media.frame_lists import split_frames
from engine.media.urls import read_url
from engine.types.errors import BadMedia
from tests.media import encoded, filmed, picture

IMAGES = [picture(128, 96, seed) for seed in range(30)]
SMALL = np.stack([np.asarray(image.resize((16, 12)), float) for image in IMAGES])
REORDERED = {"g": 8, "bf": 2}
H264 = {"codec": "libx264", "x264-params": "b-adapt=0:scenecut=0", **REORDERED}


def pixels(name):
    return lambda stream: setattr(stream, "pix_fmt", name)


KINDS = {
    "avi xvid": ("avi", {"codec": "mpeg4", "g": 8}),
    "avi xvid reordered": ("avi", {"codec": "mpeg4", **REORDERED}),
    "avi h264": ("avi", H264),
    "avi mjpeg": ("avi", {"codec": "mjpeg", "prepare": pixels("yuvj420p")}),
    "avi divx 3": ("avi", {"codec": "msmpeg4"}),
    "avi raw": ("avi", {"codec": "rawvideo"}),
    "avi ffv1": ("avi", {"codec": "ffv1"}),
    "ts h264": ("mpegts", H264),
    "ts mpeg2": ("mpegts", {"codec": "mpeg2video", **REORDERED}),
    "mts": ("mpegts", {**H264, "muxer": {"mpegts_m2ts_mode": "1"}}),
    "mpg": ("mpeg", {"codec": "mpeg1video", "g": 8}),
    "vob": ("vob", {"codec": "mpeg2video", **REORDERED}),
    "ps h264": ("vob", H264),
    "m2v": ("mpeg2video", {"codec": "mpeg2video", **REORDERED}),
    "flv": ("flv", {"codec": "flv"}),
    "flv h264": ("flv", H264),
    "3gp": ("3gp", {"codec": "h263"}),
    "wmv": ("asf", {"codec": "wmv2"}),
    "ogg": ("ogg", {"codec": "libvpx"}),
    "mxf": ("mxf", {"codec": "mpeg2video", **REORDERED}),
    "y4m": ("yuv4mpegpipe", {"codec": "rawvideo"}),
    "h264": ("h264", H264),
    "hevc": ("hevc", {"codec": "libx265", "x265-params": "log-level=none:pools=none:frame-threads=1"}),
}


def film(kind, images=IMAGES):
    return filmed(images, 25, KINDS[kind][0], **KINDS[kind][1])


def seen(clip, indices):
    """Returns which of the images each of these frames shows."""
    frames = (np.asarray(frame.resize((16, 12)), float) for frame in clip.frames(indices))
    return [int(np.abs(SMALL - frame).sum(axis=(1, 2, 3)).argmin()) for frame in frames]


@pytest.mark.parametrize("kind", KINDS)
def test_a_container_gives_each_frame_at_its_time(kind):
    clip = Clip(film(kind))
    assert (clip.frame_count, clip.size[1], clip.fps, clip.duration) == (30, 96, 25, pytest.approx(1.2))
    for indices in (list(range(30)), [1], [7, 17, 17, 29], [13]):
        assert seen(clip, indices) == indices


@pytest.mark.parametrize("kind", ["ts h264", "mts", "vob"])
def test_streams_that_are_joined_play_one_after_the_other(kind):
    clip = Clip(film(kind, IMAGES[:16]) + film(kind, IMAGES[16:]))
    assert clip.duration == pytest.approx(1.2, abs=0.1) and seen(clip, [3, 15, 16, 29]) == [3, 15, 16, 29]


def test_a_recording_that_begins_in_mid_stream_starts_at_a_keyframe():
    content = film("ts h264")
    clip = Clip(content[len(content) // 3 + 7 :])
    assert seen(clip, range(clip.frame_count)) == list(range(16, 30))


@pytest.mark.parametrize("kind", ["ps h264", "ts h264", "flv h264", "flv"])
def test_opening_a_stream_decodes_no_frame_since_no_limit_would_apply_to_it(kind):
    with video_stream(film(kind)) as stream:
        assert stream.codec_context.pix_fmt is None  # which only a decoder finds out


@pytest.mark.parametrize("kind", ["vob", "ps h264", "mts", "ts mpeg2", "flv h264"])
def test_a_stream_with_wide_pixels_is_stretched(kind):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    width, height = Clip(filmed(IMAGES[:4], 25, KINDS[kind][0], prepare=widen, **KINDS[kind][1])).size
    assert width / height == pytest.approx(16 / 9, abs=0.02)


def test_an_avi_file_that_is_cut_short_is_refused():
    with pytest.raises(BadMedia, match="cut short"):
        Clip(film("avi xvid")[:-2000])


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused(kind):
    chooser, whole = random.Random(kind), film(kind, IMAGES[:4])
    for _ in range(8):
        content = bytearray(whole)
        for _ in range(8):
            content[int(len(content) * chooser.random() ** 3)] = chooser.randrange(256)
        try:
            clip = Clip(bytes(content))
            assert [frame.size for frame in clip.frames([0, clip.frame_count - 1])] == [clip.size] * 2
        except BadMedia as refusal:
            assert str(refusal).endswith(".")


def listed(frames):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(frame).decode() for frame in frames)


@pytest.mark.parametrize("count", [1, 3])
def test_a_list_of_frames_is_one_file_that_a_player_opens(count):
    import av

    frames = [encoded(image, "JPEG") for image in IMAGES[:count]]
    content = read_url(listed(frames))
    assert split_frames(content) == frames
    with av.open(io.BytesIO(content), format="mpjpeg") as container:
        assert len(list(container.decode())) == count
    with pytest.raises(BadMedia, match="damaged"):
        split_frames(content[:-9])


@pytest.mark.parametrize(
    ("frames", "message"),
    [([b"\xff\xd8\xff", b"text"], "frame 2 isn't"), ([b"\xff\xd8\xff"] * 10_001, "limit of 10,000")],
)
def test_a_bad_list_of_frames_is_refused(frames, message):
    with pytest.raises(BadMedia, match=message):
        read_url(listed(frames))
