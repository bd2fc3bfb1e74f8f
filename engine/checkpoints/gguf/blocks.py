"""GGUF's types of tensor, and how the blocks of each unpack into the fields of a `GroupedWeight`. Needs no torch.

Unpacking only moves bits, so the values and scales stay the file's own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Fields = dict[str, np.ndarray]  # of a `GroupedWeight`, each with a row for each block

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # with torch's names
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled, so that they are integers


@dataclass(frozen=True)
class BlockType:
    """A quantized type. The numbers mean what they do in a `GroupedWeight`."""

    parts: str  # of a block, in order, each with its bytes
    unpack: Callable[..., Fields]  # takes the parts by name, each as uint8 [blocks, bytes]
    bits: int
    block: int = 32
    group: int = 32
    zero: int = 0
    table: tuple[int, ...] | None = None
    scale_dtype: str = "float16"

    def packed_bytes(self, values: int) -> int:
        """Returns the memory that the kernels keep so many values in. They give each multiplier a byte."""
        each_factor = 2 / self.block + (self.group < self.block) / self.group
        has_offsets = "offset:" in self.parts or "least:" in self.parts
        return int(values * (self.bits / 8 + (1 + has_offsets) * each_factor))

    def read(self, data: bytes | bytearray) -> Fields:
        """Unpacks whole blocks. Scales and offsets come as their bits, in int16."""
        sizes = (part.split(":") for part in self.parts.split())
        blocks = np.frombuffer(data, [(name, f"V{size}") for name, size in sizes])
        parts = {name: blocks[name].copy().view(np.uint8).reshape(len(blocks), -1) for name in blocks.dtype.names or ()}
        dtypes = {"codes": np.uint8, "scales": np.int16, "offsets": np.int16}
        return {name: field.view(dtypes.get(name, np.int8)) for name, field in self.unpack(**parts).items()}


def _spread(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Gives each number of so many bits a byte. Each `run` of bytes yields its lowest numbers first, then the next."""
    whole = np.dtype(f"V{run}")  # numpy moves a run as one item far faster than as a short row
    out = np.empty((packed.size // run, 8 // bits), whole)
    for index in range(8 // bits):
        out[:, index] = ((packed >> index * bits) & (2**bits - 1)).reshape(-1).view(whole)
    return out.view(np.uint8).reshape(len(packed), -1)


def _five_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return _spread(low, 4, 16) | np.unpackbits(high.reshape(-1), bitorder="little").reshape(len(low), -1) * 16


def _negated(halves: np.ndarray) -> np.ndarray:
    return -halves.view(np.float16)


def _q8_0(scale: np.ndarray, codes: np.ndarray) -> Fields:
    return {"codes": codes ^ 128, "scales": scale}


def _q4_0(scale: np.ndarray, low: np.ndarray) -> Fields:
    return {"codes": _spread(low, 4, 16), "scales": scale}


def _q4_1(scale: np.ndarray, least: np.ndarray, low: np.ndarray) -> Fields:
    return _q4_0(scale, low) | {"offsets": _negated(least)}


def _q5_0(scale: np.ndarray, high: np.ndarray, low: np.ndarray) -> Fields:
    return {"codes": _five_bits(low, high), "scales": scale}


def _q5_1(scale: np.ndarray, least: np.ndarray, high: np.ndarray, low: np.ndarray) -> Fields:
    return _q5_0(scale, high, low) | {"offsets": _negated(least)}


def _q2_k(factors: np.ndarray, low: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> Fields:
    multipliers = {"multipliers": factors & 15, "offset_multipliers": factors >> 4}
    return {"codes": _spread(low, 2, 32), "scales": scale, "offsets": offset} | multipliers


def _q3_k(high: np.ndarray, low: np.ndarray, factors: np.ndarray, top: np.ndarray, scale: np.ndarray) -> Fields:
    multipliers = (_spread(factors, 4, 8) | _spread(top, 2, 4) * 16) - 32
    return {"codes": _spread(low, 2, 32) | _spread(high, 1, 32) * 4, "scales": scale, "multipliers": multipliers}


def _q4_k(
    scale: np.ndarray, offset: np.ndarray, first: np.ndarray, second: np.ndarray, rest: np.ndarray, low: np.ndarray
) -> Fields:
    """Multipliers have six bits. Those of the last four groups take their top two from the first four's bytes."""
    multipliers = np.hstack([first & 63, rest & 15 | (first >> 6) * 16])
    offset_multipliers = np.hstack([second & 63, rest >> 4 | (second >> 6) * 16])
    factors = {"scales": scale, "offsets": offset, "multipliers": multipliers, "offset_multipliers": offset_multipliers}
    return {"codes": _spread(low, 4, 32)} | factors


def _q5_k(high: np.ndarray, **parts: np.ndarray) -> Fields:
    fields = _q4_k(**parts)
    fields["codes"] |= _spread(high, 1, 32) * 16
    return fields


def _q6_k(low: np.ndarray, high: np.ndarray, factors: np.ndarray, scale: np.ndarray) -> Fields:
    return {"codes": _spread(low, 4, 64) | _spread(high, 2, 32) * 16, "scales": scale, "multipliers": factors}


def _iq4_xs(scale: np.ndarray, top: np.ndarray, factors: np.ndarray, low: np.ndarray) -> Fields:
    return _q4_0(scale, low) | {"multipliers": (_spread(factors, 4, 1) | _spread(top, 2, 1) * 16) - 32}


def _mxfp4(exponent: np.ndarray, low: np.ndarray) -> Fields:
    """The scale is 2 ** (exponent - 128), since the values are doubled. bfloat16 holds each, two as subnormals."""
    wide = exponent.astype(np.int16)
    return _q4_0(np.where(wide < 2, 32 * (wide + 1), 128 * (wide - 1)), low)


_K_FACTORS = "scale:2 offset:2 first:4 second:4 rest:4"

QUANTIZED = {
    "Q8_0": BlockType("scale:2 codes:32", _q8_0, 8, zero=128),
    "Q4_0": BlockType("scale:2 low:16", _q4_0, 4, zero=8),
    "Q4_1": BlockType("scale:2 least:2 low:16", _q4_1, 4),
    "Q5_0": BlockType("scale:2 high:4 low:16", _q5_0, 5, zero=16),
    "Q5_1": BlockType("scale:2 least:2 high:4 low:16", _q5_1, 5),
    "Q2_K": BlockType("factors:16 low:64 scale:2 offset:2", _q2_k, 2, block=256, group=16),
    "Q3_K": BlockType("high:32 low:64 factors:8 top:4 scale:2", _q3_k, 3, block=256, group=16, zero=4),
    "Q4_K": BlockType(f"{_K_FACTORS} low:128", _q4_k, 4, block=256),
    "Q5_K": BlockType(f"{_K_FACTORS} high:32 low:128", _q5_k, 5, block=256),
    "Q6_K": BlockType("low:128 high:64 factors:16 scale:2", _q6_k, 6, block=256, group=16, zero=32),
    "IQ4_NL": BlockType("scale:2 low:16", _q4_0, 4, table=IQ4_VALUES),
    "IQ4_XS": BlockType("scale:2 top:2 factors:4 low:128", _iq4_xs, 4, block=256, table=IQ4_VALUES),
    "MXFP4": BlockType("exponent:1 low:16", _mxfp4, 4, table=FP4_VALUES, scale_dtype="bfloat16"),
}
TYPES = (*FLOATS, *QUANTIZED)
