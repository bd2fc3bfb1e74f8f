"""The gated delta rule for one sequence and one key head, with the value heads that share it.

Tokens are taken one at a time, in a prompt as in an answer, so a row's result doesn't depend on where chunks end.
A head's state is panels of value channels, each [key size, PANEL].
"""

import math
from typing import NamedTuple

import numpy as np

from engine.kernels.cpu.rowwise import rms_norm
from engine.kernels.cpu.tiles import LINE_WORDS, PANEL, prefetch_line
from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
    Real,
    at,
    compiled,
    floats,
    fma,
    from_bits,
    inlined,
    ints,
    lane_sum,
    load,
    load_until,
    scale,
    silu,
    splat,
    store,
    store_until,
)
from engine.kernels.interface import NO_SLOT
from engine.kernels.operands import DeltaHeads, StateSpan

SPAN_WORDS = len(StateSpan._fields)


class Inputs(NamedTuple):
    """One sequence's inputs of the convolution: its rows in the step, and those before them."""

    rows: Pointer
    stride: int
    recent: Pointer
    is_new: bool  # so those before are zeros
    channels: int
    taps: int


def scratch_floats(heads: DeltaHeads) -> int:
    """Returns the scratch memory that one thread needs for `gated_delta`, in floats."""
    return 2 * (heads.key_size + heads.value_size + PANEL)


