"""The CPU as a device: its kernels, its defaults, and how much of its memory the KV cache may take."""

from collections.abc import Callable

import torch

from engine.host import machine
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels
from engine.loader.estimate import PROCESS_BYTES
from engine.loader.memory.sizing import DeviceMemory, MemoryEstimate
from engine.models.model_config import ModelConfig
from engine.runner.limits import StepLimits
from engine.runner.padding import CaptureSizes
from engine.runner.runner import Runner
from engine.types.config import DTYPES, EngineConfig


class Cpu:
    """The CPU, with the same attributes and methods as `Gpu`, which describes them."""

    cheap_rows = 12
    overlaps = False  # the host is the device

    def __init__(self, config: EngineConfig) -> None:
        total = machine.total_memory()
        free = machine.available_memory() + PROCESS_BYTES  # this process has taken its part already
        self.memory = DeviceMemory(total_bytes=total, free_bytes=min(free, total))
        cores = max(machine.usable_cores() // config.tensor_parallel_size, 1)
        if torch.get_num_threads() > cores:
            torch.set_num_threads(cores)
        dtype = DTYPES[config.dtype]
        # Widening is exact and happens in registers, so only a 16-bit dtype changes the weights.
        # None keeps them as they are stored.
        self.narrow_to: torch.dtype | None = getattr(torch, dtype) if dtype.endswith("16") else None
        cache_dtype = getattr(torch, config.cache_dtype(is_gpu=False) or "float32")
        self.kernels: Kernels
        if config.kernels == "reference":
            self.kernels = ReferenceKernels(torch.device("cpu"), torch.float32, cache_dtype)
        else:
            from engine.kernels.cpu.kernels import CpuKernels  # Numba takes a second to import

            self.kernels = CpuKernels(cores, cache_dtype)

    def capture_sizes(self, limits: StepLimits, model: ModelConfig) -> CaptureSizes:
        return CaptureSizes()  # a padding row costs as much as a real one

    def warm_up(self, runner: Runner, encode: Callable[[], None]) -> None:
        """Does nothing, since the kernels were compiled when they were made."""

    def share(self, needs: MemoryEstimate) -> int:
        return needs.full_share(self.memory)

    def cache_bytes(self, runner: Runner, needs: MemoryEstimate, share: int, encode: Callable[[], None]) -> int:
        """Returns the size that was asked for, or else all of the share that the estimate leaves."""
        return needs.config.kv_cache_memory_bytes or needs.cache_bytes + max(share - needs.total_bytes, 0)
