"""Reads a clip. Its frames are those that a player shows."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from engine.errors import BadMedia


class Clip:
    def __init__(self, source: bytes) -> None:
        import av

        self._source = source
        self._format = "matroska" if source.startswith(b"\x1a\x45\xdf\xa3") else "mov"
        self.digest = hashlib.sha256(source).hexdigest()
        self.mime_type = "video/webm" if self._format == "matroska" else "video/mp4"
        try:
            with av.open(io.BytesIO(source), "r", format=self._format) as container:
                stream = container.streams.video[0]
                self.size = (stream.width, stream.height)
                self.fps = float(stream.average_rate or 25)
                self.frame_count = sum(1 for packet in container.demux(stream) if packet.size)
        except Exception as error:
            raise BadMedia("isn't a clip in a format that we read (MP4, WebM).") from error
        self.duration = self.frame_count / self.fps

    def seconds(self, index: int) -> float:
        return index / self.fps

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        import av

        with av.open(io.BytesIO(self._source), "r", format=self._format) as container:
            for index, frame in enumerate(container.decode(video=0)):
                for _ in range(list(indices).count(index)):
                    yield Image.fromarray(frame.to_ndarray(format="rgb24"))


class Frames:
    def __init__(self, frames: Any, fps: float) -> None:
        self._frames = [Image.fromarray(np.asarray(frame)).convert("RGB") for frame in frames]
        self.size = self._frames[0].size
        self.fps = float(fps)
        self.frame_count = len(self._frames)
        self.duration = self.frame_count / self.fps
        self.mime_type = "video/raw"
        pixels = b"".join(frame.tobytes() for frame in self._frames)
        self.digest = hashlib.sha256(repr((self.size, self.fps)).encode() + pixels).hexdigest()

    def seconds(self, index: int) -> float:
        return index / self.fps

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return (self._frames[index] for index in indices)
