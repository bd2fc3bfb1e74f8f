"""Maps HDR and wide colours, which phones record by default, to what an ordinary screen shows. Highlights keep detail.

Clips and pictures share these tables, so a still has the colours of a frame.
"""

from functools import cache

import numpy as np
from PIL import ImageFilter

from engine.media.cicp import Cicp

SRGB, PQ, HLG = 13, 16, 18  # transfer curves, as ITU-T H.273 numbers them
BT709, BT2020, DCI_P3, DISPLAY_P3 = 1, 9, 11, 12  # and primaries
CHROMATICITIES = {  # the x and y of red, green and blue
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DCI_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # the eye adapts to its other white
    DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
D65 = (0.3127, 0.3290)
PAPER_WHITE = 203  # nits
KNEE = 0.5  # of paper white; brighter light is squeezed into what is left
POINTS = 49  # of the table, along each colour


def is_hdr(cicp: Cicp) -> bool:
    return cicp.transfer in (PQ, HLG)


def colour_map(cicp: Cicp) -> ImageFilter.Color3DLUT | None:
    """Returns the filter that maps RGB samples with these code points to an ordinary screen's, or None if they are."""
    if is_hdr(cicp):
        return _table(cicp.primaries if cicp.primaries in CHROMATICITIES else BT2020, cicp.transfer, cicp.full_range)
    is_wide = cicp.primaries in CHROMATICITIES and cicp.primaries != BT709
    return _table(cicp.primaries, SRGB, cicp.full_range) if is_wide else None  # SDR curves differ little


@cache
def _table(primaries: int, transfer: int, full_range: bool) -> ImageFilter.Color3DLUT:
    """Builds the lookup table. FFmpeg's own takes seconds to set up, and clips everything above paper white."""
    signal = np.indices((POINTS,) * 3)[::-1].reshape(3, -1).T / (POINTS - 1)  # [colours, 3], red changing fastest
    if not full_range:
        signal = ((255 * signal - 16) / 219).clip(0, 1)
    to_xyz = _to_xyz(primaries)
    to_bt709 = np.linalg.solve(_to_xyz(BT709), to_xyz).T
    if transfer == SRGB:
        shown = _srgb_signal(_srgb_light(signal) @ to_bt709)
    else:
        nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal, luma=to_xyz[1])
        light = (nits @ to_bt709 / PAPER_WHITE).clip(0)
        excess = (light - KNEE).clip(0)
        shown = (light - excess + excess / (1 + excess / (1 - KNEE))) ** (1 / 2.4)
    return ImageFilter.Color3DLUT(POINTS, shown.astype(np.float32))


def _to_xyz(primaries: int) -> np.ndarray:
    """Returns the matrix from linear RGB with these primaries to CIE XYZ."""
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*CHROMATICITIES[primaries], D65)]).T
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def _srgb_light(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _srgb_signal(light: np.ndarray) -> np.ndarray:
    """Applies the sRGB curve, mirrored below zero so that the table stays smooth at the gamut's edge.

    Pillow clips after it interpolates.
    """
    size = np.abs(light)
    return np.sign(light) * np.where(size <= 0.0031308, 12.92 * size, 1.055 * size ** (1 / 2.4) - 0.055)


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray, luma: np.ndarray) -> np.ndarray:
    """Converts an HLG signal to nits, on a screen of 1,000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ luma)[:, None] ** 0.2
