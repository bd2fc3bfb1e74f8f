"""The one pool of compute threads. The caller is one of them, and the others sleep between programs."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.kernels.cpu.memory import zeros
from engine.kernels.cpu.program import OWN_FLOATS, compile_interpreter

Inbox = SimpleQueue[tuple[Any, ...] | None]


class Pool:
    """Runs programs on a fixed number of threads, each with scratch memory of its own."""

    def __init__(self, threads: int) -> None:
        self._interpret = compile_interpreter()
        self._scratch = [zeros(0, np.float32)] * threads
        self._inboxes = [Inbox() for _ in range(threads - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_serve, args=(inbox, self._interpret), name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, ops: NDArray[np.int64], scratch_floats: int) -> None:
        """Runs a program, which has a row for each operation, and returns when all its tasks are done."""
        if len(self._scratch[0]) < OWN_FLOATS + scratch_floats:
            self._scratch = [zeros(OWN_FLOATS + scratch_floats, np.float32) for _ in self._scratch]
        # A pool thread may wake after the program has ended. Fresh counters tell it so, and it touches nothing else.
        threads = len(self._scratch) if len(ops) > 1 or ops[0, 1] > 1 else 1
        counters = np.zeros((threads + 1, len(ops)), np.int64)
        try:
            for thread in range(1, threads):
                self._inboxes[thread - 1].put((ops, counters, thread, self._scratch[thread]))
        finally:  # even on Ctrl-C: the caller's buffers must not be written after we return
            self._interpret(ops, counters, 0, self._scratch[0])


def _serve(inbox: Inbox, interpret: Callable[..., int]) -> None:
    while job := inbox.get():
        interpret(*job)
