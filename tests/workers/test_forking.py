"""Processes that a launcher forks behave as children do, whatever becomes of the launcher."""

import os
import signal
import sys
from threading import Thread

import psutil
import pytest

from tests.e2e.service import is_running, wait_for
from workers.node.launchers import Launcher, Launchers
from workers.process.children import Child
from workers.process.log_tail import LogTail

LAUNCHER = """
import os, sys, time
from workers.process.forking import serve_forks

def main(arguments, fds):
    print("asked to", *arguments, file=sys.stderr, flush=True)
    os._exit(3) if arguments == ["exit"] else time.sleep(600)

serve_forks(int(sys.argv[1]), main)
"""


def test_a_forked_process_has_its_own_log_group_and_status_and_outlives_its_launcher(monkeypatch):
    monkeypatch.setattr("workers.process.pid_files.record", lambda *_: None)
    launcher, log = Launcher([sys.executable, "-c", LAUNCHER]), LogTail()
    try:
        requests = wait_for(lambda: launcher.keep_running() or launcher.requests)
        brief, killed, lasting = (Child("worker", [task], log=log.fd, launcher=requests) for task in ("exit", "a", "b"))
        killed.send_signal(signal.SIGKILL)
        assert (brief.close(60), killed.close(60)) == (3, -signal.SIGKILL)

        process = psutil.Process(lasting._process.pid)
        assert os.getpgid(process.pid) not in (os.getpgrp(), os.getpgid(process.ppid()))
        (parent := process.parent()).kill()
        wait_for(lambda: not is_running(parent))
        with pytest.raises(OSError):
            Child("worker", ["late"], launcher=requests)
        assert wait_for(lambda: launcher.keep_running() or launcher.requests) is not requests and lasting.alive
        lasting.close()
        assert not is_running(process) and "asked to exit" in log.close()
    finally:
        launcher.stop()


@pytest.fixture
def launchers(monkeypatch):
    monkeypatch.setattr("workers.process.pid_files.record", lambda *_: None)
    sleep, launch = ["sleep", "600"], [sys.executable, "-c", LAUNCHER]
    monkeypatch.setattr("workers.node.launchers.python", lambda *words: sleep if words[-1].isdigit() else launch)
    launchers = Launchers("cpu")
    wait_for(lambda: launchers.keep_running() or not launchers.is_warming_up)
    yield launchers
    launchers.stop()


def test_a_frozen_launcher_holds_up_neither_the_end_of_a_worker_nor_more_than_one_start(launchers, monkeypatch):
    forked = launchers.start_worker(1, "m", sys.stderr.fileno())
    (launcher := psutil.Process(forked._process.pid).parent()).suspend()
    monkeypatch.setattr("workers.process.forking.FORK_SECONDS", 0)
    monkeypatch.setattr("workers.process.forking.LOOK_SECONDS", 0.01)
    (closing := Thread(target=forked.close, daemon=True)).start()
    wait_for(lambda: not closing.is_alive(), "the node to get on")
    slow = launchers.start_worker(2, "m", sys.stderr.fileno())
    try:
        assert slow.alive and not is_running(launcher)
    finally:
        slow.close()
