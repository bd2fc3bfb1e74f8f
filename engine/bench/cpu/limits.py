"""Measures the best that this machine's cores can do at reading memory, and at multiplying and adding."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from engine.host.machine import usable_cores
from engine.kernels.cpu.memory import zeros
from engine.kernels.cpu.vectors import LANES, floats, fma, lane_sum, load, splat

BYTES = 2**30  # far more than any cache holds
STREAMS = 8
ROUNDS = 2**25
CHAINS = 12
TRIES = 5


class MachineLimits(NamedTuple):
    """A machine's peak memory bandwidth and arithmetic rate."""

    bytes_per_second: float
    flops: float


def measure_limits() -> MachineLimits:
    """Returns the best of a few tries, on as many threads as an engine would use."""
    threads, memory = usable_cores(), zeros(BYTES // 4, np.float32)
    memory.fill(1)
    share = len(memory) // threads // 1024 * 1024

    def best_seconds(work: Callable[[int], object]) -> float:
        tries = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(TRIES + 1):  # the first compiles
                start = time.perf_counter()
                list(pool.map(work, range(threads)))
                tries.append(time.perf_counter() - start)
        return min(tries)

    reading = best_seconds(lambda thread: _read(memory.ctypes.data + 4 * thread * share, share))
    adding = best_seconds(lambda thread: _multiply_and_add(ROUNDS, 0.5 + thread / threads / 4))
    return MachineLimits(4 * threads * share / reading, 2 * threads * ROUNDS * CHAINS * LANES / adding)


@njit(nogil=True)
def _read(address: int, count: int) -> Any:
    """Sums memory in several streams at once, which keeps more reads on their way than one does."""
    values, part, total = floats(address), count // STREAMS, splat(0.0)
    for i in range(0, part, LANES):
        across = load(values, i)
        for stream in range(1, STREAMS):
            across = across + load(values, i + stream * part)
        total = total + across
    return lane_sum(total)


@njit(nogil=True)
def _multiply_and_add(rounds: int, factor: float) -> Any:
    """Runs `CHAINS` chains of multiply-adds. They start apart, so that none can be folded into another."""
    x = splat(factor)
    a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    g, h, i, j, k, m = splat(7.0), splat(8.0), splat(9.0), splat(10.0), splat(11.0), splat(12.0)
    for _ in range(rounds):
        a, b, c, d, e, f = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x), fma(f, x, x)
        g, h, i, j, k, m = fma(g, x, x), fma(h, x, x), fma(i, x, x), fma(j, x, x), fma(k, x, x), fma(m, x, x)
    return lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)
