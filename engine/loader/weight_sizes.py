"""How much memory a checkpoint's weights take: by its config before the download, and by its headers afterwards."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import FileWeights
from engine.checkpoints.weights import Shapes
from engine.kernels.quantization import Quantization
from engine.types.config import EngineConfig
from engine.types.errors import LoadError


@dataclass(frozen=True, kw_only=True)
class WeightSizes:
    """What is known of a checkpoint's tensors without reading one."""

    shapes: Shapes  # as stored; empty until the files are here
    bytes_per_value: float  # of the tensors that are stored as floats
    packed_bytes: Mapping[str, int]  # of each matrix that is stored quantized, in memory

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Checkpoint, open_weights: Callable[[], FileWeights]) -> Self:
        """Reads the headers, or until the files are here, the config.

        A config can be wrong, and one that names no dtype is from float32's days.
        """
        if config.load_format != "dummy":
            with suppress(LoadError):  # loading them will say what is wrong
                found = open_weights()
                return cls(shapes=found.shapes, bytes_per_value=found.bytes_per_value, packed_bytes=found.packed_bytes)
        configs = checkpoint.config, checkpoint.config.get("text_config") or {}
        named = next(filter(None, (one.get(key) for one in configs for key in ("dtype", "torch_dtype"))), None)
        return cls(shapes={}, bytes_per_value=2 if named in ("bfloat16", "float16") else 4, packed_bytes={})

    def total(self, shapes: Shapes, float_bytes: float, quantization: Quantization | None = None) -> int:
        """Returns the bytes of these tensors. Those stored as floats are rounded, or take `float_bytes` a value."""
        each = quantization.bytes_per_value if quantization else float_bytes
        return int(sum(self.packed_bytes.get(name, math.prod(shape) * each) for name, shape in shapes.items()))
