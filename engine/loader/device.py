"""Chooses between the CPU and a GPU at start-up."""

import logging

import torch

from engine.host import driver
from engine.loader.cpu import Cpu
from engine.loader.gpu import Gpu
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig

logger = logging.getLogger(__name__)


def open_device(config: EngineConfig, stored_dtype: str) -> Cpu | Gpu:
    """Returns the device that the config asks for. "auto" takes the CPU if no GPU can be used."""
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
    if (ranks := config.tensor_parallel_size) > (count := torch.cuda.device_count()):
        message = f"tensor_parallel_size is {ranks}, and torch finds only {count} of the {ranks} GPUs that this takes."
        raise InvalidConfig(message, "tensor_parallel_size")
    return Gpu(config, stored_dtype)


def _check_gpu() -> None:
    """Raises `driver.NoGpu` unless torch has a GPU that is new enough."""
    if driver.has_tool():  # some containers lack it, and torch alone must then tell
        driver.check_driver()
    if not torch.cuda.is_available():
        raise driver.NoGpu("torch finds no usable NVIDIA GPU (check the driver, and CUDA_VISIBLE_DEVICES)")
    if torch.cuda.get_device_capability()[0] < driver.OLDEST_GPU:
        raise driver.NoGpu(driver.TOO_OLD)
