"""Syncs, copies and locks files on the local disk, and keeps large writes from taking the last of its space."""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RESERVE_BYTES = 16 * 2**20
RESERVE_FACTOR = 256


def sync(*paths: Path) -> None:
    """Waits until these files, or the names in these folders, would outlast a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def copy(source: Path, target: Path) -> str:
    """Copies a file and syncs it, making its folders as needed. Returns the SHA-256 of the copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    sync(shutil.copyfile(source, target))
    return digest_of(target)


def digest_of(file: Path) -> str:
    """Returns a file's SHA-256, or an empty string if it isn't there."""
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def locked(path: Path, mode: int) -> Iterator[None]:
    """Holds an `flock` on a file or a folder. With `LOCK_NB` in `mode`, raises `BlockingIOError` instead of waiting."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def check_room(folder: Path, size: int, reusable: int = 0) -> None:
    """Raises `OSError` unless `size` bytes fit with room to spare for smaller writes, such as deletes.

    `reusable` bytes are taken now, but will soon be written over or given back.
    """
    needed = size + min(RESERVE_FACTOR * size, RESERVE_BYTES)
    if (free := shutil.disk_usage(folder).free) + min(reusable, RESERVE_BYTES) < needed:
        raise OSError(errno.ENOSPC, f"The disk is too full: a write needs {needed} bytes, and {free} are free")
