"""Runs a list of operations on several threads in one compiled call, so that no Python runs inside a step.

An operation is cut into tasks. Each thread takes its own share first and then helps with the others', and moves on once
every task is done. No thread waits for another to arrive, so one that wakes late or loses its core costs little.
"""

import functools
import hashlib
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types

from engine.kernels import interface
from engine.kernels.cpu import activations, attention, recurrent, rowwise, sampling, varlen, yielding
from engine.kernels.cpu.products import experts, inputs, linear, lora
from engine.kernels.cpu.tiles import Lines
from engine.kernels.cpu.vectors import (
    FEATURES,
    I32,
    I64,
    Pointer,
    at,
    call_llvm,
    compiled,
    floats,
    from_bits,
    instruction,
    integer,
    merged,
    words,
)

OP_WORDS = 20  # the kind, the number of tasks, the rows, and then the kernel's own arguments
HEADER_BYTES = 24  # before the arguments
TASK_ROWS = 8
OWN_FLOATS = 64  # at the start of a thread's scratch memory, for the arguments of an expert's product
SPINS_BEFORE_SLEEP = 20_000
NEVER_COMPILED = ("kernels", "mixture", "pool", "recorder")  # modules whose changes leave the compiled code valid


class Op(IntEnum):
    """The kinds of operation that a program can hold."""

    LINEAR = 0
    EXPERT_LINEAR = 1  # these two are the products
    ATTENTION = 2
    SAMPLE = 3
    LOG_SOFTMAX = 4
    ATTEND = 5
    ROUTE = 6
    GATED_DELTA = 7
    LORA = 8
    EMBED = 9  # this one and those after it take TASK_ROWS rows to a task
    GATHER = 10
    ADD_NORM = 11
    GATED = 12
    ROPE_AND_STORE = 13
    ADD = 14
    GELU = 15
    ROTATE = 16
    POOL = 17
    MASK = 18
    ROUND_INPUTS = 19
    COPY_INPUTS = 20
    EXPERT_INPUTS = 21
    COMBINE = 22
    SCALE = 23
    SOFT_CAP = 24
    MULTIPLY = 25


_nap = instruction(types.void)(lambda b: call_llvm(b, "usleep", I32, I32(1)))


@instruction(integer, integer)
def _read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@instruction(integer, integer, integer)
def _fetch_and_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@instruction(types.void)
def _pause(builder: ir.IRBuilder) -> None:
    if "sse2" in FEATURES:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@merged
def _run_task(kind: int, task: int, rows: int, op: Pointer, scratch: Pointer) -> None:
    """Runs one task of any operation but a matrix product."""
    if kind == Op.ATTENTION:
        attention.attention(task, op, scratch)
    elif kind == Op.SAMPLE:
        sampling.sample(task, op, scratch)
    elif kind == Op.LOG_SOFTMAX:
        sampling.log_softmax(task, op, scratch)
    elif kind == Op.ATTEND:
        varlen.attend(task, op, scratch)
    elif kind == Op.ROUTE:
        experts.route(op, scratch)
    elif kind == Op.GATED_DELTA:
        recurrent.gated_delta(task, op, scratch)
    elif kind == Op.LORA:
        lora.add_updates(task, op, scratch)
    else:
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            if kind == Op.EMBED:
                linear.embed(row, op, scratch)
            elif kind == Op.GATHER:
                rowwise.gather(row, op)
            elif kind == Op.ADD_NORM:
                rowwise.add_norm(row, op)
            elif kind == Op.GATED:
                activations.gated(row, op)
            elif kind == Op.ROPE_AND_STORE:
                rowwise.rope_and_store(row, op)
            elif kind == Op.ROUND_INPUTS:
                inputs.round_inputs(row, op, scratch)
            elif kind == Op.COPY_INPUTS:
                linear.copy_inputs(row, op)
            elif kind == Op.ADD:
                rowwise.add(row, op)
            elif kind == Op.GELU:
                activations.gelu(row, op)
            elif kind == Op.EXPERT_INPUTS:
                experts.arrange(row, op, scratch)
            elif kind == Op.COMBINE:
                experts.combine(row, op)
            elif kind == Op.SCALE:
                rowwise.rescale(row, op)
            elif kind == Op.SOFT_CAP:
                activations.soft_cap(at(floats(op[0]), row * op[1]), op[1], from_bits(op[2]))
            elif kind == Op.MULTIPLY:
                activations.multiply(row, op)
            elif kind == Op.MASK:
                sampling.mask(row, op)
            elif kind == Op.ROTATE:
                rowwise.rotate(row, op)
            elif kind == Op.POOL:
                rowwise.pool(row, op)


