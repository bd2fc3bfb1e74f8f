"""An FP8 KV cache's values, which the kernels see as bytes, because Triton has no E4M3 before Ada."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import LayerCache

FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def stored(cache: LayerCache) -> tuple[Tensor, Tensor, str | None]:
    """Returns a cache's keys and values as the kernels take them, and their format if it is FP8."""
    if kind := FORMATS.get(cache.keys.dtype):
        return cache.keys.view(torch.uint8), cache.values.view(torch.uint8), kind
    return cache.keys, cache.values, None


@triton.jit
def encoded(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns the nearest code to each float32, and from halfway the even one. It saturates, and NaN becomes 0."""
    MANTISSA: tl.constexpr = 3 if FORMAT == "e4m3" else 2
    BIAS: tl.constexpr = 7 if FORMAT == "e4m3" else 15
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.where(x == x, tl.minimum(tl.abs(x), 448.0 if FORMAT == "e4m3" else 57344.0), 0.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + (2 ** (DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    subnormal = (size + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True)  # a sum whose last bit is one step
    return (tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal) & 0x7F | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def decoded(codes: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Returns the codes' values exactly, in float16, divided by `unit`. With NATIVE, the GPU converts E4M3 itself."""
    if FORMAT == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the sign spreads over two bits, and the lower is cleared
        values = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4001).to(tl.float16, bitcast=True)
    return values


def unit(kind: str | None, *, native: bool) -> float:
    """Returns what `decoded` values must be multiplied by. Moving bits leaves the exponent's bias as it was."""
    return 256.0 if kind == "e4m3" and not native else 1.0


@triton.jit
def as_float16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns bfloat16 values in float16, divided by a power of two that brings them into its range, and that power."""
    wide = x.to(tl.float32)
    largest = tl.maximum(tl.max(tl.max(tl.abs(wide), 1), 0), 1e-20)
    power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    return (wide * (1 / power)).to(tl.float16), power
