"""Tone-maps HDR video, which phones record by default, to what an ordinary screen shows. Highlights keep detail."""

from functools import cache

import numpy as np
from PIL import ImageFilter

PQ, HLG = 16, 18  # transfer curves, as ITU-T H.273 numbers them
PAPER_WHITE = 203  # nits
KNEE = 0.5  # of paper white; brighter light is squeezed into what is left
POINTS = 49  # of the table, along each colour
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


@cache
def tone_map(curve: int) -> ImageFilter.Color3DLUT:
    """FFmpeg's own takes seconds to set up, and clips everything above paper white."""
    signal = np.indices((POINTS,) * 3)[::-1].reshape(3, -1).T / (POINTS - 1)  # [colours, 3], red changing fastest
    nits = {PQ: _pq_nits, HLG: _hlg_nits}[curve](signal)
    light = (nits @ BT2020_TO_BT709.T / PAPER_WHITE).clip(0)
    excess = (light - KNEE).clip(0)
    light = light - excess + excess / (1 + excess / (1 - KNEE))
    return ImageFilter.Color3DLUT(POINTS, (light ** (1 / 2.4)).astype(np.float32))


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """On a screen of 1,000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ BT2020_LUMA)[:, None] ** 0.2
