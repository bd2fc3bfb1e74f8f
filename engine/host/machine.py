"""The cores and memory that this process may use, which in a container are less than the machine's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores, since two threads on one core share its vector units; OMP_NUM_THREADS lowers the number."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        limits.append(int(wanted))
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdecimal():
            limits.append(math.floor(int(quota[0]) / int(quota[1])))  # a thread too many gets all of them throttled
    return max(1, min(limits))


def total_memory(root: Path = ROOT) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits(root))])


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be used. Cached files count as free, since the system gives them up on demand."""
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits(root))]))


def childrens_memory(pid: int) -> int:
    """Bytes that a process's children have really taken of `available_memory`. 0 if it has ended."""
    with suppress(psutil.Error):
        children = [child.memory_info() for child in psutil.Process(pid).children()]
        return sum(memory.rss - getattr(memory, "shared", 0) for memory in children)
    return 0


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each control group's limit, and how much of it is used."""
    for group in _control_groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            used = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            yield int(limit[0]), sum(used.get(kind, 0) for kind in ("anon", "shmem", "total_rss"))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, in cgroup v2 or v1: a limit on any of them binds it."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
