"""The worker's side of the socket to its engine. Sending never blocks, however long the engine's step is."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe

import psutil
from msgspec import msgpack

from workers.ipc.messages import Command, Load, Report
from workers.process import pid_files
from workers.process.children import describe_exit, python
from workers.process.forking import POLL_SECONDS, ForkedProcess, has_exited

RANKS_SECONDS = 5  # for the other ranks to end after rank 0, which is less than a heartbeat's timeout


def _start(fd: int, launcher: socket.socket | None) -> "subprocess.Popen[bytes] | ForkedProcess":
    """Starts an engine in the worker's process group, so that it ends with it. A launcher that fails is passed over."""
    if launcher:
        with launcher, suppress(OSError):
            return ForkedProcess(launcher, [], [fd], group=os.getpgrp())
    return subprocess.Popen(python("workers.ipc.engine_process", str(fd)), pass_fds=[fd])


class EngineHost:
    """Starts an engine's process, sends it commands and reads its reports."""

    def __init__(self, model_name: str, launcher: socket.socket | None = None) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = _start(theirs.fileno(), launcher)
        self.pid = self._process.pid
        self.other_ranks: list[int] = []  # their pids, once they have loaded
        pid_files.record("engine", self.pid, model_name)
        self._sender = ThreadPoolExecutor(1, "engine-sender")
        self.heard_at = self._ran_at = time.monotonic()
        self._cpu_seconds = 0.0

    def seconds_unscheduled(self) -> float:
        """Returns for how long the process has used no processor time, as far as the calls to this have seen."""
        with suppress(psutil.Error):
            if (used := sum(psutil.Process(self.pid).cpu_times()[:2])) != self._cpu_seconds:
                self._cpu_seconds, self._ran_at = used, time.monotonic()
        return time.monotonic() - max(self._ran_at, self.heard_at)

    def send(self, message: Command | Load) -> None:
        """Queues a message for the engine. One for a dead engine is dropped: its death shows in `reports`."""
        self.send_encoded(msgpack.encode(message))

    def send_encoded(self, message: bytes) -> Future[None]:
        """Queues a message that is already msgpack. The future is done once the engine has read it."""
        return self._sender.submit(self._connection.send_bytes, message)

    def reports(self) -> Iterator[Report]:
        """Yields the engine's reports as they come, until its process ends."""
        decoder: msgpack.Decoder[Report] = msgpack.Decoder(Report)
        with suppress(EOFError, OSError):
            while True:
                report = decoder.decode(self._connection.recv_bytes())
                self.heard_at = time.monotonic()
                yield report

    def kill(self) -> None:
        """Kills the engine, and waits until it has given up its memory, with any other ranks, which die with it."""
        self._process.kill()
        self._process.wait()
        deadline = time.monotonic() + RANKS_SECONDS
        while not all(map(has_exited, self.other_ranks)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def cause_of_death(self) -> str:
        """Waits briefly for the process to exit, and returns a sentence that says how it did."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return f"The engine {describe_exit(self._process.returncode)}."