@compiled
def gated_delta(task: int, op: Pointer, scratch: Pointer) -> None:
    """Runs one task. `op` holds the tensors, then the five sizes of `DeltaHeads`, then the fields of `DeltaRule`."""
    key_heads, value_heads, key_size, value_size, taps = op[5], op[6], op[7], op[8], op[9]
    span, head, group = ints(op[2] + 4 * SPAN_WORDS * (task // key_heads)), task % key_heads, value_heads // key_heads
    first_row, rows, source, target, checkpoint = span[0], span[1], span[2], span[3], span[4]
    if not rows:
        return
    keys_width, values_width = key_heads * key_size, value_heads * value_size
    channels, padded = 2 * keys_width + values_width, (value_size + PANEL - 1) // PANEL * PANEL
    stride, state_words = channels + values_width + 2 * value_heads, key_size * padded
    matrices, recent, is_new = at(floats(op[3]), head * group * state_words), floats(op[4]), source == NO_SLOT
    before = at(recent, max(source, 0) * (taps - 1) * channels)
    given = Inputs(at(floats(op[0]), first_row * stride), stride, before, is_new, channels, taps)
    values, results = scratch, at(scratch, padded)
    queries, keys = at(results, padded), at(results, padded + key_size)
    state = at(matrices, target * value_heads * state_words)
    earlier = state if is_new else at(matrices, source * value_heads * state_words)
    for i in range(0, group * state_words if is_new else 0, LANES):
        store(state, i, splat(0.0))
    for i in range(0, padded, LANES):
        store(values, i, splat(0.0))

    for row in range(rows):
        _convolve(given, floats(op[10]), row, head * key_size, key_size, queries)
        _convolve(given, floats(op[10]), row, keys_width + head * key_size, key_size, keys)
        scale(queries, 1 / np.sqrt((_dot(queries, queries, key_size) + 1e-6) * key_size), queries, key_size)
        scale(keys, 1 / np.sqrt(_dot(keys, keys, key_size) + 1e-6), keys, key_size)
        overlap, gates = _dot(queries, keys, key_size), at(given.rows, row * stride + channels)
        for member in range(group):
            own = head * group + member
            _convolve(given, floats(op[10]), row, 2 * keys_width + own * value_size, value_size, values)
            strength = np.float32(1 / (1 + math.exp(-gates[values_width + own])))
            decay = _decay(gates[values_width + value_heads + own] + floats(op[12])[own], floats(op[11])[own])
            for first in range(0, padded, PANEL):
                place = member * state_words + first * key_size
                panel = (at(earlier, place), at(state, place), at(values, first), at(results, first))
                _update(panel, queries, keys, key_size, (decay, strength, overlap))
            rms_norm(results, floats(op[13]), from_bits(op[14]), results, value_size)
            out = at(floats(op[1]), (first_row + row) * values_width + own * value_size)
            for i in range(0, value_size, LANES):
                gate = load_until(at(gates, own * value_size), i, value_size, 0.0)
                store_until(out, i, value_size, load(results, i) * silu(gate))
        earlier = state
        if checkpoint != NO_SLOT and row + 1 == span[5]:
            scale(state, 1.0, at(matrices, checkpoint * value_heads * state_words), group * state_words)

    for slot, end in ((checkpoint, span[5]), (target, rows)):  # the target last, since it may be the source
        if slot != NO_SLOT:
            kept = at(recent, slot * (taps - 1) * channels)
            _keep(given, end, head * key_size, key_size, kept)
            _keep(given, end, keys_width + head * key_size, key_size, kept)
            _keep(given, end, 2 * keys_width + head * group * value_size, group * value_size, kept)


@inlined
def _decay(time: Real, rate: Real) -> Real:
    """Returns exp(rate * softplus(time)). Below -60 it is exactly 0, which keeps slow denormals out of the state."""
    exponent = rate * (time if time > 20 else math.log1p(math.exp(time)))
    return np.float32(0 if exponent < -60 else math.exp(exponent))


@compiled
def _update(panel: tuple[Pointer, ...], queries: Pointer, keys: Pointer, size: int, factors: tuple[Real, ...]) -> None:
    """Takes one token into a panel of a state, and writes what the query reads from the new state.

    That follows from the old one: q S' = decay * q S + (q k) * change.
    """
    (earlier, state, values, results), (decay, strength, overlap) = panel, factors
    known_low = known_high = read_low = read_high = splat(0.0)
    for i in range(size):
        low, high, key, query = (
            load(earlier, i * PANEL),
            load(earlier, i * PANEL + LANES),
            splat(keys[i]),
            splat(queries[i]),
        )
        known_low, known_high = fma(low, key, known_low), fma(high, key, known_high)
        read_low, read_high = fma(low, query, read_low), fma(high, query, read_high)
        prefetch_line(earlier, (size + i) * PANEL)
    kept = splat(decay)
    change_low = (load(values, 0) - known_low * kept) * splat(strength)
    change_high = (load(values, LANES) - known_high * kept) * splat(strength)
    store(results, 0, fma(change_low, splat(overlap), read_low * kept))
    store(results, LANES, fma(change_high, splat(overlap), read_high * kept))
    for i in range(size):
        store(state, i * PANEL, fma(splat(keys[i]), change_low, load(earlier, i * PANEL) * kept))
        store(state, i * PANEL + LANES, fma(splat(keys[i]), change_high, load(earlier, i * PANEL + LANES) * kept))
        prefetch_line(earlier, (size + i) * PANEL + LINE_WORDS)


@inlined
def _row(given: Inputs, row: int) -> Pointer:
    """Returns a row of inputs, which is negative for one before the step."""
    return at(given.rows, row * given.stride) if row >= 0 else at(given.recent, (row + given.taps - 1) * given.channels)


@compiled
def _convolve(given: Inputs, weights: Pointer, row: int, first: int, width: int, out: Pointer) -> None:
    """Writes SiLU of the convolution, for some channels of one row."""
    oldest = row + 1 - given.taps
    for i in range(0, width, LANES):
        total = splat(0.0)
        for tap in range(max(-oldest, 0) if given.is_new else 0, given.taps):
            weight = load_until(at(weights, tap * given.channels + first), i, width, 0.0)
            total = fma(load_until(at(_row(given, oldest + tap), first), i, width, 0.0), weight, total)
        store_until(out, i, width, silu(total))


@compiled
def _keep(given: Inputs, end: int, first: int, width: int, kept: Pointer) -> None:
    """Stores some channels of the last inputs before row `end`."""
    for place, row in enumerate(range(end + 1 - given.taps, end)):
        for i in range(0, width, LANES):
            value = splat(0.0) if row < 0 and given.is_new else load_until(at(_row(given, row), first), i, width, 0.0)
            store_until(at(kept, place * given.channels + first), i, width, value)


@compiled
def _dot(a: Pointer, b: Pointer, width: int) -> Real:
    total = splat(0.0)
    for i in range(0, width, LANES):
        total = fma(load_until(a, i, width, 0.0), load_until(b, i, width, 0.0), total)
    return lane_sum(total)
