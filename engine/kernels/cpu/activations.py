"""Activations and gates: in place, between two products, and on a product's outputs while they are still in the cache.

A kind of GELU is two float32 arguments. Both approximations are x * sigmoid(slope * x + bend * x³), and without a slope
it is the exact function. SiLU has a slope of 1. A gate has a third argument: the limit of a clamped SwiGLU, or 0.
"""

from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
    Real,
    Vector,
    at,
    compiled,
    exp,
    floats,
    fma,
    from_bits,
    if_less,
    inlined,
    load_until,
    maximum,
    splat,
    store_until,
)
from engine.kernels.operands import ClampedSwiglu, Gate

GELU_SHAPES = {"exact": (0.0, 0.0), "tanh": (1.5957691216057308, 0.07135481627260025), "quick": (1.702, 0.0)}


def gate_shape(gate: Gate) -> tuple[float, float, float]:
    """Returns a gate's slope, bend and limit."""
    if isinstance(gate, ClampedSwiglu):
        return float(gate.alpha), 0.0, float(gate.limit)
    return (1.0, 0.0, 0.0) if gate == "silu" else (*GELU_SHAPES[gate], 0.0)


@compiled
def gelu(row: int, op: Pointer) -> None:
    apply_gelu(at(floats(op[0]), row * op[1]), 0, 1, op[1], op[2], op[3])


@compiled
def gated(row: int, op: Pointer) -> None:
    gate_row(at(floats(op[0]), 2 * row * op[2]), at(floats(op[1]), row * op[2]), op[2], op[3], op[4], op[5])


@compiled
def gate_row(gate_up: Pointer, out: Pointer, width: int, slope: int, bend: int, limit: int) -> None:
    """Writes the second half of a row, gated by the first."""
    most, least = splat(from_bits(limit)), splat(-from_bits(limit))
    for i in range(0, width, LANES):
        gate, up = load_until(gate_up, i, width, 0.0), load_until(at(gate_up, width), i, width, 0.0)
        if limit:
            gate, up = if_less(most, gate, most, gate), maximum(least, if_less(most, up, most, up)) + splat(1.0)
        store_until(out, i, width, _gelu(gate, slope, bend) * up)


@compiled
def multiply(row: int, op: Pointer) -> None:
    """Multiplies a row in place. `op` holds x, its width, the factors, their stride and width, and `sigmoid`."""
    width, x, factors = op[1], at(floats(op[0]), row * op[1]), at(floats(op[2]), row * op[3])
    for i in range(0, width, LANES):
        value, factor = (
            load_until(x, i, width, 0.0),
            splat(factors[0]) if op[4] == 1 else load_until(factors, i, width, 0.0),
        )
        store_until(x, i, width, value / (splat(1.0) + exp(splat(0.0) - factor)) if op[5] else value * factor)


@compiled
def soft_cap(values: Pointer, width: int, cap: Real) -> None:
    """Makes each value cap * tanh(value / cap), in place."""
    for i in range(0, width, LANES):
        grown = exp(load_until(values, i, width, 0.0) * splat(2 / cap))
        store_until(values, i, width, splat(cap) - splat(2 * cap) / (splat(1.0) + grown))


@compiled
def apply_gelu(values: Pointer, stride: int, rows: int, width: int, slope: int, bend: int) -> None:
    """Applies GELU in place, to some columns of some rows."""
    for row in range(rows):
        own = at(values, row * stride)
        for i in range(0, width, LANES):
            store_until(own, i, width, _gelu(load_until(own, i, width, 0.0), slope, bend))


@inlined
def _gelu(x: Vector, slope: int, bend: int) -> Vector:
    if slope:
        return x / (splat(1.0) + exp(splat(0.0) - x * fma(x * x, splat(from_bits(bend)), splat(from_bits(slope)))))
    # The normal distribution's tail is 1 / (2 * series¹⁶), to 2e-7: formula 26.2.19 of Abramowitz and Stegun.
    size, series = maximum(x, splat(0.0) - x), splat(0.0000053830)
    for coefficient in (0.0000488906, 0.0000380036, 0.0032776263, 0.0211410061, 0.0498673470, 1.0):
        series = fma(series, size, splat(coefficient))
    for _ in range(4):
        series = series * series
    return fma(size / series, splat(-0.5), maximum(x, splat(0.0)))
