"""A float32 vector of the host's width, and raw pointers, for use inside compiled code."""

import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_features = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))
CONVERTS_FLOAT16 = bool(FEATURES & {"f16c", "fp-armv8"})  # elsewhere, code that converts would not link
LANES = 16 if "avx512f" in FEATURES else 8  # on NEON a vector is two of its 32 registers

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

compiled = njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
# Numba optimises all that a function calls once more for each caller above it. Merging a caller skips one such round.
merged = njit(nogil=True, error_model="numpy", inline="always")


class VectorType(types.Type):
    """Numba's type for a vector of `LANES` float32 values."""

    def __init__(self) -> None:
        super().__init__(name="vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    """Tells Numba to keep a `VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, front_type: Any) -> None:
        super().__init__(manager, front_type, FLOATS)


vector, real, integer = VectorType(), types.float32, types.int64
pointer = types.CPointer(real)

# What these values are called in annotations. They exist only inside compiled code.
Vector = Any
Pointer = Any
Real = Any


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, *values)`, which writes LLVM instructions, into a function that compiled code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], arguments, strict=True)
            value = emit(builder, *(context.cast(builder, *conversion) for conversion in given))
            return context.get_dummy_value() if result is types.void else value

        def typed(context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typed)

    return define


def to_bits(value: float) -> int:
    """Returns a float32 as the integer that `from_bits` reads in compiled code."""
    return struct.unpack("i", struct.pack("f", value))[0]


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emits a call of an LLVM intrinsic or a C function, by its name."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits a vector that has this value in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, INTS([0] * LANES))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    # Fused wherever the target has the instruction, and nowhere on one that hasn't.
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_address(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, kind: ir.Type = FLOATS) -> ir.Value:
    """Emits a pointer to a value of type `kind`, at an index of `base`."""
    return builder.bitcast(builder.gep(base, [index]), kind.as_pointer())


def _emit_first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


def _emit_fold(builder: ir.IRBuilder, value: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    """Emits a reduction of a vector's lanes to one value, in a fixed order."""
    distance = LANES
    while distance := distance // 2:
        value = combine(value, builder.shuffle_vector(value, value, INTS([i ^ distance for i in range(LANES)])))
    return builder.extract_element(value, I32(0))


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


floats = instruction(pointer, integer)(lambda b, address: b.inttoptr(address, ir.FloatType().as_pointer()))
ints = instruction(types.CPointer(types.int32), integer)(lambda b, address: b.inttoptr(address, I32.as_pointer()))
words = instruction(types.CPointer(integer), integer)(lambda b, address: b.inttoptr(address, I64.as_pointer()))
at = instruction(pointer, pointer, integer)(lambda b, base, index: b.gep(base, [index]))
from_bits = instruction(real, integer)(lambda b, bits: b.bitcast(b.trunc(bits, I32), ir.FloatType()))

splat = instruction(vector, real)(emit_splat)
fma = instruction(vector, vector, vector, vector)(emit_fma)
maximum = instruction(vector, vector, vector)(_emit_maximum)
lane_sum = instruction(real, vector)(lambda b, value: _emit_fold(b, value, b.fadd))
lane_maximum = instruction(real, vector)(lambda b, value: _emit_fold(b, value, lambda x, y: _emit_maximum(b, x, y)))
load = instruction(vector, pointer, integer)(lambda b, base, index: b.load(emit_address(b, base, index), align=4))


@instruction(types.void, pointer, integer, vector)
def store(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store(value, emit_address(builder, base, index), align=4)


@instruction(vector, vector, vector, vector, vector)
def if_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(vector, integer, vector, vector)
def if_bit(builder: ir.IRBuilder, bits: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """Picks `then` in each lane whose bit is set, and `otherwise` in the rest."""
    own = builder.and_(emit_splat(builder, builder.trunc(bits, I32)), INTS([1 << lane for lane in range(LANES)]))
    return builder.select(builder.icmp_unsigned("!=", own, INTS([0] * LANES)), then, otherwise)


@instruction(vector, pointer, integer, integer, vector)
def _load_some(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, count: ir.Value, filler: ir.Value) -> ir.Value:
    address, lanes = emit_address(builder, base, index), _emit_first_lanes(builder, count)
    return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, I32(4), lanes, filler)


@instruction(types.void, pointer, integer, integer, vector)
def _store_some(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, count: ir.Value, value: ir.Value) -> None:
    address, lanes = emit_address(builder, base, index), _emit_first_lanes(builder, count)
    call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, I32(4), lanes)


@instruction(vector, vector)
def _shift_into_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.bitcast(value, INTS), INTS([23] * LANES)), FLOATS)


def _define_operator(symbol: Callable[..., Any], name: str) -> None:
    apply = instruction(vector, vector, vector)(lambda builder, a, b: getattr(builder, name)(a, b))

    @overload(symbol, jit_options={"forceinline": True})
    def for_vectors(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (must match the lambda's)
        return (lambda a, b: apply(a, b)) if a == vector and b == vector else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@inlined
def load_until(base: Pointer, index: int, end: int, filler: Real) -> Vector:
    """Loads a vector. Lanes from `end` on are not read, and hold `filler`."""
    return load(base, index) if index + LANES <= end else _load_some(base, index, end - index, splat(filler))


@inlined
def store_until(base: Pointer, index: int, end: int, value: Vector) -> None:
    """Stores a vector, except for the lanes from `end` on."""
    if index + LANES <= end:
        store(base, index, value)
    else:
        _store_some(base, index, end - index, value)


@inlined
def scale(source: Pointer, factor: Real, target: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store_until(target, i, width, load_until(source, i, width, 0.0) * splat(factor))


@inlined
def largest(values: Pointer, width: int) -> Real:
    peaks = splat(-np.inf)
    for i in range(0, width, LANES):
        peaks = maximum(load_until(values, i, width, -np.inf), peaks)
    return lane_maximum(peaks)


@inlined
def exp(x: Vector) -> Vector:
    """Returns e to the power of each lane, within two units in the last place.

    Below -60 it is exactly 0, which keeps slow denormals out of later sums.
    """
    bounded = if_less(splat(88.0), x, splat(88.0), x)
    rounder = splat(1.5 * 2**23 + 127)  # leaves the nearest integer, with a float's bias, in the low bits
    biased = fma(bounded, splat(1.4426950408889634), rounder)
    whole = biased - rounder
    rest = fma(whole, splat(-1.428606765330187e-06), fma(whole, splat(-0.693145751953125), bounded))  # ln 2, in two
    series = fma(splat(1 / 5040), rest, splat(1 / 720))
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return if_less(x, splat(-60.0), splat(0.0), series * _shift_into_exponent(biased))


@inlined
def silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - x))


@inlined
def exp2(x: Vector) -> Vector:
    """Returns 2 to the power of each lane, which must not be positive, within 3e-7. Below -86 it is exactly 0."""
    rounder = splat(1.5 * 2**23 + 127)
    biased = x + rounder
    rest, series = x - (biased - rounder), splat(0.00132647273)
    for coefficient in (0.00967151305, 0.0555073375, 0.240222421, 0.693146978, 1.0):
        series = fma(series, rest, splat(coefficient))
    return if_less(x, splat(-86.0), splat(0.0), series * _shift_into_exponent(biased))
