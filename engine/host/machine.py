"""Finds the cores and memory that this process may use, which in a container are less than the machine's."""

import ctypes
import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Returns how many compute threads to run, within the CPU affinity, the cgroup's quota and OMP_NUM_THREADS.

    It counts physical cores, since two threads on one core share its vector units.
    """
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
    """Returns the machine's RAM in bytes, or the cgroup's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits(root))])


def available_memory(root: Path = ROOT) -> int:
    """Returns the bytes that can still be used.

    Cached files count as free, since the system gives them up on demand.
    """
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits(root))]))


def process_memory(pid: int) -> int:
    """Returns the bytes that a process has taken from `available_memory`, or 0 if it has ended."""
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - getattr(memory, "shared", 0)
    return 0


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields each cgroup's memory limit, and how much of it is used."""
    for group in _control_groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            used = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            yield int(limit[0]), sum(used.get(kind, 0) for kind in ("anon", "shmem", "total_rss"))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup (v2 or v1) and of its ancestors, whose limits bind it too."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []


def release_freed_memory() -> None:
    """Gives the system back the memory that glibc's allocator keeps after it is freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_library_pages() -> None:
    """Leaves the pages of this process's libraries to the system's file cache, from which they return when used.

    It is for a process that will only fork from now on: a child doesn't inherit those pages in any case.
    """
    if not (maps := Path("/proc/self/smaps")).is_file():
        return
    unchanged = r"^(\w+)-(\w+) r-.p .*\.so[.\d]*\n(?:(?!Anonymous).*\n)*Anonymous: +0 kB\n(?:(?!Swap:).*\n)*Swap: +0 kB"
    for start, end in re.findall(unchanged, maps.read_text(errors="replace"), re.MULTILINE):
        address, size = ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16))
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
