"""Packs quantized weights into the 32-bit words that the GPU's kernels read, with no value or scale changed.

Every array is int32 [strips, outputs, words], so what a tile of outputs needs of one strip of inputs is contiguous.
Scales lie in words too, because Triton loads nothing narrower than 4 bytes ahead of its use.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.weights import Fp8Weight, GroupedWeight, QuantizedWeight

STRIP = 128  # inputs
OUTPUT_MULTIPLE = 128  # outputs are padded to this, so that no load of weights needs a mask
WHOLE_ROW = 2**30  # the span of a factor that all inputs share, which spares a compilation for each width
CHUNK_VALUES = 2**25  # packed at a time
LARGEST_FP8 = 448
LARGEST_EXPONENT = 14  # of a weight in its unit, which leaves float16 room below for the smallest scales
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}  # a code's low and high bits
TYPES = {torch.int8: tl.int8, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Plane(NamedTuple):
    """Some bits of every code. A word has even inputs in its low half and odd ones in its high half."""

    words: Tensor
    bits: tl.constexpr


class Factors(NamedTuple):
    """Scales, offsets or multipliers, one for each `span` of inputs. Several strips may share a word."""

    words: Tensor
    span: tl.constexpr  # divides a strip, or is a multiple of one
    dtype: tl.constexpr
    bits: tl.constexpr  # of each


class PackedWeight(NamedTuple):
    """A quantized matrix as the kernels' argument. Its parts mean what those of a `GroupedWeight` do."""

    low: Plane
    high: Plane | None
    scales: Factors
    multipliers: Factors | None
    offsets: Factors | None  # None beside offset multipliers stands for the scales, as with zero points
    offset_multipliers: Factors | None
    is_fp8: tl.constexpr
    table: tl.constexpr  # 16 bytes in one integer, each a value plus 128, or 0 for no table
    bits: tl.constexpr  # of a code, after any table
    zero: tl.constexpr  # likewise
    groups: tl.constexpr  # in a strip, each of which has one scale and one offset
    padded_outputs: int
    per_unit: Tensor  # float32 [1]: the power of two that keeps weights and scales within float16's range
    shifts: Tensor  # the numbers from 0 to 31


