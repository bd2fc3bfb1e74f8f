"""Copies between the host and the device that never wait for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY_TYPES = {torch.uint8: np.uint8, torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


def stage(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the values as a host tensor to copy from, which is pinned for a GPU.

    Torch reuses pinned memory, but only once the copy that reads it has run.
    """
    tensor = torch.from_numpy(np.asarray(values, _NUMPY_TYPES[dtype]))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Starts to copy values to the device, and returns the tensor that will hold them."""
    return stage(values, dtype, device).to(device, non_blocking=True)


class Download:
    """Starts to copy tensors to the host, as they are after the work queued so far."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        device = tensors[0].device
        self._done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[list[Any]]:
        """Waits for the copies, and returns each as a list."""
        if self._done is not None:
            self._done.synchronize()
        return [copy.tolist() for copy in self._copies]
