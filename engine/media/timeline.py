"""Works out when a clip's frames are shown, and which packets each needs.

A frame's index counts in display order, and a packet's position in stored order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

DEFAULT_FPS = 25  # for a clip that gives no hint


@dataclass(frozen=True)
class Timing:
    """A clip's frame rate and duration, with each frame's time if the rate varies."""

    fps: float
    duration: float
    times: np.ndarray | None = None  # seconds, by frame; None at a constant rate

    def seconds(self, index: int) -> float:
        """Returns the time at which a frame is shown."""
        return index / self.fps if self.times is None else float(self.times[index])


def find_timing(ticks: np.ndarray, last_ticks: int, tick: Fraction, stated_rate: Fraction | None) -> Timing:
    """Returns a clip's timing, at a constant rate if one fits the frames' times.

    `ticks` are those times, rising, in units of `tick` seconds. The last frame stays for `last_ticks`.
    """
    count, times = len(ticks), (ticks - ticks[0]) * float(tick)
    span = float(times[-1])
    if not span:
        fps = float(stated_rate if stated_rate and stated_rate < 1000 else DEFAULT_FPS)  # 1000 is Matroska's clock
        return Timing(fps, count / fps)
    whole = round((count - 1) / span)
    for fps in (float(stated_rate or 0), float(whole), whole / 1.001):
        # Times are rounded to ticks. Where a tick is as long as a frame, that mustn't excuse a missing one.
        if fps > 0 and np.abs(times - np.arange(count) / fps).max() <= min(1.5 * float(tick), 0.25 / fps):
            return Timing(fps, count / fps)
    duration = span + (float(last_ticks * tick) if last_ticks > 1 else float(np.median(np.diff(np.unique(times)))))
    return Timing(count / duration, duration, times)


@dataclass
class PacketRun:
    """Consecutive packets that are decoded from a keyframe on, and the indices of the frames wanted of them."""

    start: int
    stop: int
    indices: list[int]


class FrameIndex:
    """Maps between a clip's frames and its packets.

    `ticks`, `is_keyframe` and `shown` are by packet. Decoding can begin at the first packet, or at a keyframe.
    """

    def __init__(self, ticks: np.ndarray, is_keyframe: np.ndarray, shown: np.ndarray) -> None:
        positions = np.flatnonzero(shown)
        self.positions = positions[np.argsort(ticks[positions], kind="stable")]  # by frame, its packet
        self.indices = np.full(len(ticks), -1)  # by packet, its frame
        self.indices[self.positions] = np.arange(len(positions))
        self._ticks = ticks
        self._keyframes = np.flatnonzero(is_keyframe)

    def runs(self, indices: Iterable[int]) -> Sequence[PacketRun]:
        """Returns the runs of packets to decode for these frames, with overlapping runs merged."""
        runs: list[PacketRun] = []
        for index in indices:
            position = int(self.positions[index])
            run = PacketRun(self._start(position), position + 1, [index])
            while runs and run.start < runs[-1].stop:
                earlier = runs.pop()
                earlier.indices += run.indices
                run = PacketRun(min(earlier.start, run.start), max(earlier.stop, run.stop), earlier.indices)
            runs.append(run)
        return runs

    def _start(self, position: int) -> int:
        """Returns the position from which decoding must begin for this packet."""
        # A frame that is stored after a keyframe but shown before it may depend on the frames before that.
        before = self._keyframes[: np.searchsorted(self._keyframes, position, side="right")][-4:]
        return next((int(key) for key in before[::-1] if self._ticks[key] <= self._ticks[position]), 0)