@compiled
def _weights_of(task: int, address: int) -> Lines:
    """Returns the weights of a task of the product at `address`."""
    op = words(address + HEADER_BYTES)
    return linear.weights_of(task, op) if words(address)[0] == Op.LINEAR else experts.weights_of(task, op)


@compiled
def _next_weights(address: int, end: int, thread: int, threads: int) -> Lines:
    """Returns the weights to prefetch: those of this thread's first task in the next product.

    If the product at `address` is the last, or the next one's experts are yet to be chosen, they are its own.
    """
    for later in range(address + 8 * OP_WORDS, end, 8 * OP_WORDS):
        if words(later)[0] <= Op.EXPERT_LINEAR or words(later)[0] == Op.ROUTE:
            address = address if words(later)[0] == Op.ROUTE else later
            break
    return _weights_of(words(address)[1] * thread // threads, address)


@merged
def _run(ops: int, count: int, counters: int, stride: int, thread: int, threads: int, scratch: int) -> None:
    """Runs one thread's part of a program: for each operation, its own tasks and then any that others have left."""
    start, work, given, own = yielding.nanoseconds(), 0, 0, at(floats(scratch), OWN_FLOATS)
    for index in range(count):
        address = ops + 8 * OP_WORDS * index
        kind, tasks, rows = words(address)[0], words(address)[1], words(address)[2]
        op, done, finished = words(address + HEADER_BYTES), counters + threads * stride + 8 * index, 0
        for distance in range(threads):
            home = (thread + distance) % threads
            first, end = tasks * home // threads, tasks * (home + 1) // threads
            taken = counters + home * stride + 8 * index
            while first + _read(taken) < end:
                task = first + _fetch_and_add(taken, 1)
                if task < end:
                    product, part = op, task
                    if kind == Op.EXPERT_LINEAR:
                        product, part = words(scratch), experts.as_linear(task, op, words(scratch))
                    if kind > Op.EXPERT_LINEAR:
                        _run_task(kind, task, rows, op, own)
                    elif part >= 0:
                        if task + 1 < end:
                            following = _weights_of(task + 1, address)
                        else:
                            following = _next_weights(address, ops + 8 * OP_WORDS * count, thread, threads)
                        linear.linear(part, product, following, own)
                    finished += 1
                    work += yielding.TASK_WORK + (rows if kind < Op.EMBED else 0) if part >= 0 else 0
                if work >= yielding.WORK_BETWEEN_OFFERS:
                    _fetch_and_add(done, finished)  # or the others would wait for this thread to come back
                    finished, work, given = 0, 0, yielding.offer_core(start, given)
        if finished:
            _fetch_and_add(done, finished)
        spins = 0
        while _read(done) < tasks:
            spins += 1
            if spins < SPINS_BEFORE_SLEEP:
                _pause()
            else:
                _nap()  # the thread that we wait for has probably lost its core: offer it ours


@functools.cache
def compile_interpreter() -> Callable[..., int]:
    """Returns `interpret(ops, counters, thread, scratch)`, compiled or read from Numba's cache.

    The threads share `counters`, which is zeroed and [threads + 1, ops].
    """
    binding.initialize_native_asmparser()  # for the one instruction that is written in assembly
    files = (path for path in sorted(Path(__file__).parent.rglob("*.py")) if path.stem not in NEVER_COMPILED)
    sources = b"".join(path.read_bytes() for path in files)
    constants = [*(value for name, value in vars(interface).items() if name.isupper()), recurrent.SPAN_WORDS]
    version = int(hashlib.sha256(sources + repr(constants).encode()).hexdigest()[:15], 16)

    @njit("int64(int64[:, ::1], int64[:, ::1], int64, float32[::1])", nogil=True, error_model="numpy", cache=True)
    def interpret(ops: Any, counters: Any, thread: int, scratch: Any) -> int:
        program, shared, own = np.int64(ops.ctypes.data), np.int64(counters.ctypes.data), np.int64(scratch.ctypes.data)
        _run(program, len(ops), shared, counters.strides[0], thread, len(counters) - 1, own)
        return version  # Numba's cache watches only this file, but its key includes what the function closes over

    return interpret
