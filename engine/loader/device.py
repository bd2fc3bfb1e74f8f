"""What differs between devices at start-up: kernels, defaults, and how memory is shared out."""

import logging
from collections.abc import Callable
from typing import Protocol

import torch

from engine.host import driver
from engine.kernels.interface import Kernels
from engine.loader.cpu import Cpu
from engine.loader.gpu import Gpu
from engine.loader.sizing import DeviceMemory, MemoryEstimate
from engine.runner.runner import Runner
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig

logger = logging.getLogger(__name__)


class Device(Protocol):
    kernels: Kernels
    narrow_to: torch.dtype | None  # what the weights are converted to; None keeps them as they are stored
    memory: DeviceMemory  # as it was before the model was loaded
    cheap_rows: int  # a step of so many takes little longer than a step of one
    overlaps: bool
    captures_any_shape: bool

    def capture_sizes(self, max_sequences: int) -> list[int]:
        """The batch sizes that decode steps are padded to and captured at."""

    def share(self, needs: MemoryEstimate) -> int:
        """The memory that a model takes when no node has reserved any for it."""

    def cache_bytes(self, runner: Runner, needs: MemoryEstimate, share: int, encode: Callable[[], None]) -> int:
        """The memory for the KV cache. `encode` runs a vision model's worst case."""

    def warm_up(self, runner: Runner, encode: Callable[[], None]) -> None: ...


def open_device(config: EngineConfig, stored_dtype: str) -> Device:
    if config.device == "cpu":
        return Cpu(config)
    try:
        _check_gpu()
    except driver.NoGpu as reason:
        if config.device == "cuda":
            raise InvalidConfig(reason.refusal, "device") from None
        if driver.is_installed() or torch.cuda.is_available():
            logger.warning("The model runs on the CPU, because %s.", reason)
        return Cpu(config)
    return Gpu(config, stored_dtype)


def _check_gpu() -> None:
    if driver.has_tool():  # some containers lack it, and torch alone must then tell
        driver.check_driver()
    if not torch.cuda.is_available():
        raise driver.NoGpu("torch finds no usable NVIDIA GPU (check the driver, and CUDA_VISIBLE_DEVICES)")
    if torch.cuda.get_device_capability()[0] < driver.OLDEST_GPU:
        raise driver.NoGpu(driver.TOO_OLD)
