"""The operations between the matrix products: norms, rope and pooling. Each function handles one row."""

import numpy as np
from llvmlite import ir
from numba import types

from engine.kernels.cpu.tiles import PANEL
from engine.kernels.cpu.vectors import (
    CONVERTS_FLOAT16,
    LANES,
    Pointer,
    Real,
    at,
    compiled,
    floats,
    fma,
    from_bits,
    instruction,
    integer,
    ints,
    lane_sum,
    load_until,
    maximum,
    pointer,
    real,
    scale,
    splat,
    store_until,
)
from engine.kernels.interface import BLOCK_SIZE, NO_SLOT


@compiled
def gather(row: int, op: Pointer) -> None:
    table, source, out, width = floats(op[0]), ints(op[1])[row], floats(op[2]), op[3]
    scale(at(table, source * width), 1.0, at(out, row * width), width)


@compiled
def add(row: int, op: Pointer) -> None:
    _accumulate(at(floats(op[0]), row * op[2]), at(floats(op[1]), row * op[2]), op[2])


@compiled
def add_norm(row: int, op: Pointer) -> None:
    """Adds any addend into the residual, and normalises that: by a layer norm if there is a bias, or else by RMS."""
    width = op[5]
    residual, out = at(floats(op[1]), row * op[7]), at(floats(op[4]), row * op[7])
    if op[0]:
        _accumulate(at(floats(op[0]), row * op[7]), residual, width)
    if op[6]:
        _layer_norm(residual, floats(op[2]), floats(op[6]), from_bits(op[3]), out, width)
    else:
        rms_norm(residual, floats(op[2]), from_bits(op[3]), out, width)


@compiled
def rescale(row: int, op: Pointer) -> None:
    own = at(floats(op[0]), row * op[1])
    scale(own, from_bits(op[2]), own, op[1])


@compiled
def pool(row: int, op: Pointer) -> None:
    """Writes the mean of a range of rows, added in order, or their maximum."""
    x, first, end, width = floats(op[0]), ints(op[1])[2 * row], ints(op[1])[2 * row + 1], op[3]
    out = at(floats(op[2]), row * width)
    for i in range(0, width, LANES):
        store_until(out, i, width, load_until(at(x, first * width), i, width, 0.0) if first < end else splat(0.0))
    for source in range(first + 1, end):
        for i in range(0, width, LANES):
            value, so_far = load_until(at(x, source * width), i, width, 0.0), load_until(out, i, width, 0.0)
            store_until(out, i, width, maximum(so_far, value) if op[4] else so_far + value)
    if not op[4]:
        scale(out, 1 / max(end - first, 1), out, width)


@compiled
def rotate(row: int, op: Pointer) -> None:
    heads, size = op[3], op[4]
    for head in range(heads):
        _rotate_pairs(at(floats(op[0]), row * op[1] + head * size), at(floats(op[2]), row * size), size // 2)


@compiled
def rope_and_store(row: int, op: Pointer) -> None:
    """Normalises and rotates a row's queries and keys, and writes its keys and values to the cache.

    A head's block of keys is stored as panels of positions, and its block of values as panels of channels.
    """
    queries, kv_heads, size, block_stride, head_stride = op[0], op[1], op[2], op[5], op[6]
    qkv, rotations = at(floats(op[7]), row * (queries + 2 * kv_heads) * size), at(floats(op[8]), row * size)
    slot = ints(op[9])[row] if op[9] else NO_SLOT
    for head in range(queries + kv_heads):
        channels = at(qkv, head * size)
        if op[10]:
            rms_norm(channels, floats(op[10] if head < queries else op[11]), from_bits(op[12]), channels, size)
        _rotate_pairs(channels, rotations, size // 2)
    if slot == NO_SLOT:
        return
    offset = slot % BLOCK_SIZE
    for head in range(kv_heads):
        start = slot // BLOCK_SIZE * block_stride + head * head_stride
        key, value = at(qkv, (queries + head) * size), at(qkv, (queries + kv_heads + head) * size)
        if op[14]:
            rms_norm(value, floats(op[14]), from_bits(op[12]), value, size)
        keys, values = at(floats(op[3]), start), at(floats(op[4]), start)
        first_key, first_value = offset // PANEL * size * PANEL + offset % PANEL, offset * PANEL
        if op[13] == 1:
            for i in range(size):
                keys[first_key + i * PANEL] = key[i]
            for i in range(0, size, PANEL):
                scale(at(value, i), 1.0, at(values, first_value + i * BLOCK_SIZE), min(PANEL, size - i))
        else:
            for i in range(size):
                _write_float16(keys, first_key + i * PANEL, key[i])
                _write_float16(values, first_value + i // PANEL * PANEL * BLOCK_SIZE + i % PANEL, value[i])


@instruction(types.void, pointer, integer, real)
def _write_float16(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, value: ir.Value) -> None:
    if CONVERTS_FLOAT16:
        halves = builder.bitcast(base, ir.HalfType().as_pointer())
        builder.store(builder.fptrunc(value, ir.HalfType()), builder.gep(halves, [index]))


@compiled
def _accumulate(addend: Pointer, total: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store_until(total, i, width, load_until(total, i, width, 0.0) + load_until(addend, i, width, 0.0))


@compiled
def rms_norm(x: Pointer, weight: Pointer, eps: Real, out: Pointer, width: int) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        value = load_until(x, i, width, 0.0)
        squares = fma(value, value, squares)
    factor = splat(1 / np.sqrt(lane_sum(squares) / width + eps))
    for i in range(0, width, LANES):
        store_until(out, i, width, load_until(x, i, width, 0.0) * factor * load_until(weight, i, width, 0.0))


@compiled
def _layer_norm(x: Pointer, weight: Pointer, bias: Pointer, eps: Real, out: Pointer, width: int) -> None:
    sums, squares = splat(0.0), splat(0.0)
    for i in range(0, width, LANES):
        sums = sums + load_until(x, i, width, 0.0)
    mean = np.float32(lane_sum(sums) / width)
    for i in range(0, width, LANES):
        centred = load_until(x, i, width, mean) - splat(mean)
        squares = fma(centred, centred, squares)
    factor = splat(1 / np.sqrt(lane_sum(squares) / width + eps))
    for i in range(0, width, LANES):
        normal = (load_until(x, i, width, 0.0) - splat(mean)) * factor
        store_until(out, i, width, fma(normal, load_until(weight, i, width, 0.0), load_until(bias, i, width, 0.0)))


@compiled
def _rotate_pairs(lows: Pointer, cosines: Pointer, half: int) -> None:
    """Applies rope to one head in place. Channel i pairs with channel `half` + i, and the sines follow the cosines."""
    highs, sines = at(lows, half), at(cosines, half)
    for i in range(0, half, LANES):
        low, high = load_until(lows, i, half, 0.0), load_until(highs, i, half, 0.0)
        cos, sin = load_until(cosines, i, half, 0.0), load_until(sines, i, half, 0.0)
        store_until(lows, i, half, low * cos - high * sin)
        store_until(highs, i, half, high * cos + low * sin)
