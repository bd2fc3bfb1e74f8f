"""Instructions on a slice of integer codes, and on the scales and multipliers that go with it.

A slice unpacks to 16 vectors of 16-bit words: for each pair of inputs, one for each half of the panel, in which an
output's two codes are neighbours. A code's bits are split into planes, lowest first. A plane of width w is w vectors,
whose words each hold the fields of 16 / w consecutive unpacked vectors, so only masks and shifts unpack it.
"""

from collections.abc import Callable, Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.cpu.products.layout import BFLOAT16, FLOAT16, FLOAT32
from engine.kernels.cpu.tiles import widen_bfloat16, widen_float16, widen_float32
from engine.kernels.cpu.vectors import (
    CONVERTS_FLOAT16,
    FEATURES,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    call_llvm,
    emit_address,
    emit_splat,
    instruction,
    integer,
    pointer,
    vector,
)

PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # by the bits of a code
LOOKED_UP = 7  # stands for the bits where they are 4, and the codes index a table
SLICE_VECTORS = 16

I8, I16 = ir.IntType(8), ir.IntType(16)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
halves = types.UniTuple(vector, 2)  # a value for each of a panel's outputs. Integers are held as their bits.


def emit_dot(builder: ir.IRBuilder, total: ir.Value | None, a: ir.Value, b: ir.Value) -> ir.Value:
    """Emits the sums of neighbouring 16-bit products, added to any `total`."""
    if total is not None and "avx512vnni" in FEATURES:  # LLVM would use two instructions, for their latency
        kind = ir.FunctionType(INTS, [INTS, SHORTS, SHORTS])
        return builder.asm(kind, "vpdpwssd $3, $2, $0", "=v,0,v,v", [total, a, b], side_effect=False)
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    sums = builder.add(*(builder.shuffle_vector(products, products, INTS([*range(i, 2 * LANES, 2)])) for i in (0, 1)))
    return sums if total is None else builder.add(total, sums)


def emit_pair(builder: ir.IRBuilder, inputs: ir.Value, index: int) -> ir.Value:
    """Emits a vector that repeats one pair of 16-bit inputs."""
    return builder.bitcast(emit_splat(builder, builder.load(emit_address(builder, inputs, I64(index), I32))), SHORTS)


def _shorts(value: int) -> ir.Constant:
    return SHORTS([value] * 2 * LANES)


