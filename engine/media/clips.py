"""Decodes a video file to the frames that a player shows. Few are held at once, and any fault is a `BadMedia`."""

import hashlib
import math
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from engine.media import limits
from engine.media.containers import DAMAGED, STREAMED, UNTIMED, packets, video_stream
from engine.media.display import DisplayTransform
from engine.media.limits import as_bad_media, check_bytes, check_duration, check_frame_count, check_size
from engine.media.signatures import media_type
from engine.media.timeline import DEFAULT_FPS, FrameIndex, PacketRun, find_timing
from engine.types.errors import BadMedia

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream

TOO_COSTLY = "needs too much decoding. Shorten it, scale it down, or give it more keyframes."
DECODER_THREADS = 4
MAX_JUMP_SECONDS = 10  # a longer gap in a stream's clock is a join
MAX_REORDERING = 16  # packets that may be stored before a frame that is shown before them
MAX_REREADS = 8  # an MP4's tables can name the same bytes again and again


class Clip:
    """A video file, with its size, timing and digest.

    Opening it only lists the packets and decodes the first frame, so `frames` can still raise `BadMedia`.
    """

    sampled = False  # only `Frames` can come already sampled by the caller

    def __init__(self, source: bytes) -> None:
        check_bytes(len(source), limits.MAX_CLIP_BYTES)
        self._source = source
        self.mime_type = media_type(source, "video")
        self.digest = hashlib.sha256(source).hexdigest()
        with as_bad_media(DAMAGED), video_stream(source) as stream:
            if stream.width and stream.height:
                check_size((stream.width, stream.height), limits.MAX_FRAME_PIXELS)
            ticks, lengths, is_keyframe, shown = _list_packets(stream, len(source))
            assert stream.time_base
            check_duration((int(ticks[shown].max()) - int(ticks[shown].min())) * float(stream.time_base))
            first, self._display, is_reordered = self._first_frame(int(is_keyframe.argmax()))
            self._is_counted = stream.container.format.name in UNTIMED and is_reordered
            if self._is_counted:  # only the decoder knows the frames' order, so they are counted from the first
                ticks.sort()
                is_keyframe[is_keyframe.argmax() + 1 :] = False
            # A clip that was cut out of another may begin with frames that depend on what is gone.
            shown &= (ticks >= ticks[first]) & (np.arange(len(ticks)) >= is_keyframe.argmax())
            self._index = FrameIndex(ticks, is_keyframe, shown)
            order = self._index.positions
            timing = find_timing(ticks[order], int(lengths[order[-1]]), stream.time_base, stream.average_rate)
        self.size = self._display.size
        self.frame_count = len(order)
        self.fps, self.duration, self.seconds = timing.fps, timing.duration, timing.seconds
        check_duration(self.duration)

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Yields a new RGB image for each frame index. The indices must not decrease."""
        assert all(earlier <= later for earlier, later in pairwise([0, *indices, self.frame_count - 1])), indices
        runs = self._index.runs(indices)
        for run in runs if self._is_counted else ():  # there is only one
            run.stop = min(run.stop + MAX_REORDERING, len(self._index.indices))
        if sum(run.stop - run.start for run in runs) * math.prod(self._display.stored) > limits.MAX_DECODED_PIXELS:
            raise BadMedia(TOO_COSTLY)
        with as_bad_media(DAMAGED), video_stream(self._source, DECODER_THREADS) as stream:
            reader = _PacketDecoder(stream, self._index.indices)
            for run in runs:
                frames = _counted(reader.decode(run)) if self._is_counted else reader.decode(run)
                for frame in _pick(frames, run.indices):
                    yield self._display.apply(frame)

    def _first_frame(self, start: int) -> tuple[int, DisplayTransform, bool]:
        """Decodes the first frame that can be, from `start` on.

        Returns its packet's position, its display transform, and whether the decoder reorders frames.
        """
        with video_stream(self._source) as stream:
            positions, decoder = range(limits.MAX_CLIP_FRAMES), stream.codec_context
            is_reordered = bool(decoder.has_b_frames)  # as far as probing has shown
            for frame in _PacketDecoder(stream, positions).decode(PacketRun(start, len(positions), [])):
                assert frame.pts is not None
                display = DisplayTransform.for_frame(frame, stream.sample_aspect_ratio or decoder.sample_aspect_ratio)
                return frame.pts, display, is_reordered or bool(decoder.has_b_frames)
        raise BadMedia(DAMAGED)


class _PacketDecoder:
    """Decodes runs of packets, in order.

    It skips packets instead of seeking, which is exact and needs no index. In memory, they cost little to read.
    """

    def __init__(self, stream: "VideoStream", labels: Sequence[int] | np.ndarray) -> None:
        self._decoder = stream.codec_context
        self._packets = packets(stream)
        self._labels = labels
        self._position = 0
        self._pixels = 0

    def decode(self, run: PacketRun) -> Iterator["VideoFrame"]:
        """Yields a run's frames. Each one's `pts` is its packet's label, since real timestamps can repeat."""
        settings = None  # the latest codec settings; they change partway through a joined clip
        for packet in islice(self._packets, run.stop - self._position):
            position, self._position = self._position, self._position + 1
            if packet.has_sidedata("new_extradata"):
                settings = packet.get_sidedata("new_extradata")
            if position == run.start and settings:
                packet.set_sidedata(settings)
            if position >= run.start:
                packet.pts = int(self._labels[position])
                yield from self._decoder.decode(packet)
                self._pixels += self._decoder.width * self._decoder.height  # frames can outgrow the first
                if self._pixels > limits.MAX_DECODED_PIXELS:
                    raise BadMedia(TOO_COSTLY)
        yield from self._decoder.decode(None)
        self._decoder.flush_buffers()


