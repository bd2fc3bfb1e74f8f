"""The GPUs that this node may use, as the driver reports them. Asking torch would cost a CUDA context on each."""

import os
from contextlib import suppress
from dataclasses import dataclass

from engine.resources import driver

MIB = 2**20


@dataclass(frozen=True)
class GpuInfo:
    """One GPU and its memory, as nvidia-smi lists it."""

    index: int
    uuid: str
    total_bytes: int
    free_bytes: int


def find_gpus() -> list[GpuInfo]:
    """Returns the GPUs that are visible and new enough. Raises `driver.NoGpu` if there is none to use.

    An empty list means that there is one which reports no memory: a partition, or one that shares the host's.
    """
    driver.check_driver()
    gpus, too_old = [], False
    unmeasured = any(name.startswith("MIG-") for name in _listed() or ())
    for row in driver.query("index", "uuid", "compute_cap", "memory.total", "memory.free"):
        with suppress(ValueError):  # a line that describes no GPU
            index, uuid, capability, total, free = row
            if not _is_visible(index, uuid):
                continue
            if float(capability) < driver.OLDEST_GPU:
                too_old = True
            elif total.isdecimal() and free.isdecimal():
                gpus.append(GpuInfo(int(index), uuid, int(total) * MIB, int(free) * MIB))
            else:
                unmeasured = True
    if gpus or unmeasured:
        return gpus
    among = "" if _listed() is None else " that CUDA_VISIBLE_DEVICES names"
    raise driver.NoGpu(driver.TOO_OLD if too_old else f"nvidia-smi lists no GPU{among}")


def _listed() -> list[str] | None:
    """Returns the entries of CUDA_VISIBLE_DEVICES, or None if it is unset."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [name.strip() for name in listed.split(",")]


def _is_visible(index: str, uuid: str) -> bool:
    names = _listed()
    return names is None or index in names or any(name.startswith("GPU-") and uuid.startswith(name) for name in names)
