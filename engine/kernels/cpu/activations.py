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
    # The normal distribution's tail is 1 / (2 * series¹⁶), to 2e-7: formula 26.2.19 of Abramowitz and Stegun.
    size, series = maximum(x, splat(0.0) - x), splat(0.0000053830)
    for coefficient in (0.0000488906, 0.0000380036, 0.0032776263, 0.0211410061, 0.0498673470, 1.0):
        series = fma(series, size, splat(coefficient))
    for _ in range(4):
        series = series * series
    return fma(size / series, splat(-0.5), maximum(x, splat(0.0)))
