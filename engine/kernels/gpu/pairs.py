"""Single instructions on 32-bit words that hold two 16-bit floats, which Triton would compute one at a time.

Triton's interpreter runs no assembly, so each is also written out in plain operations.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Returns a * b + c for each half, rounded once."""
    if INTERPRETED:
        low = _widened(a, HALF) * _widened(b, HALF) + _widened(c, HALF)
        high = _widened(a >> 16, HALF) * _widened(b >> 16, HALF) + _widened(c >> 16, HALF)
        word = _narrowed(high, HALF) << 16 | _narrowed(low, HALF)
    elif HALF.is_bf16():
        word = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        word = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    return word


@triton.jit
def twice(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Rounds float32 values, and returns each in both halves of a word."""
    if INTERPRETED:
        word = _narrowed(x, HALF) * 0x10001
    elif HALF.is_bf16():
        word = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [x], tl.uint32, True, 1)
    else:
        word = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $1;", "=r,f", [x], tl.uint32, True, 1)
    return word


@triton.jit
def and_xor(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Returns (a & b) ^ c, which the compiler would make two instructions where b and c are constants."""
    if INTERPRETED:
        word = a & b ^ c
    else:  # the truth table is that expression of 0xF0, 0xCC and 0xAA
        word = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    return word


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Returns the four of two words' eight bytes that the low nibbles of `picks` name. Each must be under 8."""
    if INTERPRETED:
        both, word = high.to(tl.uint64) << 32 | low.to(tl.uint64), constant(0)
        for place in tl.static_range(4):
            word |= (both >> (picks >> 4 * place & 15).to(tl.uint64) * 8 & 0xFF).to(tl.uint32) << 8 * place
    else:
        word = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], tl.uint32, True, 1)
    return word


@triton.jit
def constant(BITS: tl.constexpr) -> tl.tensor:
    """Returns an integer's lowest 32 bits as a word."""
    return tl.full((), BITS & 0xFFFFFFFF, tl.uint32)


@triton.jit
def _widened(word: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if HALF.is_bf16():
        x = (word << 16).to(tl.float32, bitcast=True)
    else:
        x = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return x


@triton.jit
def _narrowed(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if HALF.is_bf16():
        bits = x.to(tl.uint32, bitcast=True)
        word = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and from halfway to the even
    else:
        word = x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
    return word
