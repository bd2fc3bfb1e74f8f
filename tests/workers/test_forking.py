"""Processes that a launcher forks behave as children do, whatever becomes of the launcher."""

import os
import signal
import sys

import psutil
import pytest

from tests.e2e.service import is_running, wait_for
from workers.node.launchers import Launcher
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
