"""Makes writes to the local disk durable, and keeps large ones from taking the last of its space."""

import errno
import os
import shutil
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


def check_room(folder: Path, size: int, reusable: int = 0) -> None:
    """Raises `OSError` unless `size` bytes fit with room to spare for smaller writes, such as deletes.

    `reusable` bytes are taken now, but will soon be written over or given back.
    """
    needed = size + min(RESERVE_FACTOR * size, RESERVE_BYTES)
    if (free := shutil.disk_usage(folder).free) + min(reusable, RESERVE_BYTES) < needed:
        raise OSError(errno.ENOSPC, f"The disk is too full: a write needs {needed} bytes, and {free} are free")
