"""What differs between devices at start-up: kernels, defaults, and how memory is shared out."""

import logging
from collections.abc import Callable
from typing import Protocol

import torch

from engine.config import EngineConfig
from engine.errors import InvalidConfig
from engine.execution.cpu import Cpu
from engine.execution.gpu import Gpu
from engine.execution.runner import Runner
from engine.kernels.interface import Kernels
from engine.sizing import OLDEST_GPU, Context

logger = logging.getLogger(__name__)


class Device(Protocol):
    kernels: Kernels
    narrow_to: torch.dtype | None  # what the weights are converted to; None keeps them as they are stored
    token_budget: int
    max_sequences: int
    cheap_rows: int  # a step of so many takes little longer than a step of one
    overlaps: bool
    captures_any_shape: bool
    memory_advice: str  # how to make room for a longer context

    def ladder(self, max_sequences: int) -> list[int]:
        """The batch sizes that decode steps are padded to and captured at."""

    def check_fit(self, weight_bytes: int, context: Context) -> None:
        """Raise `LoadError` before loading what can't fit."""

    def cache_bytes(self, runner: Runner, context: Context, encode: Callable[[], None]) -> int:
        """The memory for the KV cache. `encode` runs a vision model's worst case."""

    def warm_up(self, runner: Runner, encode: Callable[[], None]) -> None: ...


def open_device(config: EngineConfig, stored_dtype: str) -> Device:
    if config.device == "cpu":
        return Cpu(config)
    present = torch.cuda.is_available()
    if present and torch.cuda.get_device_capability()[0] >= OLDEST_GPU:
        return Gpu(config, stored_dtype)
    reason = "the GPU is older than Ampere" if present else "torch finds no usable NVIDIA GPU (check the driver)"
    if config.device == "cuda":
        raise InvalidConfig(f"The GPU can't be used: {reason}. Set device to cpu to run without it.", "device")
    if present:
        logger.warning("The model runs on the CPU, because %s.", reason)
    return Cpu(config)
