"""Measures a node's memory: how much of each device its replicas may use together, and how much of that is left."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil
from django.conf import settings
from msgspec.structs import replace

from engine.resources import driver, machine
from engine.types import EngineConfig
from inference_site.registry.models import Replica
from inference_site.registry.nodes import UNMEASURED, Memory
from workers.devices.gpus import GpuInfo, find_gpus

GPU_SECONDS = 10  # between two runs of nvidia-smi


@dataclass(frozen=True)
class NodeReport:
    """A node's devices: its RAM first, and then each GPU."""

    memories: list[Memory]
    no_gpu: driver.NoGpu | None = None  # why there is none

    def refusal(self, config: EngineConfig) -> str:
        """Returns why the node lacks the GPUs that a model asks for. Empty if it has them, or none is needed."""
        if config.device == "cuda" and self.no_gpu:
            return self.no_gpu.refusal
        alike = max(Counter(memory.kind for memory in self.memories[1:]).values(), default=0)
        if config.device != "cpu" and 0 < alike < (ranks := config.tensor_parallel_size):
            return f"tensor_parallel_size is {ranks}, which takes {ranks} GPUs of one size, and the node has {alike}."
        return ""


def ram_memory(replicas: Sequence[Replica]) -> Memory:
    """Returns the RAM, beside these replicas.

    The system counts a KV cache as free until it has been filled, so each replica counts with its whole share.
    """
    total, available = min(machine.total_memory(), settings.NODE_MEMORY_BYTES), machine.available_memory()
    taken = sum(min(_engine_memory(one), one.ram_bytes) for one in replicas if one.pid)
    usable = min(total, max(available, machine.available_memory()) + taken)  # an engine may just have exited
    return Memory("RAM", total, max(usable - sum(one.ram_bytes for one in replicas), 0), usable_bytes=usable)


def _engine_memory(replica: Replica) -> int:
    """Returns the RAM that a replica's engine has taken, with its other ranks, which are its children."""
    pids = [replica.pid or 0]
    with suppress(psutil.Error):
        if replica.config.tensor_parallel_size > 1:
            pids += [child.pid for child in psutil.Process(replica.pid).children()]
    return sum(map(machine.process_memory, pids))


def gpu_memory(gpu: GpuInfo, replicas: Sequence[Replica]) -> Memory:
    """Returns a GPU's memory, beside these replicas. Those that have loaded have taken all of their shares."""
    taken = sum(one.gpu_bytes for one in replicas if gpu.uuid in one.devices and one.ready_at)
    usable = min(gpu.total_bytes, gpu.free_bytes + taken)
    return Memory(f"GPU {gpu.index}", gpu.total_bytes, gpu.free_bytes, gpu.uuid, usable)


class NodeMeter:
    """Keeps `report` up to date. Its first is made as the node starts, when it has no replica."""

    def __init__(self, node: str) -> None:
        self._replicas = Replica.objects.filter(node=node).defer("info", "log")
        self._next_gpus = time.monotonic() + GPU_SECONDS
        self._states: set[tuple[int, str, str]] = set()  # of its replicas, when the GPUs were last measured
        gpus, no_gpu = _gpus([])
        self.report = NodeReport([ram_memory([]), *gpus], no_gpu)

    def measure(self) -> None:
        (_, *gpus), no_gpu, replicas = self.report.memories, self.report.no_gpu, list(self._replicas.live())
        if time.monotonic() >= self._next_gpus:
            self._next_gpus = time.monotonic() + GPU_SECONDS
            earlier, (found, reason) = {one.uuid: one for one in gpus}, _gpus(replicas)
            # While a replica loads or exits, what it holds can't be told from what other programs do.
            # One that was killed holds it for a while after its row has ended.
            before, replicas = _states(replicas), list(self._replicas.live())
            changing = {gpu for _, gpu, state in before | _states(replicas) if state != Replica.State.READY}
            changing |= {gpu for _, gpu, _ in (before ^ _states(replicas)) | (self._states - before)}
            self._states = _states(replicas)
            if found or not any(one.gpu for one in replicas):  # else nvidia-smi has failed this once
                gpus, no_gpu = [_at_least(one, earlier) if one.uuid in changing else one for one in found], reason
        self.report = NodeReport([ram_memory(replicas), *gpus], no_gpu)


def _states(replicas: Sequence[Replica]) -> set[tuple[int, str, str]]:
    return {(one.pk, gpu, one.state) for one in replicas for gpu in one.devices}


def _at_least(memory: Memory, earlier: dict[str, Memory]) -> Memory:
    return replace(memory, usable_bytes=max(memory.usable_bytes, earlier.get(memory.uuid, memory).usable_bytes))


def _gpus(replicas: Sequence[Replica]) -> tuple[list[Memory], driver.NoGpu | None]:
    """Returns the GPUs, or why there is none. One that reports no memory is listed with none."""
    try:
        return [gpu_memory(gpu, replicas) for gpu in find_gpus()] or [Memory("GPU", 0, 0, UNMEASURED)], None
    except driver.NoGpu as reason:
        return [], reason
