"""Turns one strip of a `PackedWeight` into floats, in registers.

Codes go two at a time, as the halves of a word. They become floats by being set into a mantissa, since the GPU's own
conversions are slow, and Ampere has none for FP8.

Triton keeps this in registers only if it can carry the tensor cores' layout back to the loads, and it does so only for
values that are made of loads and constants. So no range or scalar argument enters the arithmetic: they are loaded.
"""

import triton
import triton.language as tl

from engine.kernels.gpu import packing
from engine.kernels.gpu.pairs import and_xor, constant, fma, pick_bytes, twice

STRIP = tl.constexpr(packing.STRIP)
BOTH = tl.constexpr(0x10001)  # repeats 16 bits in both halves of a word


@triton.jit
def strip_weights(weight: tl.tuple, outputs: tl.tensor, strip: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the [outputs, STRIP] weights of a strip, divided by the weight's unit and computed in DTYPE."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    per_unit = tl.load(weight.per_unit + tl.zeros((1, 1), tl.int32))
    scales = _factors(weight, weight.scales, outputs, strip) * per_unit
    added = None  # to each scaled value
    if weight.offsets is not None:
        added = _factors(weight, weight.offsets, outputs, strip) * (per_unit * -1)
    elif weight.offset_multipliers is not None:
        added = scales * -1
    if weight.offset_multipliers is not None:
        added *= _factors(weight, weight.offset_multipliers, outputs, strip)
    if weight.multipliers is not None:
        scales *= _factors(weight, weight.multipliers, outputs, strip)

    codes = _codes(weight, weight.low, outputs, strip, 0)
    if weight.is_fp8:
        values = _fp8_values(codes, HALF)
        scales *= 2.0**120 if HALF.is_bf16() else 2.0**8
    else:
        # Values are centred on zero, so that rounding a scale costs no more than rounding its weights would.
        high = None if weight.high is None else _codes(weight, weight.high, outputs, strip, weight.low.bits)
        values = _centred_values(codes, high, weight.low.bits, weight.bits, HALF)
        if weight.zero != 2 ** (weight.bits - 1):
            moved = scales * (2 ** (weight.bits - 1) - weight.zero)
            added = moved if added is None else added + moved

    if DTYPE.is_fp32():
        weights = _halves(values, HALF).to(DTYPE) * _spread(scales, STRIP)
        if added is not None:
            weights += _spread(added, STRIP)
    else:
        added = constant(0) if added is None else _spread(twice(added, HALF), STRIP // 2)
        weights = _halves(fma(values, _spread(twice(scales, HALF), STRIP // 2), added, HALF), HALF)
    return weights


@triton.jit
def _codes(weight: tl.tuple, plane: tl.tuple, outputs: tl.tensor, strip: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Returns a word for each two inputs. Their codes begin at bit PLACE of its halves, with anything around them."""
    codes = _load(weight, plane.words, outputs, strip, STRIP * plane.bits // 32)
    if weight.table != 0:
        even, odd = _look_up(codes, weight.table), _look_up(codes >> 16, weight.table)
        codes = tl.interleave(
            tl.interleave(pick_bytes(even, odd, constant(0x400)), pick_bytes(even, odd, constant(0x602))),
            tl.interleave(pick_bytes(even, odd, constant(0x501)), pick_bytes(even, odd, constant(0x703))),
        )
    else:
        if PLACE:
            codes = _rotated(codes, 32 - PLACE)
        for level in tl.static_range(4):
            if 8 >> level >= plane.bits:
                codes = tl.interleave(codes, _rotated(codes, 8 >> level) if PLACE else codes >> (8 >> level))
    return codes


@triton.jit
def _rotated(words: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    return words >> RIGHT | words << 32 - RIGHT


@triton.jit
def _look_up(codes: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Returns the table's bytes for the four codes in the low half of each word."""
    first = pick_bytes(constant(TABLE), constant(TABLE >> 32), codes & 0x7777)
    second = pick_bytes(constant(TABLE >> 64), constant(TABLE >> 96), codes & 0x7777)
    return pick_bytes(first, second, and_xor(codes >> 1, constant(0x4444), constant(0x3210)))


@triton.jit
def _centred_values(
    codes: tl.tensor, high: tl.tensor, LOW_BITS: tl.constexpr, BITS: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """Returns each code less half of its range, exactly. `high` holds its bits above LOW_BITS, or is None."""
    ONE: tl.constexpr = 0x3F80 if HALF.is_bf16() else 0x3C00
    BASE: tl.constexpr = 0x4300 if HALF.is_bf16() else 0x6400  # 128 or 1,024, whose mantissa counts in ones
    SIGN: tl.constexpr = 0x8000
    if BITS == 8 and HALF.is_bf16():  # the eighth bit doesn't fit, and chooses between taking away 256 and 128
        values = and_xor(codes, constant(0x7F * BOTH), constant(BASE * BOTH))
        middle = and_xor(codes, constant(0x80 * BOTH), constant((SIGN + BASE + 0x80) * BOTH))
    else:
        MASK: tl.constexpr = 2 ** (BITS if high is None else LOW_BITS) - 1
        values = and_xor(codes, constant(MASK * BOTH), constant(BASE * BOTH))
        if high is not None:
            values = and_xor(high, constant((2**BITS - 1 - MASK) * BOTH), values)
        middle = constant((SIGN + BASE + 2 ** (BITS - 1)) * BOTH)
    return fma(values, constant(ONE * BOTH), middle, HALF)


@triton.jit
def _fp8_values(codes: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Returns FP8 values, too small by the difference of the exponents' biases."""
    SHIFT: tl.constexpr = 4 if HALF.is_bf16() else 7
    return and_xor(codes << 8, constant(0x8000 * BOTH), (codes & 0x7F * BOTH) << SHIFT)


@triton.jit
def _halves(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def _factors(weight: tl.tuple, factors: tl.tuple, outputs: tl.tensor, strip: tl.tensor) -> tl.tensor:
    """Returns a factor for each group of a strip, in float32."""
    BITS: tl.constexpr = factors.bits
    COUNT: tl.constexpr = (STRIP + factors.span - 1) // factors.span
    WORDS: tl.constexpr = (COUNT * BITS + 31) // 32
    first_bit = tl.cast(strip, tl.uint32) * STRIP // factors.span * BITS
    entries = _spread(_load(weight, factors.words, outputs, first_bit // (32 * WORDS), WORDS), weight.groups)
    if BITS < 32:
        places = tl.arange(0, weight.groups).to(tl.uint32)[None, :] // (weight.groups // COUNT)
        shifts = tl.load(weight.shifts + ((first_bit if COUNT * BITS < 32 else 0) + places * BITS) % 32)
        entries = (entries >> shifts.to(tl.uint32, bitcast=True)).to(tl.uint8 if BITS == 8 else tl.uint16)
    return entries.to(factors.dtype, bitcast=True).to(tl.float32)


@triton.jit
def _load(weight: tl.tuple, array: tl.tensor, outputs: tl.tensor, strip: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    start = array + tl.cast(strip * weight.padded_outputs, tl.int64) * WORDS
    return tl.load(start + (outputs[:, None] * WORDS + tl.arange(0, WORDS)[None, :])).to(tl.uint32, bitcast=True)


@triton.jit
def _spread(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each column, to make so many."""
    if values.shape[1] < WIDTH:
        wide = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], WIDTH // values.shape[1]))
        values = tl.reshape(wide, (values.shape[0], WIDTH))
    return values
