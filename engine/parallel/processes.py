"""The processes of the ranks after rank 0, which it starts, watches and sends messages to. Needs no torch.

None outlives rank 0, and when one is lost all are. Each runs this file, so the caller's main script isn't imported.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from engine.types.errors import LoadError, RankLost

WATCH_SECONDS = 0.25
FROZEN_LOOKS = 20  # in a row, at which a rank was stopped by a signal, before it is killed
CAUSE_SECONDS = 2  # for which an error waits to be explained by a rank's end
PR_SET_PDEATHSIG = 1


class Followers:
    """The other ranks, each of which calls `main` with its connection and its rank.

    `lost` gets a sentence on why they have ended. They are killed when this object is collected.
    """

    def __init__(self, count: int, main: Callable[[Connection, int], None]) -> None:
        self.lost: futures.Future[str] = futures.Future()
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._kill = weakref.finalize(self, _kill, os.getpid(), self._processes, self.lost)
        for rank in range(1, count + 1):
            ours, theirs = Pipe()
            started: futures.Future[subprocess.Popen[bytes]] = futures.Future()
            with theirs:
                arguments = (rank, theirs.fileno(), started, self.lost)
                threading.Thread(target=_keep, args=arguments, name=f"rank {rank}", daemon=True).start()
                self._processes.append(started.result())
            self._connections.append(ours)
            ours.send((main, rank))

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def send(self, *message: Any) -> None:
        for connection in self._connections:
            connection.send(message)

    def replies(self) -> list[Any]:
        """Waits for a reply from each. Raises `LoadError` if that is what one has sent."""
        replies = [connection.recv() for connection in self._connections]
        for rank, reply in enumerate(replies, start=1):
            if isinstance(reply, LoadError):
                raise LoadError(f"Rank {rank}: {reply}")
        return replies

    @contextmanager
    def together(self) -> Iterator[None]:
        """Guards work that all ranks do. Any exception ends them, since they are then out of step.

        Raises `RankLost` if one has ended by the time that the work has, because its results may then be anything.
        """
        try:
            self._check()
            yield
            self._check()
        except BaseException as error:
            if isinstance(error, RuntimeError | OSError | EOFError):  # as a collective or a pipe fails
                futures.wait([self.lost], CAUSE_SECONDS)
            was_lost = self.lost.done()
            _note(self.lost, f"Rank 0 failed, and ended the others. {type(error).__name__}: {error}")
            self._kill()
            if was_lost and isinstance(error, Exception) and not isinstance(error, RankLost | LoadError):
                raise RankLost(self.lost.result()) from error
            raise

    @contextmanager
    def step(self) -> Iterator[None]:
        """Guards a step as `together` does, and holds Ctrl-C back until its end, so that the engine stays usable."""
        handler, held = signal.getsignal(signal.SIGINT), []
        if defers := callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, lambda *_: held.append(True))
        try:
            with self.together():
                yield
        finally:
            if defers:
                signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)

    def _check(self) -> None:
        if self.lost.done():
            raise RankLost(self.lost.result())


def _keep(rank: int, fd: int, started: "futures.Future[subprocess.Popen[bytes]]", lost: "futures.Future[str]") -> None:
    """Starts a rank, and watches it to its end. Linux kills a child when the thread that started it ends."""
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])  # it needn't be installed
    command = [sys.executable, "-P", "-m", __name__, str(fd), str(os.getpid())]
    try:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[fd], env=environment)
    except OSError as error:
        started.set_exception(error)
        return
    started.set_result(process)
    stopped = 0
    while process.poll() is None and not lost.done():
        time.sleep(WATCH_SECONDS)
        with suppress(psutil.Error):
            stopped = stopped + 1 if psutil.Process(process.pid).status() == psutil.STATUS_STOPPED else 0
        if stopped >= FROZEN_LOOKS:
            _note(lost, f"Rank {rank} was frozen.")
    process.kill()
    code = process.wait()
    _note(lost, f"Rank {rank} {f'was killed by signal {-code}' if code < 0 else f'exited with status {code}'}.")


def _note(lost: "futures.Future[str]", cause: str) -> None:
    with suppress(futures.InvalidStateError):  # the first cause stands
        lost.set_result(cause)


def _kill(parent: int, processes: "list[subprocess.Popen[bytes]]", lost: "futures.Future[str]") -> None:
    if os.getpid() == parent:  # and not in a fork of it, which exits
        _note(lost, "The engine was closed.")
        for process in processes:
            process.kill()
            process.wait()


def _follow(fd: int, parent: int) -> None:
    """Runs a rank until rank 0 has gone. Without Linux's help, it finds that out when it next waits for it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to every rank, and rank 0 decides
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() == parent:
        with suppress(EOFError, ConnectionError), Connection(fd) as connection:
            main, rank = connection.recv()
            main(connection, rank)


if __name__ == "__main__":
    _follow(*map(int, sys.argv[1:]))
