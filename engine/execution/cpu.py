"""The CPU as a device: its kernels, its defaults, and how much of its memory the KV cache may take."""

from collections.abc import Callable

import torch

from engine import machine
from engine.config import DTYPES, EngineConfig
from engine.errors import LoadError
from engine.execution.runner import Runner
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels
from engine.sizing import CPU_SEQUENCES, CPU_TOKEN_BUDGET, GIB, Context

USUAL_CACHE_BYTES = 3 * GIB // 4
HEADROOM_BYTES = GIB // 4


class Cpu:
    token_budget = CPU_TOKEN_BUDGET
    max_sequences = CPU_SEQUENCES
    cheap_rows = 12
    overlaps = False  # the host is the device
    captures_any_shape = True
    memory_advice = "give the process more memory"

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        cores = machine.usable_cores()
        if torch.get_num_threads() > cores:
            torch.set_num_threads(cores)
        dtype = DTYPES[config.dtype]
        # Widening is exact and happens in registers, so only a 16-bit dtype changes the weights.
        self.narrow_to: torch.dtype | None = getattr(torch, dtype) if dtype.endswith("16") else None
        cache_dtype = torch.float32 if config.kv_cache_dtype == "auto" else torch.float16
        self.kernels: Kernels
        if config.kernels == "reference":
            self.kernels = ReferenceKernels(torch.device("cpu"), torch.float32, cache_dtype)
        else:
            from engine.kernels.cpu.kernels import CpuKernels  # Numba takes a second to import

            self.kernels = CpuKernels(cores, cache_dtype)

    def ladder(self, max_sequences: int) -> list[int]:
        return []  # a padding row costs as much as a real one

    def warm_up(self, runner: Runner, encode: Callable[[], None]) -> None:
        """The kernels were compiled when they were made."""

    def check_fit(self, weight_bytes: int, context: Context) -> None:
        needed, available = weight_bytes + HEADROOM_BYTES + context.working_bytes, machine.available_memory()
        if needed > available:
            raise LoadError(
                f"The model needs {needed / GIB:.1f} GiB of memory, and {available / GIB:.1f} GiB is available."
            )
        # A margin, so that the length which the error suggests still fits once the weights are loaded.
        context.check_fit(self._config.kv_cache_memory_bytes or int(0.9 * (available - needed)))

    def cache_bytes(self, runner: Runner, context: Context, encode: Callable[[], None]) -> int:
        """Enough for one whole context if it can be had, and otherwise a modest share: other models may follow."""
        available = max(0, machine.available_memory() - HEADROOM_BYTES - context.working_bytes)
        if (asked := self._config.kv_cache_memory_bytes) is None:
            return min(available, max(context.cache_bytes, min(USUAL_CACHE_BYTES, available // 2)))
        if asked > available:
            raise LoadError(f"kv_cache_memory_bytes is {asked}, and only {available} bytes are available.")
        return asked
