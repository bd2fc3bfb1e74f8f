"""Gives a replica a device of its node, a GPU or the RAM, and a share of that device's memory.

A share is written on the replica's row before its engine starts, so no two replicas count on the same free memory. It
lapses when the replica ends. Replicas that start together each claim a modest share first, and then divide the rest.
"""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from django.db import transaction

from engine.resources import DeviceMemory, driver
from engine.types import InvalidConfig, LoadError
from inference_site.registry.models import Replica
from workers.devices.gpus import GIB, GpuInfo, find_gpus
from workers.devices.node_report import gpu_memory, ram_memory
from workers.ipc.messages import Load
from workers.replica.database import Database

if TYPE_CHECKING:
    from engine.preflight import MemoryEstimate

logger = logging.getLogger(__name__)

CLAIM_SECONDS = 30  # that a replica waits for those that start with it to say what they need
POLL_SECONDS = 0.1


class CandidateDevice(NamedTuple):
    """A device that a replica could run on: what it would need there, what is free, and who is there already."""

    gpu: GpuInfo | None  # None is the RAM
    needs: "MemoryEstimate"
    memory: DeviceMemory
    replicas: list[Replica]

    @property
    def uuid(self) -> str:
        return self.gpu.uuid if self.gpu else ""

    @property
    def least(self) -> int:
        """The fewest bytes with which the replica would start here."""
        return max(self.needs.least.total_bytes, self.needs.first_share(self.memory))

    @property
    def rivals(self) -> list[int]:
        """The further bytes that each of the other starting replicas wants here."""
        return [other.wanted_bytes for other in self.replicas if other.wanted_bytes]


def plan(replica: Replica, database: Database) -> Load:
    """Reserves memory for a replica, and returns what its engine is to load. Raises `LoadError` or `InvalidConfig`."""
    from engine.preflight import resolve_model  # slow to import, and the node itself doesn't need it

    config = replica.config
    if not (devices := _devices(replica)):
        return Load(replace(config, device="cuda"))
    model = resolve_model(config)
    needs = {gpu: model.estimate(_memory(gpu, [])) for gpu in devices}
    gpu = database.run(claim, replica, needs)
    deadline = time.monotonic() + CLAIM_SECONDS
    while database.run(_awaits_claims, replica) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    size = database.run(settle, replica, gpu, needs[gpu])
    return Load(replace(config, device="cuda" if gpu else "cpu", memory_bytes=size), gpu.uuid if gpu else None)


@transaction.atomic
def claim(replica: Replica, needs: dict[GpuInfo | None, "MemoryEstimate"]) -> GpuInfo | None:
    """Chooses a device, and reserves a first share of it. Raises `LoadError` if the replica fits on none."""
    neighbours = replica.lock_neighbours()
    candidates = [_candidate(gpu, one, neighbours) for gpu, one in needs.items()]
    if not (possible := [candidate for candidate in candidates if candidate.least <= candidate.memory.free_bytes]):
        raise LoadError(_misfit(candidates))

    def drawbacks(candidate: CandidateDevice) -> tuple[bool, int, int]:
        left = candidate.memory.free_bytes - sum(candidate.rivals)
        twins = sum(other.model_id == replica.model_id for other in candidate.replicas)
        return left < candidate.needs.total_bytes, twins, -left

    best = min(possible, key=drawbacks)
    size = best.needs.first_share(best.memory)
    best.needs.fit(size)  # a share or a cache size that was asked for may be too small
    earlier, is_binding = _earlier_share(replica, best)
    size, is_final = max(size, earlier), is_binding or (best.gpu and replica.config.gpu_memory_utilization)
    _reserve(replica, best, size, wanted=0 if is_final else max(best.needs.total_bytes - size, 1))
    return best.gpu


