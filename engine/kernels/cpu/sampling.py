"""Turns one row of logits into log-probabilities, or into a token. The filters find their cut-off without sorting."""

import numpy as np

from engine.kernels.cpu.vectors import (
    LANES,
    Pointer,
    Real,
    at,
    compiled,
    exp,
    floats,
    from_bits,
    if_bit,
    if_less,
    ints,
    lane_maximum,
    lane_sum,
    load,
    load_until,
    maximum,
    splat,
    store,
    store_until,
)
from engine.kernels.interface import NO_TOKEN

RUN = 256  # values summed in float32 before the sum moves to float64
BITS_OF_ONE = 0x3F800000


def scratch_floats(vocabulary: int) -> int:
    return vocabulary + RUN


@compiled
def log_softmax(row: int, op: Pointer, weights: Pointer) -> None:
    width = op[2]
    logits, out = at(floats(op[0]), row * width), at(floats(op[1]), row * width)
    peak = _peak(logits, width)
    log_total = splat(np.log(_mass(weights, _exponentiate(logits, width, peak, 1.0, weights), 0.0, False)))
    for i in range(0, width, LANES):
        store_until(out, i, width, load_until(logits, i, width, 0.0) - splat(peak) - log_total)


@compiled
def mask(row: int, op: Pointer) -> None:
    width, words = op[1], ints(op[2] + 4 * row * op[3])
    logits = at(floats(op[0]), row * width)
    for i in range(0, width, LANES):
        kept = if_bit(words[i // 32] >> i % 32, load_until(logits, i, width, 0.0), splat(-np.inf))
        store_until(logits, i, width, kept)


@compiled
def sample(row: int, op: Pointer, weights: Pointer) -> None:
    width = op[3]
    ints(op[2])[row] = _choose(at(floats(op[0]), row * width), width, at(floats(op[1]), row * 5), weights)


@compiled
def _choose(logits: Pointer, width: int, draw: Pointer, weights: Pointer) -> int:
    """Returns the token that a `Draw` picks, or `NO_TOKEN` if the largest logit isn't finite."""
    temperature, cut, top_k, top_p, uniform = draw[0], draw[1], draw[2], draw[3], draw[4]
    peak = _peak(logits, width)
    if not np.isfinite(peak):
        return NO_TOKEN
    if temperature == 0:
        token = 0
        while lane_maximum(load_until(logits, token, width, -np.inf)) != peak:
            token += LANES
        while logits[token] != peak:
            token += 1
        return token
    width = _exponentiate(logits, width, peak, temperature, weights)
    if top_k > 0:
        cut = max(cut, _highest_cut(weights, width, top_k, True))
    if top_p < 1:
        cut = max(cut, _highest_cut(weights, width, top_p * _mass(weights, width, cut, False), False))
    return _read_off(weights, width, cut, uniform * _mass(weights, width, cut, False))


@compiled
def _peak(logits: Pointer, width: int) -> Real:
    """Returns the largest logit, or NaN if any is NaN or positive infinity."""
    peaks, poison = splat(-np.inf), splat(0.0)
    for i in range(0, width, LANES):
        values = load_until(logits, i, width, -np.inf)
        peaks = maximum(values, peaks)
        poison = maximum(poison, if_less(values, splat(np.inf), splat(0.0), splat(1.0)))
    return np.float32(np.nan) if lane_maximum(poison) else lane_maximum(peaks)


@compiled
def _exponentiate(logits: Pointer, width: int, peak: Real, temperature: Real, weights: Pointer) -> int:
    """Writes weights from 0 to 1, padded with zeros to whole runs, and returns how many there are."""
    count = (width + RUN - 1) // RUN * RUN
    for i in range(0, count, LANES):
        store(weights, i, exp((load_until(logits, i, width, -np.inf) - splat(peak)) * splat(1 / temperature)))
    return count


@compiled
def _mass(weights: Pointer, width: int, cut: Real, counting: bool) -> float:
    """Returns the sum of the weights that reach the cut, or their number if `counting`."""
    total = 0.0
    for run in range(0, width, RUN):
        sums = splat(0.0)
        for i in range(run, run + RUN, LANES):
            weight = load(weights, i)
            sums = sums + if_less(weight, splat(cut), splat(0.0), splat(1.0) if counting else weight)
        total += lane_sum(sums)
    return total


@compiled
def _highest_cut(weights: Pointer, width: int, needed: float, counting: bool) -> Real:
    """Returns the highest cut that keeps the needed mass. It bisects the bits, which order positive floats."""
    low, high = 0, BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _mass(weights, width, from_bits(middle), counting) >= needed:
            low = middle
        else:
            high = middle - 1
    return from_bits(low)


@compiled
def _read_off(weights: Pointer, width: int, cut: Real, point: float) -> int:
    """Returns the kept token at which the running sum of weights passes `point`."""
    run, chosen = 0, 0
    for run in range(0, width, RUN):
        mass = _mass(at(weights, run), RUN, cut, False)
        if point < mass:
            break
        point -= mass
    for token in range(run, run + RUN):
        if weights[token] >= cut and weights[token] > 0:
            chosen = token
            point -= weights[token]
            if point < 0:
                break
    return chosen
