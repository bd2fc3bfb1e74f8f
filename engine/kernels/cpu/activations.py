"""GELU: in place, as a gate, and on a product's outputs while they are still in the cache.

A kind of GELU is two float32 arguments. Both approximations are x * sigmoid(slope * x + bend * x³), and without a slope
it is the exact function.
"""

from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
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

GELU_SHAPES = {"exact": (0.0, 0.0), "tanh": (1.5957691216057308, 0.07135481627260025), "quick": (1.702, 0.0)}


@compiled
def gelu(row: int, op: Pointer) -> None:
    apply_gelu(at(floats(op[0]), row * op[1]), 0, 1, op[1], op[2], op[3])


@compiled
def gated_gelu(row: int, op: Pointer) -> None:
    width = op[2]
    gates, out = at(floats(op[0]), 2 * row * width), at(floats(op[1]), row * width)
    for i in range(0, width, LANES):
        gate = _gelu(load_until(gates, i, width, 0.0), op[3], op[4])
        store_until(out, i, width, gate * load_until(at(gates, width), i, width, 0.0))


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
    return x * _normal_below(x)


@inlined
def _normal_below(x: Vector) -> Vector:
    """Returns the normal distribution function to 1e-7, by formula 26.2.17 of Abramowitz and Stegun."""
    t = splat(1.0) / fma(maximum(x, splat(0.0) - x), splat(0.2316419), splat(1.0))
    series = splat(1.330274429)
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = fma(series, t, splat(coefficient))
    tail = series * t * exp(x * x * splat(-0.5)) * splat(0.3989422804014327)
    return if_less(x, splat(0.0), tail, splat(1.0) - tail)
