"""Widens FP8 weights to float32, a chunk at a time, for the float product."""

from llvmlite import ir

from engine.kernels.cpu.products.codes import I8
from engine.kernels.cpu.products.layout import SLICE, Layout
from engine.kernels.cpu.tiles import PANEL
from engine.kernels.cpu.vectors import (
    FLOATS,
    INTS,
    LANES,
    Pointer,
    at,
    compiled,
    emit_address,
    emit_fma,
    instruction,
    integer,
    load,
    pointer,
    store,
    vector,
)


@instruction(vector, pointer, integer)
def _read(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    """Reads float8_e4m3fn values. No step makes a float32 denormal, which would be slow."""
    stored = builder.load(emit_address(builder, base, index, ir.VectorType(I8, LANES)), align=1)
    bits = builder.shl(builder.sext(stored, INTS), INTS([20] * LANES))
    rebiased = builder.add(builder.and_(bits, INTS([0x7F << 20] * LANES)), INTS([(127 - 7) << 23] * LANES))
    normal = builder.bitcast(rebiased, FLOATS)
    denormal = emit_fma(builder, normal, FLOATS([2.0] * LANES), FLOATS([-(2.0**-6)] * LANES))
    size = builder.select(builder.fcmp_ordered("<", denormal, normal), denormal, normal)
    sign = builder.and_(bits, INTS([-(2**31)] * LANES))
    return builder.bitcast(builder.or_(builder.bitcast(size, INTS), sign), FLOATS)


@compiled
def expand(layout: Layout, chunk: Pointer, inputs: int, target: Pointer) -> None:
    """Writes the first inputs of one chunk of a panel as a float32 panel, with their scales multiplied in."""
    block = layout.block_slices * SLICE
    for first in range(0, inputs, block):
        low, high, chunk = load(chunk, 0), load(chunk, LANES), at(chunk, layout.header_words)
        for index in range(first, min(first + block, inputs)):
            store(target, index * PANEL, _read(chunk, 0) * low)
            store(target, index * PANEL + LANES, _read(chunk, LANES // 4) * high)
            chunk = at(chunk, PANEL // 4)