def pack(weight: QuantizedWeight, device: torch.device) -> PackedWeight:
    """Returns a weight packed on a device. Its columns stay in the order of its codes."""
    if isinstance(weight, Fp8Weight):
        codes, bits, table, zero = weight.values, 8, 0, 0
        parts: list[tuple[Tensor | None, int]] = [(weight.scales, weight.block), *[(None, 0)] * 3]
    else:
        codes, bits, zero = weight.codes, weight.bits, weight.zero
        table = int.from_bytes(bytes(value + 128 for value in weight.table or ()), "little")
        parts = [(weight.scales, weight.block), (weight.multipliers, weight.group), *_offsets(weight)]
    low, high = _planes(codes, bits, device)
    factors = [None if one is None else _factors(one.to(device), span, codes.shape[1]) for one, span in parts]
    scales, multipliers, offsets, offset_multipliers = factors
    assert scales is not None
    exponent = min(LARGEST_EXPONENT - math.frexp(_bound(weight))[1], 60)
    return PackedWeight(
        low=low,
        high=high,
        scales=scales,
        multipliers=multipliers,
        offsets=offsets,
        offset_multipliers=offset_multipliers,
        is_fp8=tl.constexpr(isinstance(weight, Fp8Weight)),
        table=tl.constexpr(table),
        bits=tl.constexpr(8 if table else bits),
        zero=tl.constexpr(128 if table else zero),
        groups=tl.constexpr(max(max(STRIP // one.span.value, 1) for one in factors if one)),
        padded_outputs=low.words.shape[1],
        per_unit=torch.full((1,), 2.0**exponent, dtype=torch.float32, device=device),
        shifts=torch.arange(32, dtype=torch.int32, device=device),
    )


def padded(outputs: int) -> int:
    """Returns a number of outputs as they are packed."""
    return outputs + -outputs % OUTPUT_MULTIPLE


def stack(whole: PackedWeight | None, one: PackedWeight, index: int, count: int) -> PackedWeight:
    """Copies one of `count` weights of the same layout into a weight that has all their padded outputs end to end.

    Returns that weight, which it makes if `whole` is None.
    """
    if whole is None:
        roomy: dict[str, Any] = {
            name: part._replace(words=part.words.repeat(1, count, 1)) for name, part in _arrays(one).items()
        }
        whole = one._replace(**roomy, padded_outputs=count * one.padded_outputs)
    if one.offsets and not whole.offsets:  # so far they only repeated the scales
        whole = whole._replace(offsets=whole.scales._replace(words=whole.scales.words.clone()))
    outputs = slice(index * one.padded_outputs, (index + 1) * one.padded_outputs)
    for name, part in _arrays(whole).items():
        part.words[:, outputs] = (getattr(one, name) or one.scales).words
    return whole._replace(per_unit=torch.minimum(whole.per_unit, one.per_unit))


def nbytes(weight: PackedWeight) -> int:
    """Returns the memory of the codes and their scales."""
    return sum(part.words.nbytes for part in _arrays(weight).values())


def _arrays(weight: PackedWeight) -> dict[str, Plane | Factors]:
    return {name: part for name, part in weight._asdict().items() if isinstance(part, Plane | Factors)}


def _offsets(weight: GroupedWeight) -> list[tuple[Tensor | None, int]]:
    """Returns the offsets and their multipliers with their spans, without offsets that only repeat the scales."""
    if weight.offsets is None:
        return [(None, 0)] * 2
    repeated = weight.offset_multipliers is not None and torch.equal(weight.offsets, weight.scales)
    return [(None if repeated else weight.offsets, weight.block), (weight.offset_multipliers, weight.group)]


def _planes(codes: Tensor, bits: int, device: torch.device) -> tuple[Plane, Plane | None]:
    (outputs, inputs), (low_bits, high_bits) = codes.shape, PLANES[bits]
    shape = (-(-inputs // STRIP), padded(outputs))
    low, high = (torch.zeros(*shape, STRIP * n // 32, dtype=torch.int32, device=device) for n in PLANES[bits])
    rows = max(CHUNK_VALUES // inputs, 1)
    for first in range(0, outputs, rows):
        chunk = functional.pad(codes[first : first + rows].to(device), (0, -inputs % STRIP))
        low[:, first : first + len(chunk)] = _words(chunk & (2**low_bits - 1), low_bits)
        if high_bits:
            high[:, first : first + len(chunk)] = _words(chunk >> low_bits, high_bits)
    return Plane(low, tl.constexpr(low_bits)), Plane(high, tl.constexpr(high_bits)) if high_bits else None


def _words(codes: Tensor, bits: int) -> Tensor:
    """Returns whole strips of narrow codes as [strips, outputs, words]."""
    places = codes.reshape(-1, 2, 8 // bits, 2)  # word, byte of a half, place in the byte, half
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None]
    packed = (places << shifts).sum(2, dtype=torch.uint8).transpose(1, 2).flatten()
    return packed.view(torch.int32).view(len(codes), -1, STRIP * bits // 32).transpose(0, 1)


def _factors(values: Tensor, span: int, inputs: int) -> Factors:
    if span >= inputs:
        span = WHOLE_ROW
    elif span % STRIP:
        values, span = values.repeat_interleave(span // math.gcd(span, STRIP), dim=1), math.gcd(span, STRIP)
    together = max(STRIP // span, 4 // values.itemsize)  # a strip's, or a word's
    values = functional.pad(values, (0, -values.shape[1] % together, 0, -len(values) % OUTPUT_MULTIPLE))
    words = values.flatten().view(torch.int32).view(len(values), -1, together * values.itemsize // 4)
    dtype, bits = tl.constexpr(TYPES[values.dtype]), tl.constexpr(8 * values.itemsize)
    return Factors(words.transpose(0, 1).contiguous(), tl.constexpr(span), dtype, bits)


def _bound(weight: QuantizedWeight) -> float:
    """Returns a size that no weight exceeds."""

    def largest(values: Tensor | None) -> float:
        return 1 if values is None else max(abs(float(end)) for end in values.aminmax())

    if isinstance(weight, Fp8Weight):
        return LARGEST_FP8 * largest(weight.scales)
    value = 128 if weight.table else 2**weight.bits + abs(weight.zero)
    offset = 0 if weight.offsets is None else largest(weight.offsets) * largest(weight.offset_multipliers)
    return value * largest(weight.scales) * largest(weight.multipliers) + offset
