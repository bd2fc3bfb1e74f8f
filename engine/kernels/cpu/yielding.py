"""Offers a compute thread's core to other processes between tasks.

The web and worker processes need a core now and then. When the system takes one in the middle of a task, every other
thread waits for that task. When a thread gives its core away between tasks, the others do its share meanwhile.
"""

import time

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.cpu.vectors import I32, I64, call_llvm, compiled, instruction, integer

# Work is counted in rows of a product, which costs nothing to measure. An offer comes about every 0.15 ms.
TASK_WORK = 5  # reading a task's weights takes as long as this many rows
WORK_BETWEEN_OFFERS = 400
# A process that always wants the core is given at most a quarter of the time, beyond what the system gives it.
SHARE = 4

_yield = instruction(types.void)(lambda b: call_llvm(b, "sched_yield", I32))


@instruction(integer)
def nanoseconds(builder: ir.IRBuilder) -> ir.Value:
    """Reads the monotonic clock."""
    moment = cgutils.alloca_once(builder, I64, size=2)
    call_llvm(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), moment)
    seconds, rest = (builder.load(builder.gep(moment, [I64(index)])) for index in range(2))
    return builder.add(builder.mul(seconds, I64(10**9)), rest)


@compiled
def offer_core(start: int, given: int) -> int:
    """Yields the core unless its share of time is spent, and returns the nanoseconds given away since `start`.

    Of those, `given` were before this call.
    """
    before = nanoseconds()
    if given * SHARE > before - start:
        return given
    _yield()
    return given + nanoseconds() - before
