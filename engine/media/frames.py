"""Reads a clip that is given as its frames, with or without the metadata that vLLM and transformers pass."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

from PIL import Image

from engine.media import limits
from engine.media.display import letterbox
from engine.media.limits import as_bad_media, check_duration, check_frame_count, check_size
from engine.media.pictures import Picture
from engine.types.errors import BadMedia

DEFAULT_FPS = 2
NOT_FRAMES = "must be a list of PIL images, an array of [frames, height, width, 3], a file's bytes, or a URL."
NOT_INDICES = "must have an fps beside its frames_indices, and one index for each frame, in order."


class Frames:
    """Frames in memory, with the interface of a `Clip`.

    They aren't copied, and mustn't change while in use. `fps` is their rate unless the metadata gives it.
    """

    def __init__(self, frames: Any, metadata: Mapping[str, Any] | None = None, fps: float = DEFAULT_FPS) -> None:
        if not isinstance(metadata, Mapping | None):
            raise BadMedia('must have metadata such as {"fps": 30} beside its frames.')
        given = {name: value for name, value in (metadata or {}).items() if value is not None}
        self._frames = frames
        with as_bad_media(NOT_FRAMES):
            check_frame_count(count := len(frames))
            self.frame_count, self.duration = count, _duration(count, given, fps)
            self.fps = count / self.duration
            check_duration(self.duration)
            self._times = _times(count, given) if "frames_indices" in given else [i / self.fps for i in range(count)]
            picked = not given or "frames_indices" in given or given.get("total_num_frames", count) != count
            self.sampled = not given.get("do_sample_frames", not picked)  # by the caller: the model sees them all
            self.size = self._picture(0).size
            digests = " ".join(self._picture(index).digest for index in range(count))
        self.digest = hashlib.sha256(f"{self.duration} {self._times} {digests}".encode()).hexdigest()

    def seconds(self, index: int) -> float:
        return self._times[index]

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            yield letterbox(self._picture(index).decode(), self.size)

    def _picture(self, index: int) -> Picture:
        if not is_frame(frame := self._frames[index]) and not isinstance(frame, bytes):
            raise BadMedia(NOT_FRAMES)
        picture = Picture(frame)
        check_size(picture.size, limits.MAX_FRAME_PIXELS)
        return picture


def is_frame(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", None) == 3


def _duration(count: int, given: Mapping[str, Any], fps: float) -> float:
    """Returns the clip's seconds.

    The metadata is the whole clip's, so frames that were sampled from it still span it.
    """
    for name in given.keys() & {"fps", "duration", "total_num_frames"}:
        if isinstance(value := given[name], bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise BadMedia(f"must have its {name} above 0.")
    if "duration" in given:
        return float(given["duration"])
    return float(given.get("total_num_frames", count)) / float(given["fps"]) if "fps" in given else count / fps


def _times(count: int, given: Mapping[str, Any]) -> list[float]:
    """Returns each frame's time in seconds, from the metadata's `frames_indices`."""
    with as_bad_media(NOT_INDICES):
        times = [int(index) / float(given["fps"]) for index in given["frames_indices"]]
    if len(times) != count or any(earlier > later for earlier, later in pairwise([0, *times])):
        raise BadMedia(NOT_INDICES)
    check_duration(times[-1])
    return times
