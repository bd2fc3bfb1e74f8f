"""The operations that only vision towers need: GELU, rope on its own, and attention with no cache or mask."""

import numpy as np

from engine.kernels.cpu.attention import SCORE_STRIDE, SEGMENT, fill, padded, weigh
from engine.kernels.cpu.rowwise import rotate_pairs
from engine.kernels.cpu.tiles import PANEL, product_float32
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
    scale,
    splat,
    store_until,
)

TASK_QUERIES = 24


def scratch_floats(size: int) -> int:
    return SEGMENT + TASK_QUERIES * (2 * padded(size) + SCORE_STRIDE + 2)


@compiled
def gelu(row: int, op: Pointer) -> None:
    """Applies GELU to a row in place.

    Both approximations are x * sigmoid(slope * x + bend * x³), and without a slope it is the exact function.
    """
    width, slope, bend = op[1], splat(from_bits(op[2])), splat(from_bits(op[3]))
    values = at(floats(op[0]), row * width)
    for i in range(0, width, LANES):
        x = load_until(values, i, width, 0.0)
        if op[2]:
            store_until(values, i, width, x / (splat(1.0) + exp(splat(0.0) - x * fma(x * x, bend, slope))))
        else:
            store_until(values, i, width, x * _normal_below(x))


@inlined
def _normal_below(x: Vector) -> Vector:
    """Returns the normal distribution function to 1e-7, by formula 26.2.17 of Abramowitz and Stegun."""
    t = splat(1.0) / fma(maximum(x, splat(0.0) - x), splat(0.2316419), splat(1.0))
    series = splat(1.330274429)
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = fma(series, t, splat(coefficient))
    tail = series * t * exp(x * x * splat(-0.5)) * splat(0.3989422804014327)
    return if_less(x, splat(0.0), tail, splat(1.0) - tail)


@compiled
def rotate(row: int, op: Pointer) -> None:
    heads, size = op[3], op[4]
    for head in range(heads):
        rotate_pairs(at(floats(op[0]), row * op[1] + head * size), at(floats(op[2]), row * size), size // 2)


@compiled
def pack_keys(row: int, op: Pointer) -> None:
    """Copies a row's keys and values to the layout that `attend` reads.

    Each group and head has its keys as panels of positions, and then its values as panels of channels.
    """
    heads, size, width, count, slots = op[1], op[2], op[3], op[4], op[5]
    group, slot = row // count, row % count
    for head in range(heads):
        key, value = at(floats(op[6]), row * op[7] + head * size), at(floats(op[8]), row * op[9] + head * size)
        own = at(floats(op[0]), (group * heads + head) * slots * (size + width))
        keys, values = at(own, slot // PANEL * size * PANEL + slot % PANEL), at(own, slots * size + slot * PANEL)
        for i in range(size):
            keys[i * PANEL] = key[i]
        for i in range(0, size, PANEL):
            scale(at(value, i), 1.0, at(values, i * slots), min(PANEL, size - i))


@compiled
def attend(task: int, op: Pointer, scratch: Pointer) -> None:
    """Runs one task, which is some of a group's queries for one head. Tasks that share their keys are neighbours."""
    heads, size, width, count, slots, query_stride, asking = op[1], op[2], op[3], op[4], op[5], op[7], op[9]
    per_head = (asking + TASK_QUERIES - 1) // TASK_QUERIES
    pair, start = task // per_head, task % per_head * TASK_QUERIES
    first, head, rows = pair // heads * asking + start, pair % heads, min(TASK_QUERIES, asking - start)
    keys = at(floats(op[0]), pair * slots * (size + width))
    values = at(keys, slots * size)

    zeros, queries = scratch, at(scratch, SEGMENT)
    sums = at(queries, rows * width)
    scores = at(sums, rows * width)
    peaks = at(scores, rows * SCORE_STRIDE)
    totals = at(peaks, rows)
    fill(zeros, 0, SEGMENT, 0.0)
    fill(sums, 0, rows * width, 0.0)
    for row in range(rows):
        source = at(floats(op[6]), (first + row) * query_stride + head * size)
        scale(source, 1 / np.sqrt(size), at(queries, row * width), size)
        peaks[row], totals[row] = -np.inf, 0.0

    for low in range(0, count, SEGMENT):
        depth = min(SEGMENT, count - low)
        panels, right = (depth + PANEL - 1) // PANEL, (at(keys, low * size), size * PANEL)
        product_float32(rows, panels, size, (queries, width), right, (zeros, 0), (scores, SCORE_STRIDE), right, 0)
        for row in range(rows):
            mine = at(scores, row * SCORE_STRIDE)
            fill(mine, depth, panels * PANEL, -np.inf)
            weigh(mine, depth, at(peaks, row), at(totals, row), at(sums, row * width), width)
        panels, right = width // PANEL, (at(values, low * PANEL), slots * PANEL)
        product_float32(rows, panels, depth, (scores, SCORE_STRIDE), right, (sums, width), (sums, width), right, 0)

    for row in range(rows):
        scale(at(sums, row * width), 1 / totals[row], at(floats(op[8]), ((first + row) * heads + head) * size), size)