def _counted(frames: Iterable["VideoFrame"]) -> Iterator["VideoFrame"]:
    """Labels frames by the order in which the decoder gives them."""
    for index, frame in enumerate(frames):
        frame.pts = index
        yield frame


def _pick(frames: Iterable["VideoFrame"], indices: Sequence[int]) -> Iterator["VideoFrame"]:
    """Yields the frame for each index. Where a packet gave no frame, a neighbour stands in."""
    wanted, frame = deque(indices), None
    for frame in frames:
        while wanted and frame.pts is not None and frame.pts >= wanted[0]:
            wanted.popleft()
            yield frame
    if frame is None:
        raise BadMedia(DAMAGED)
    yield from [frame] * len(wanted)


class _Clock:
    """Gives each packet of a stream, in turn, the time in ticks at which it is shown."""

    def __init__(self, stream: "VideoStream") -> None:
        assert stream.time_base
        name = stream.container.format.name
        self._is_untimed = name in UNTIMED
        self._longest = MAX_JUMP_SECONDS / stream.time_base if name in STREAMED else None
        self._step = max(round(1 / ((stream.guessed_rate or DEFAULT_FPS) * stream.time_base)), 1)
        self._last: int | None = None  # when the previous packet is decoded
        self._shift = 0

    def time_of(self, packet: "Packet[VideoStream]") -> int:
        expected = 0 if self._last is None else self._last + self._step
        if (stated := packet.pts if packet.dts is None else packet.dts) is None:
            self._last = expected
            return expected
        if (
            self._longest
            and self._last is not None
            and not -2 * self._step < stated + self._shift - self._last < self._longest
        ):
            self._shift = expected - stated
        self._last = stated + self._shift
        return self._last if self._is_untimed or packet.pts is None else packet.pts + self._shift


def _list_packets(stream: "VideoStream", file_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns four arrays with an entry for each packet: time, length (both in ticks), is a keyframe, is shown."""
    if stream.frames:
        check_frame_count(stream.frames)
    rows, read, vp8 = array("q"), 0, stream.codec_context.name == "vp8"
    is_streamed, clock = stream.container.format.name in STREAMED, _Clock(stream)
    for count, packet in enumerate(packets(stream), 1):
        check_frame_count(count)
        read += packet.size
        if (packet.is_corrupt and not is_streamed) or read > MAX_REREADS * file_bytes:
            raise BadMedia(DAMAGED)
        shown = not packet.is_discard and not (vp8 and _is_hidden_vp8(packet))
        rows.extend((clock.time_of(packet), packet.duration or 0, packet.is_keyframe, shown))
    ticks, lengths, is_keyframe, shown_flags = np.array(rows).reshape(-1, 4).T
    if any(entry.pos + entry.size > file_bytes for entry in stream.index_entries[-1:]):
        raise BadMedia(DAMAGED)
    check_frame_count(int(shown_flags.sum()))
    return ticks.copy(), lengths, is_keyframe.astype(bool), shown_flags.astype(bool)


def _is_hidden_vp8(packet: "Packet[VideoStream]") -> bool:
    """Returns whether a VP8 frame only serves as a reference. No other codec gives such a frame its own packet."""
    return not memoryview(packet)[0] & 0x10
