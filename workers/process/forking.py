"""Starts a process in milliseconds, by forking it from a launcher that has already imported what it needs.

A launcher has one thread, and holds no connection and no device. What it forks joins the process group that was asked
for, so it ends with that group and not with the launcher.
"""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NoReturn

import psutil

from engine.resources import machine

READY = b"ready"
FORK_SECONDS = 10
MESSAGE_BYTES, MOST_FDS = 4096, 8
POLL_SECONDS = 0.1
LOOK_SECONDS = 1  # between two looks at a process, and for which its launcher may then be late with its exit status
UNKNOWN_STATUS = 1  # of a process whose launcher has died or is frozen

Main = Callable[[list[str], list[int]], object]  # is given the arguments and the file descriptors of a request


class ForkedProcess:
    """A process that a launcher has forked, with the methods of `Popen` that we use. Raises `OSError` if none did.

    It joins the process group `group`, gets copies of `fds`, and has `log` or ours as its standard error.
    """

    def __init__(
        self,
        launcher: socket.socket,
        arguments: Sequence[str],
        fds: Sequence[int],
        *,
        group: int,
        log: int | None = None,
    ) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            passed = [theirs.fileno(), sys.stderr.fileno() if log is None else log, *fds]
            socket.send_fds(launcher, [json.dumps([group, arguments]).encode()], passed)
            theirs.close()
            if not wait([ours], FORK_SECONDS):
                raise TimeoutError("its launcher didn't answer")
            self._news = os.fdopen(ours.detach(), "rb", 0)  # a line with its pid, and later its exit status
        if not (line := self._news.readline()) or not line.startswith(b"pid "):
            self._news.close()
            raise ChildProcessError("its launcher couldn't start it")
        self.pid = int(line.split()[1])
        self.returncode: int | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._watch, name="forked", daemon=True).start()

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
        assert self.returncode is not None
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _watch(self) -> None:
        """Waits for the exit, and then signals this process as the system would for a child of its own."""
        with self._news:
            is_late = False
            while not (has_news := wait([self._news.fileno()], LOOK_SECONDS)) and not is_late:
                is_late = has_exited(self.pid)
            line = self._news.readline() if has_news else b""
        while not line and not has_exited(self.pid):
            time.sleep(POLL_SECONDS)
        self.returncode = int(line) if line else UNKNOWN_STATUS
        self._ended.set()
        os.kill(os.getpid(), signal.SIGCHLD)


def has_exited(pid: int) -> bool:
    """Tells whether a process that needn't be our child has ended. A zombie's other threads still hold its memory."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True


def serve_forks(fd: int, main: Main) -> NoReturn:
    """Is a launcher: forks a process that runs `main` for each request on this socket, and reports how it exits."""
    requests, (wakeups, waker) = socket.socket(fileno=fd), socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    gc.collect()
    gc.freeze()  # or each child's first collection would write to, and so copy, every page of ours
    machine.release_freed_memory()
    machine.release_library_pages()
    requests.send(READY)
    news: dict[int, int] = {}  # the descriptor that awaits each child's exit status, by pid
    while True:
        readable = select.select([requests, wakeups], [], [])[0]
        if wakeups in readable:
            wakeups.recv(MESSAGE_BYTES)
            _report_exits(news)
        if requests in readable:
            message, fds, *_ = socket.recv_fds(requests, MESSAGE_BYTES, MOST_FDS)
            with suppress(OSError):  # with no memory to fork, closing its descriptors tells the asker
                if (pid := os.fork()) == 0:
                    ours = [requests.detach(), wakeups.detach(), waker.detach(), *news.values()]
                    _become_child(main, message, fds, ours)
                news[pid] = fds.pop(0)
            for one in fds:
                os.close(one)


def _report_exits(news: dict[int, int]) -> None:
    while news and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if (fd := news.pop(ended[0], None)) is not None:
            with suppress(OSError):
                os.write(fd, b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
            os.close(fd)


def _become_child(main: Main, message: bytes, fds: list[int], launchers_fds: list[int]) -> NoReturn:
    status = 1
    try:
        (group, arguments), (news, log, *given) = json.loads(message), fds
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, group)
        os.dup2(log, sys.stderr.fileno())
        os.write(news, b"pid %d\n" % os.getpid())  # which fails if the asker has given up
        for one in (news, log, *launchers_fds):
            os.close(one)
        main(arguments, given)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