@transaction.atomic
def settle(replica: Replica, gpu: GpuInfo | None, needs: "MemoryEstimate") -> int:
    """Raises the replica's claim to its full share, and returns that."""
    candidate = _candidate(gpu, needs, replica.lock_neighbours())
    claimed = Replica.objects.get(pk=replica.pk)
    size = claimed.gpu_bytes or claimed.ram_bytes
    if claimed.wanted_bytes:
        twins, is_binding = _earlier_share(replica, candidate)  # one that started with it may have settled by now
        size = max(size, twins if is_binding else needs.full_share(candidate.memory, candidate.rivals))
    _reserve(replica, candidate, size, wanted=0)
    return size


def _devices(replica: Replica) -> Sequence[GpuInfo | None]:
    """Returns the GPUs to choose from, or [None] for the RAM.

    It is empty if the GPU reports no memory, so that none can be reserved.
    """
    if replica.config.device == "cpu":
        return [None]
    try:
        return find_gpus()
    except driver.NoGpu as reason:
        if replica.config.device == "cuda":
            raise InvalidConfig(reason.refusal, "device") from None
        if driver.is_installed():
            logger.warning("%s runs on the CPU, because %s.", replica.model.name, reason)
        return [None]


def _memory(gpu: GpuInfo | None, replicas: Sequence[Replica]) -> DeviceMemory:
    return gpu_memory(gpu, replicas) if gpu else ram_memory(replicas)


def _candidate(gpu: GpuInfo | None, needs: "MemoryEstimate", neighbours: Sequence[Replica]) -> CandidateDevice:
    replicas = [other for other in neighbours if (other.gpu == gpu.uuid if gpu else other.ram_bytes)]
    return CandidateDevice(gpu, needs, _memory(gpu, replicas), replicas)


def _reserve(replica: Replica, candidate: CandidateDevice, size: int, wanted: int) -> None:
    """Writes a share on the replica's row. `wanted` is how much more it would take, and 0 once the share is final."""
    held = {"gpu": candidate.uuid, "gpu_bytes": size} if candidate.gpu else {"ram_bytes": size}
    replica.reserve(**held, wanted_bytes=wanted, pid=os.getpid())


def _earlier_share(replica: Replica, candidate: CandidateDevice) -> tuple[int, bool]:
    """Returns the share that the model last had here with these settings, and whether it must take no more.

    The same share, as far as it is free, gives the model its old context. It may take more once an operator has saved
    or restarted it.
    """
    earlier = Replica.objects.filter(model=replica.model_id, node=replica.node, gpu=candidate.uuid, wanted_bytes=0)
    for other in earlier.exclude(pk=replica.pk).exclude(state=Replica.State.FAILED):
        size = min(other.gpu_bytes or other.ram_bytes, candidate.memory.free_bytes)
        is_alike = replace(other.config, revision=replica.config.revision) == replica.config  # the first has none yet
        if is_alike and size >= candidate.least:
            return size, other.started_at >= replica.model.updated_at
    return 0, False


def _awaits_claims(replica: Replica) -> bool:
    """Tells whether the replica wants more, while another that is starting has yet to say what it needs."""
    starting = Replica.objects.filter(node=replica.node, state__in=Replica.STARTING)
    return starting.filter(pk=replica.pk, wanted_bytes__gt=0).exists() and starting.filter(pid=None).exists()


def _misfit(candidates: Sequence[CandidateDevice]) -> str:
    """Returns the message for a replica that fits on no device, with the figures and what to change."""
    figures = "; ".join(
        f"{f'GPU {one.gpu.index}' if one.gpu else 'RAM'} has {one.memory.free_bytes / GIB:.1f} GiB left, "
        f"and it needs {one.least / GIB:.1f} GiB"
        for one in candidates
    )
    best = max(candidates, key=lambda candidate: candidate.memory.free_bytes)
    if best.gpu and best.needs.config.gpu_memory_utilization:
        advice = "Lower its gpu_memory_utilization or another model's."
    else:
        advice = best.needs.advice(best.memory.free_bytes)
    if held := sum(other.gpu_bytes or other.ram_bytes for other in best.replicas):
        advice += f" Other replicas hold {held / GIB:.1f} GiB, which stopping one or shortening its context would free."
    where = "fits on no GPU of this node" if best.gpu else "doesn't fit in this node's memory"
    return f"It {where}: {figures}. {advice}"
