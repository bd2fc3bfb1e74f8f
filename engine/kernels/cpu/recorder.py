"""Turns calls into the operations of a program, which is run at once or captured for later."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu.memory import zeros
from engine.kernels.cpu.pool import Pool
from engine.kernels.cpu.program import OP_WORDS, TASK_ROWS, Op
from engine.kernels.cpu.vectors import to_bits


class Described(Protocol):
    """Something that compiled code reads through a table, which holds the addresses of what it keeps alive."""

    @property
    def described(self) -> Tensor: ...


Argument = Described | Tensor | int | float | None


@dataclass
class Recording:
    """The operations that a capture has collected so far."""

    ops: list[list[int]] = field(default_factory=list)
    calls: list[tuple[int, Callable[[], None]]] = field(default_factory=list)  # each after so many operations
    scratch_floats: int = 0
    held: list[Argument] = field(default_factory=list)  # operations hold bare addresses, so these must outlive them

    def word(self, argument: Argument) -> int:
        """Encodes an argument as one integer: a tensor's or a table's address, a float's bits, or 0 for None."""
        if isinstance(argument, int | None):
            return argument or 0
        if isinstance(argument, float):
            return to_bits(argument)
        self.held.append(argument)
        return (argument if isinstance(argument, Tensor) else argument.described).data_ptr()


class Recorder:
    """Collects operations, and runs them on a pool of threads."""

    def __init__(self, threads: int) -> None:
        self._pool = Pool(threads)
        self._recording: Recording | None = None
        self._workspace = torch.empty(0)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns the program of the operations that `work` emits."""
        recording = self._recording = Recording()
        try:
            work()
        finally:
            self._recording = None
        ops = np.array(recording.ops, np.int64)
        recording.ops.clear()
        pool = self._pool
        if not recording.calls:
            return lambda: pool.run(ops, recording.scratch_floats)
        programs = np.split(ops, [count for count, _ in recording.calls])

        def replay() -> None:
            for program, call in zip_longest(programs, (call for _, call in recording.calls)):
                if len(program):
                    pool.run(program, recording.scratch_floats)
                if call:
                    call()

        return replay

    def call(self, work: Callable[[], None]) -> None:
        """Cuts the capture in progress, so that `work` runs between two programs, or runs it at once."""
        if self._recording is None:
            work()
        else:
            self._recording.calls.append((len(self._recording.ops), work))

    def workspace(self, words: int) -> Tensor:
        """Returns memory for operations to hand results on in. The next caller gets the same."""
        if len(self._workspace) < words:
            self._workspace = torch.from_numpy(zeros(max(words, 2 * len(self._workspace)), np.float32))
        return self._workspace

    def by_rows(self, kind: Op, rows: int, *arguments: Argument, scratch_floats: int = 0) -> None:
        """Emits an operation that treats each row on its own."""
        self.emit(kind, -(-rows // TASK_ROWS), rows, arguments, scratch_floats)

    def emit(self, kind: Op, tasks: int, rows: int, arguments: tuple[Argument, ...], scratch_floats: int) -> None:
        """Adds an operation to the capture in progress, or runs it at once if there is none."""
        if (recording := self._recording) is None:
            self.capture(lambda: self.emit(kind, tasks, rows, arguments, scratch_floats))()
            return
        words = [int(kind), tasks, rows, *map(recording.word, arguments)]
        recording.ops.append(words + [0] * (OP_WORDS - len(words)))
        recording.scratch_floats = max(recording.scratch_floats, scratch_floats)
