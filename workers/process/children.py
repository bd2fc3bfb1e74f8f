"""Starts child processes that never outlive their parent, spaces out their restarts, and stops them."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil
from django.conf import settings

from workers.process import pid_files
from workers.process.forking import ForkedProcess

# A shell that waits on a pipe from the parent. However the parent ends, the pipe closes and the group is killed.
GUARD = ["/bin/sh", "-c", "read _; kill -s KILL 0"]
WATCH_SECONDS = 0.1
WAKE = signal.SIGURG  # rings a process's `Alarm`, and does nothing to one that has none yet


def python(module: str, *arguments: str) -> list[str]:
    """Returns the command that runs a module in this Python. -P keeps the working directory from shadowing our own."""
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment() -> dict[str, str]:
    """Returns our environment with this code's folder on PYTHONPATH, since a checkout need not be installed."""
    root = str(Path(__file__).resolve().parents[2])
    paths = dict.fromkeys([root, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def describe_exit(code: int | None) -> str:
    """Returns the rest of a sentence about a process, such as "exited with status 1"."""
    return f"was killed by signal {-code}" if code and code < 0 else f"exited with status {code}"


class Child:
    """A child process and its descendants, in a process group of their own, so that Ctrl-C reaches only the parent.

    `role` and `model` go into its pid file. It inherits `fds`, and writes its standard error to `log` if that is given.
    With a `launcher` it is forked from that, and `command` is only its arguments. That may raise `OSError`.
    """

    def __init__(
        self,
        role: str,
        command: Sequence[str],
        model: str | None = None,
        fds: Sequence[int] = (),
        log: int | None = None,
        launcher: socket.socket | None = None,
    ) -> None:
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0)
        self._process: subprocess.Popen[bytes] | ForkedProcess
        try:
            if launcher:
                self._process = ForkedProcess(launcher, command, fds, group=self._guard.pid, log=log)
            else:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stderr=log,
                    env=child_environment(),
                    pass_fds=fds,
                    process_group=self._guard.pid,
                )
        except OSError:
            self._guard.communicate()
            raise
        self.started = time.monotonic()
        pid_files.record(role, self._process.pid, model)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None and self._guard.poll() is None

    @property
    def frozen(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped the process."""
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self, grace_seconds: float = 0) -> int:
        """Waits that long for the process to exit, kills whatever is left of its group, and returns its exit status."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        if self._guard.stdin and not self._guard.stdin.closed:  # the group's id may be another's by a second call
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        return self._process.wait()


class Backoff:
    """Spaces out restarts. The first is immediate, and the delay doubles each time that a process fails early."""

    def __init__(self, longest_seconds: float) -> None:
        self._longest = longest_seconds
        self._delay = 0.0
        self._not_before = 0.0

    @property
    def due(self) -> bool:
        """Whether the next start may happen now."""
        return time.monotonic() >= self._not_before

    def note_exit(self, *, healthy: bool, at_least_seconds: float = 0) -> None:
        """Sets the time of the next start. The exit of a process that was `healthy` resets the delay."""
        self._delay = max(0 if healthy else self._delay, at_least_seconds)
        self._not_before = time.monotonic() + self._delay
        self._delay = min(max(2 * self._delay, 1), self._longest)


class Alarm:
    """Handles a process's signals, and wakes its main loop when a child exits, a thread asks, or it must stop.

    SIGTERM leaves time to drain. Ctrl-C, or a second signal, leaves none.
    """

    def __init__(self) -> None:
        self.stopping = False
        self._deadline = float("inf")
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe to use from a signal handler
        signal.signal(signal.SIGCHLD, self.ring)
        signal.signal(WAKE, self.ring)
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGTERM, self._stop)

    @property
    def out_of_time(self) -> bool:
        """Whether the process has been told to stop, and has no time left to drain."""
        return time.monotonic() >= self._deadline

    def ring(self, *_: Any) -> None:
        """Wakes the main loop from `sleep`. Any thread or signal handler may call it."""
        self._wakeups.put(None)

    def sleep(self, seconds: float) -> bool:
        """Sleeps for that long, or until `ring` is called. Returns whether it was, however many times."""
        try:
            self._wakeups.get(timeout=seconds)
        except Empty:
            return False
        while not self._wakeups.empty():
            self._wakeups.get()
        return True

    def stop_children(self, children: Sequence[Child], grace_seconds: float) -> None:
        """Lets the children drain for the time that is left, sends SIGINT, and kills those that outlast the grace."""
        if self.stopping and not self.out_of_time:
            for child in children:
                child.send_signal(signal.SIGTERM)
            while not self.out_of_time and any(child.alive for child in children):
                self.sleep(WATCH_SECONDS)
        for child in children:
            child.send_signal(signal.SIGINT)
        deadline = time.monotonic() + grace_seconds
        for child in children:
            child.close(max(0, deadline - time.monotonic()))

    def _stop(self, number: int, _frame: Any) -> None:
        drains = number == signal.SIGTERM and not self.stopping
        self.stopping, self._deadline = True, time.monotonic() + (settings.DRAIN_SECONDS if drains else 0)
        self.ring()
