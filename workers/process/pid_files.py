"""Lists the service's processes on this machine, with a pid file for each. A dead process's file is ignored."""

import json
from contextlib import suppress
from typing import Any

import psutil
from django.conf import settings

ROLES = ("web", "redis", "node", "launcher", "worker", "engine")


def record(role: str, pid: int, model: str | None = None) -> None:
    """Writes a process's pid file, and removes those of processes that have ended."""
    with suppress(psutil.NoSuchProcess, OSError):  # a full disk is no reason not to run
        running()
        entry = {"role": role, "pid": pid, "model": model, "started": _started(pid)}
        file = settings.DATA_DIR.run / f"{pid}.json"
        file.touch(mode=0o600)
        file.write_text(json.dumps(entry))


def running() -> list[dict[str, Any]]:
    """Returns the role, pid and model of each live process, and removes the files of those that have ended."""
    found = []
    for file in settings.DATA_DIR.run.glob("*.json"):
        with suppress(FileNotFoundError, ValueError):  # being removed, or being written
            entry = json.loads(file.read_text())
            if _is_alive(entry["pid"], entry.pop("started")):
                found.append(entry)
            else:
                file.unlink()
    return sorted(found, key=lambda entry: (ROLES.index(entry["role"]), entry["pid"]))


def _started(pid: int) -> float:
    """Returns when a process started, which tells it from a later one with the same pid.

    It is counted from boot, so setting the clock doesn't change it.
    """
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _is_alive(pid: int, started: float) -> bool:
    with suppress(psutil.Error):
        return abs(_started(pid) - started) < 2 and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
