"""An NVIDIA GPU as a device. The KV cache takes what is left of the engine's share once a worst-case step has run."""

import gc
from collections.abc import Callable

import torch

from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels
from engine.loader.estimate import CUDA_BYTES, LATER_BYTES
from engine.loader.memory.sizing import USUAL_GPU_SHARE, DeviceMemory, MemoryEstimate
from engine.models.model_config import ModelConfig
from engine.runner.limits import StepLimits
from engine.runner.padding import CaptureSizes
from engine.runner.profile_run import dummy_run, each_kind_of_step, worst_case
from engine.runner.runner import Runner
from engine.types.config import DTYPES, EngineConfig
from engine.types.errors import LoadError

DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 513, 16))
MIXED_SIZES = (8, 16, 32, 64, 96, 128, *(part << power for power in range(5, 10) for part in (5, 6, 7, 8)))  # to 4,096
MIXED_GRAPH_BYTES = LATER_BYTES // 2  # for a step's temporaries, of which the graphs have a copy of their own
# A larger step takes the GPU longer than its launches take the host, so padding would cost more than a graph saves.
MIXED_GRAPH_ROWS, MIXED_GRAPH_FLOPS = 512, 8e12


class Gpu:
    """The current CUDA device: its kernels, its defaults, and its `memory` as it was before the model was loaded."""

    cheap_rows = 128  # a step of so many takes little longer than a step of one
    overlaps = True  # by default, a step is launched before the last one has been read

    def __init__(self, config: EngineConfig, stored_dtype: str) -> None:
        self._config = config
        device = torch.device("cuda", torch.cuda.current_device())
        card = torch.cuda.get_device_properties(device)
        gc.collect()  # an earlier engine's tensors are free memory, and its graphs must not die during our capture
        torch.cuda.empty_cache()
        self._others_bytes = torch.cuda.memory_reserved()  # whatever else this process keeps on the card
        free = torch.cuda.mem_get_info()[0] + CUDA_BYTES  # this process has its context already
        self.memory = DeviceMemory(total_bytes=card.total_memory, free_bytes=min(free, card.total_memory), is_gpu=True)

        named = DTYPES[config.dtype]
        dtype = getattr(torch, stored_dtype.replace("float32", "bfloat16") if named == "auto" else named)
        cache_dtype = getattr(torch, cached) if (cached := config.cache_dtype(is_gpu=True)) else dtype
        if cache_dtype != dtype and not config.has_fp8_cache:
            advice = f"Unset kv_cache_dtype, set it to fp8, or set dtype to {cached}."
            raise LoadError(f"A GPU's KV cache is in the model's dtype or in FP8. {advice}")
        self.narrow_to: torch.dtype | None = dtype  # what the weights are converted to
        self.kernels: Kernels
        if config.kernels == "reference":
            self.kernels = ReferenceKernels(device, dtype, cache_dtype)
        else:
            from engine.kernels.gpu.kernels import GpuKernels  # Triton is installed only on Linux
            from engine.kernels.gpu.properties import GpuProperties

            self.kernels = GpuKernels(device, dtype, GpuProperties.of(device), cache_dtype)

    def capture_sizes(self, limits: StepLimits, model: ModelConfig) -> CaptureSizes:
        """Returns the numbers of rows that steps are padded to and captured at."""
        worth_it = max(MIXED_GRAPH_ROWS, MIXED_GRAPH_FLOPS / model.token_flops)
        most = min(worth_it, MIXED_GRAPH_BYTES / (model.row_values * self.kernels.dtype.itemsize))
        return CaptureSizes(
            decode={min(size, limits.max_sequences) for size in DECODE_SIZES},
            mixed={min(size, limits.token_budget) for size in MIXED_SIZES if size <= most},
        )

    def share(self, needs: MemoryEstimate) -> int:
        """Returns the memory that a model takes when no node has reserved any for it."""
        usual = 0 if self._config.gpu_memory_utilization else int(USUAL_GPU_SHARE * self.memory.total_bytes)
        return min(max(usual, needs.first_share(self.memory)), self.memory.free_bytes)

    def cache_bytes(self, runner: Runner, needs: MemoryEstimate, share: int, encode: Callable[[], None]) -> int:
        """Returns the memory for the KV cache, after a profile run. `encode` runs a vision model's worst case."""
        torch.cuda.empty_cache()  # of what loading left behind
        runner.allocate_cache(runner.cache_spec.smallest)
        dummy_run(runner, worst_case(runner))
        encode()
        # Torch keeps what the step needed, so what it holds now is our peak, and the rest of the card is really free.
        states = needs.state_slots * needs.state_bytes if runner.cache_spec.states else 0  # which come with the cache
        used = torch.cuda.memory_reserved() - self._others_bytes + CUDA_BYTES + states
        free = torch.cuda.mem_get_info()[0] - LATER_BYTES - states
        if (asked := self._config.kv_cache_memory_bytes) is None:
            return max(0, min(free, share - used - LATER_BYTES))
        if asked > free:
            raise LoadError(f"kv_cache_memory_bytes is {asked}, and only {max(free, 0)} bytes are free on the GPU.")
        return asked

    def warm_up(self, runner: Runner, encode: Callable[[], None]) -> None:
        """Compiles what the first requests will need, and takes back the memory that capturing made torch release."""
        for chunks in each_kind_of_step(runner):
            dummy_run(runner, chunks)
        encode()
