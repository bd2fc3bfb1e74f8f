"""What a node has of cores and memory, how much of it is left for another replica, and its report of both."""

import time
from collections.abc import Sequence
from datetime import timedelta

import psutil
from django.conf import settings
from django.utils import timezone

from engine.resources import DeviceMemory, machine
from inference_site.registry.models import Replica
from inference_site.registry.nodes import REPORT_SECONDS, Memory, Node
from workers.devices.gpus import GpuInfo, usable_gpus

FORGOTTEN_AFTER = timedelta(hours=1)


def ram_memory(replicas: Sequence[Replica]) -> DeviceMemory:
    """Returns the RAM that is left beside these replicas.

    The system counts a KV cache as free until it has been filled, so what they have yet to take is subtracted.
    """
    total = min(machine.total_memory(), settings.NODE_MEMORY_BYTES)
    promised = sum(other.ram_bytes for other in replicas)
    not_yet_taken = sum(max(one.ram_bytes - machine.childrens_memory(one.pid), 0) for one in replicas if one.pid)
    free = max(min(total - promised, machine.available_memory() - not_yet_taken), 0)
    return DeviceMemory(total_bytes=total, free_bytes=free)


def gpu_memory(gpu: GpuInfo, replicas: Sequence[Replica]) -> DeviceMemory:
    """Returns the memory that is left on a GPU beside these replicas, which take all of theirs as they start."""
    promised = sum(other.gpu_bytes for other in replicas)
    not_yet_taken = sum(other.gpu_bytes for other in replicas if other.state in Replica.STARTING)
    free = max(min(gpu.total_bytes - promised, gpu.free_bytes - not_yet_taken), 0)
    return DeviceMemory(total_bytes=gpu.total_bytes, free_bytes=free, is_gpu=True)


def memories(node: str) -> list[Memory]:
    """Returns the node's total and free memory: its RAM first, and then each GPU's."""
    ram = ram_memory(list(Replica.objects.filter(node=node, ram_bytes__gt=0).live()))
    gpus = [Memory(f"GPU {gpu.index}", gpu.total_bytes, gpu.free_bytes, gpu.uuid) for gpu in usable_gpus()]
    return [Memory("RAM", ram.total_bytes, ram.free_bytes), *gpus]


class NodeReporter:
    """Keeps a node's row up to date with its cores and memory."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._next_report = 0.0

    def report(self) -> None:
        """Writes the report, if one is due. A node that is new also deletes the rows of nodes that are long gone."""
        if time.monotonic() < self._next_report:
            return
        self._next_report = time.monotonic() + REPORT_SECONDS
        facts = {"cores": psutil.cpu_count() or 1, "memories": memories(self._node), "heard_at": timezone.now()}
        if not Node.objects.filter(name=self._node).update(**facts):
            Node.objects.filter(heard_at__lt=timezone.now() - FORGOTTEN_AFTER).delete()
            Node.objects.create(name=self._node, **facts)
