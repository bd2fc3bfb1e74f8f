"""Opens a clip's container and decoder.

FFmpeg gets one demuxer of our choice, a few decoders, and no file or network.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from engine.media import limits
from engine.media.signatures import media_type
from engine.types.errors import BadMedia

if TYPE_CHECKING:
    from av import Packet, VideoStream

DAMAGED = "is a clip that is damaged or cut short."

DEMUXERS = {
    "video/quicktime": "mov",
    "video/mp4": "mov",
    "video/webm": "matroska",
    "video/x-matroska": "matroska",
    "image/gif": "gif",
    "video/x-msvideo": "avi",
    "video/mp2t": "mpegts",
    "video/mpeg": "mpeg",
    "video/mpv": "mpegvideo",
    "video/x-flv": "flv",
    "video/x-ms-asf": "asf",
    "video/ogg": "ogg",
    "application/mxf": "mxf",
    "video/dv": "dv",
    "video/x-yuv4mpeg": "yuv4mpegpipe",
    "video/h264": "h264",
    "video/h265": "hevc",
}
DECODERS = (
    *("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg1video", "mpeg2video", "mpeg4", "h263", "theora", "gif"),
    *("msmpeg4v2", "msmpeg4", "wmv1", "wmv2", "wmv3", "vc1", "flv", "vp6f", "msvideo1", "cinepak"),
    *("mjpeg", "prores", "dnxhd", "dvvideo", "ffv1", "huffyuv", "rawvideo"),
)
STREAMED = ("mpegts", "mpeg")  # these may be cut or joined at any byte, and their clock may then jump
UNTIMED = ("avi", "asf", "mpeg", "mpegvideo", "h264", "hevc")  # these may not say in which order frames are shown
HEADERLESS = (*STREAMED, "flv")  # FFmpeg finds their tracks as it reads, and would probe those with no limit on pixels
MAX_STREAMS = 32
SAMPLE_COUNT = re.compile(rb"stsz(?=.{8}(.{4}))", re.DOTALL)
COMPRESSED_TABLES = b"dcomzlib"
SEGMENT = b"\x18\x53\x80\x67"  # Matroska's outermost element


@contextmanager
def video_stream(content: bytes, threads: int = 1) -> Iterator["VideoStream"]:
    """Opens a clip's default video stream, and discards the others. Raises `BadMedia` if we can't read it."""
    import av

    demuxer = DEMUXERS[media_type(content, "video")]
    if demuxer == "matroska" and _segment_end(content) > len(content):
        raise BadMedia(DAMAGED)  # FFmpeg would just stop early
    if demuxer == "mov" and _claimed_samples(content) > len(content):
        raise BadMedia(DAMAGED)  # FFmpeg would index them all first: gigabytes, for a tiny file
    if demuxer == "avi" and int.from_bytes(content[4:8], "little") in range(len(content) + 1, 2**32 - 1):
        raise BadMedia(DAMAGED)  # a live recording states no size, or the largest
    decoder = {"max_pixels": str(limits.MAX_FRAME_PIXELS * 9 // 8)}  # decoders count their padding
    probers = "none" if demuxer in HEADERLESS else ",".join(DECODERS)
    confined = {"protocol_whitelist": "none", "codec_whitelist": probers, "max_streams": str(MAX_STREAMS)}
    confined["format_whitelist"] = demuxer  # an AVI file can hold subtitles in another format
    with av.open(io.BytesIO(content), "r", demuxer, decoder, confined, metadata_errors="ignore") as container:
        kinds = av.stream.Disposition
        videos = [stream for stream in container.streams.video if not stream.disposition & kinds.attached_pic]
        if not videos:
            raise BadMedia("has no video track.")
        video = max(videos, key=lambda stream: bool(stream.disposition & kinds.default))
        if video.codec_context is None or video.codec_context.name not in DECODERS:
            raise BadMedia("uses a video codec that we don't read. Use H.264, HEVC, VP8, VP9 or AV1.")
        for stream in container.streams:
            if stream is not video:
                stream.discard = av.stream.Discard.all
        video.codec_context.options = decoder
        video.thread_type, video.thread_count = "AUTO", threads
        yield video


def packets(stream: "VideoStream") -> Iterator["Packet[VideoStream]"]:
    """Yields a stream's packets in decoding order, without the empty one that would flush the decoder."""
    return (packet for packet in stream.container.demux(stream) if packet.size)  # type: ignore[attr-defined]


def _claimed_samples(content: bytes) -> int:
    """Returns how many samples an MP4's tables claim, over all its tracks.

    The tables are searched for, since FFmpeg finds them in any box but the data's.
    """
    total = start = 0
    boxes_left = 2 * limits.MAX_CLIP_FRAMES  # at most, a table and its data for each frame
    while start < len(content):
        size, kind = int.from_bytes(content[start : start + 4]), content[start + 4 : start + 8]
        size = int.from_bytes(content[start + 8 : start + 16]) if size == 1 else size
        stop = min(start + size, len(content)) if size >= 8 else len(content)
        if kind != b"mdat":
            total += sum(int.from_bytes(table[1]) for table in SAMPLE_COUNT.finditer(content, start, stop))
            if content.find(COMPRESSED_TABLES, start, stop) >= 0:
                raise BadMedia("is a QuickTime file with a compressed header. Save it as MP4.")
        start, boxes_left = stop, boxes_left - 1
        if boxes_left < 0:
            raise BadMedia(DAMAGED)
    return total


def _segment_end(content: bytes) -> int:
    """Returns the offset at which a Matroska file says that it ends, or 0 if it doesn't say, as in a live recording."""
    start = content.index(SEGMENT) + len(SEGMENT)
    length = 9 - content[start].bit_length()  # leading zeros tell a number's length
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(content[start : start + length]) & unknown
    return 0 if size == unknown else start + length + size