def _emit_lookup(builder: ir.IRBuilder, table: ir.Value, codes: ir.Value) -> ir.Value:
    entries = builder.load(builder.inttoptr(table, ir.VectorType(I8, 16).as_pointer()), align=1)
    if ("avx512bw" if LANES == 16 else "avx2") in FEATURES:
        repeated = builder.shuffle_vector(entries, entries, ir.VectorType(I32, 4 * LANES)([*range(16)] * (LANES // 4)))
        indexes = builder.bitcast(builder.or_(codes, _shorts(-(2**15))), BYTES)  # that bit zeroes a word's high byte
        name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
        return builder.bitcast(call_llvm(builder, name, BYTES, repeated, indexes), SHORTS)
    found = ir.Constant(ir.VectorType(I8, 2 * LANES), ir.Undefined)
    for lane in map(I32, range(2 * LANES)):
        entry = builder.extract_element(entries, builder.extract_element(codes, lane))
        found = builder.insert_element(found, entry, lane)
    return builder.zext(found, SHORTS)


def _emit_unpacked(builder: ir.IRBuilder, codes: ir.Value, bits: int) -> Iterator[ir.Value]:
    """Emits the unpacked vectors of a slice, each when it is asked for."""
    planes = [builder.load(emit_address(builder, codes, I64(i * LANES), SHORTS), align=4) for i in range(bits)]
    for index in range(SLICE_VECTORS):
        whole, done = _shorts(0), 0
        for width in PLANES[bits]:
            place, field = divmod(index, SLICE_VECTORS // width)
            shift = builder.lshr if field * width >= done else builder.shl
            moved = shift(planes[done + place], _shorts(abs(field * width - done)))
            whole = builder.or_(whole, builder.and_(moved, _shorts((2**width - 1) << done)))
            done += width
        yield whole


def _for_each_coding(
    builder: ir.IRBuilder, coding: ir.Value, table: ir.Value, codes: ir.Value, use: Callable[[Iterator[ir.Value]], None]
) -> None:
    """Emits a switch on the codes' bits, each case of which gives `use` the slice's values."""
    end = builder.append_basic_block()
    cases = builder.switch(coding, end)
    for bits in (*PLANES, LOOKED_UP):
        cases.add_case(bits, block := builder.append_basic_block())
        builder.position_at_end(block)
        values = _emit_unpacked(builder, codes, 4 if bits == LOOKED_UP else bits)
        use((_emit_lookup(builder, table, one) for one in values) if bits == LOOKED_UP else values)
        builder.branch(end)
    builder.position_at_end(end)


def _emit_halves(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    return cgutils.pack_array(builder, [builder.bitcast(one, FLOATS) for one in values])


def _emit_integers(builder: ir.IRBuilder, both: ir.Value) -> list[ir.Value]:
    return [builder.bitcast(one, INTS) for one in cgutils.unpack_tuple(builder, both, 2)]


def _emit_multipliers(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    places = (emit_address(builder, row, I64(half * LANES // 4), ir.VectorType(I8, LANES)) for half in (0, 1))
    return [builder.sext(builder.load(place, align=1), INTS) for place in places]


@instruction(halves, integer, integer, pointer, pointer, halves)
def add_slice(
    builder: ir.IRBuilder, coding: ir.Value, table: ir.Value, codes: ir.Value, inputs: ir.Value, sums: ir.Value
) -> ir.Value:
    """Adds the products of a slice's values and one row's 16-bit inputs to integer sums."""
    totals = [cgutils.alloca_once_value(builder, one) for one in _emit_integers(builder, sums)]

    def multiply(values: Iterator[ir.Value]) -> None:
        chains = [builder.load(totals[0]), builder.load(totals[1]), None, None]  # four, so that few wait
        for index, value in enumerate(values):
            chains[index % 4] = emit_dot(builder, chains[index % 4], emit_pair(builder, inputs, index // 2), value)
        for half, total in enumerate(totals):
            builder.store(builder.add(chains[half], chains[2 + half]), total)

    _for_each_coding(builder, coding, table, codes, multiply)
    return _emit_halves(builder, [builder.load(total) for total in totals])


@instruction(types.void, integer, integer, pointer, integer, halves, pointer)
def expand_slice(builder: ir.IRBuilder, coding: ir.Value, table: ir.Value, codes: ir.Value, *given: ir.Value) -> None:
    """Writes (value - zero) * multiplier for each of a slice's codes, as 16-bit integers."""
    zero, multipliers, target = given
    twice = ir.VectorType(I32, 2 * LANES)([i // 2 * 2 for i in range(2 * LANES)])  # each low half, for both of a pair
    words = (emit_splat(builder, builder.trunc(zero, I32)), *_emit_integers(builder, multipliers))
    zeros, *factors = (builder.shuffle_vector(*[builder.bitcast(one, SHORTS)] * 2, twice) for one in words)

    def write(values: Iterator[ir.Value]) -> None:
        for index, value in enumerate(values):
            product = builder.mul(builder.sub(value, zeros), factors[index % 2])
            builder.store(product, emit_address(builder, target, I64(index * LANES), SHORTS), align=4)

    _for_each_coding(builder, coding, table, codes, write)


@instruction(halves, integer)
def repeat_integer(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _emit_halves(builder, [emit_splat(builder, builder.trunc(value, I32))] * 2)


@instruction(halves, pointer)
def read_multipliers(builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
    return _emit_halves(builder, _emit_multipliers(builder, row))


@instruction(halves, halves, halves)
def add_integers(builder: ir.IRBuilder, *both: ir.Value) -> ir.Value:
    return _emit_halves(builder, list(map(builder.add, *(_emit_integers(builder, one) for one in both))))


@instruction(halves, halves, halves)
def multiply_integers(builder: ir.IRBuilder, *both: ir.Value) -> ir.Value:
    return _emit_halves(builder, list(map(builder.mul, *(_emit_integers(builder, one) for one in both))))


@instruction(halves, halves)
def to_floats(builder: ir.IRBuilder, integers: ir.Value) -> ir.Value:
    return _emit_halves(builder, [builder.sitofp(one, FLOATS) for one in _emit_integers(builder, integers)])


@instruction(halves, pointer, integer)
def read_floats(builder: ir.IRBuilder, row: ir.Value, encoding: ir.Value) -> ir.Value:
    """Reads a row of a panel as float32."""
    readers = {FLOAT32: widen_float32, BFLOAT16: widen_bfloat16} | (
        {FLOAT16: widen_float16} if CONVERTS_FLOAT16 else {}
    )
    result = cgutils.alloca_once(builder, ir.ArrayType(FLOATS, 2))
    for own, widen in readers.items():
        with builder.if_then(builder.icmp_signed("==", encoding, I64(own))):
            builder.store(_emit_halves(builder, widen(builder, row)), result)
    return builder.load(result)
