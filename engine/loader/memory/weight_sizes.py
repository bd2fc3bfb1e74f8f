"""How much memory a checkpoint's weights take: by its config before the download, and by its headers afterwards."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import FileWeights
from engine.checkpoints.quantized.config import read_quantization
from engine.checkpoints.weights import Shapes
from engine.models.layers.rounding import NO_ROUNDING, Rounding
from engine.types.config import ROUNDINGS, EngineConfig
from engine.types.errors import LoadError


@dataclass(frozen=True, kw_only=True)
class WeightSizes:
    """What is known of a checkpoint's tensors without reading one."""

    shapes: Shapes  # as stored; empty until the files are here
    bytes_per_value: float  # of the tensors that are stored as floats
    packed_bytes: Mapping[str, int]  # of each matrix that is stored quantized, in memory
    held: Mapping[str, float] = field(default_factory=dict)  # how much of each tensor a device has, unless that is 1

    @classmethod
    def of(
        cls,
        config: EngineConfig,
        checkpoint: Checkpoint,
        expected: Shapes,
        open_weights: Callable[[], FileWeights],
        other_prefixes: Collection[tuple[str, str]] = (),
    ) -> Self:
        """Reads the headers. The config tells of those `expected` tensors that aren't here, or have other names.

        A config can be wrong, and one that names no dtype is from float32's days, unless it is quantized.
        """
        configs = checkpoint.config, checkpoint.config.get("text_config") or {}
        named = next(filter(None, (one.get(key) for one in configs for key in ("dtype", "torch_dtype"))), None)
        quantization = read_quantization(checkpoint)
        is_narrow = named in ("bfloat16", "float16") if named else bool(quantization)
        sizes = cls(shapes={}, bytes_per_value=2 if is_narrow else 4, packed_bytes={})
        if config.load_format != "dummy":
            with suppress(LoadError):  # loading them will say what is wrong
                found = open_weights()
                sizes = cls(shapes=found.shapes, bytes_per_value=found.bytes_per_value, packed_bytes=found.packed_bytes)
        if not quantization:
            return sizes
        absent = {name: shape for name, shape in expected.items() if name not in sizes.shapes}
        layouts = quantization.predict(absent, other_prefixes)
        predicted = {name: layout.packed_bytes(*expected[name]) for name, layout in layouts.items()}
        return replace(sizes, packed_bytes={**predicted, **sizes.packed_bytes})

    def total(self, shapes: Shapes, float_bytes: float, rounding: Rounding = NO_ROUNDING) -> int:
        """Returns the bytes of these tensors. Those stored as floats are rounded, or take `float_bytes` a value."""

        def as_floats(name: str, shape: tuple[int, ...]) -> float:
            scheme = rounding.scheme_of(name)
            return math.prod(shape) * (scheme.bytes_per_value if scheme else float_bytes)

        sizes = {name: self.packed_bytes.get(name) or as_floats(name, shape) for name, shape in shapes.items()}
        return int(sum(size * self.held.get(name, 1) for name, size in sizes.items()))

    def savings(self, shapes: Shapes, float_bytes: float, rounding: Rounding) -> dict[str, int]:
        """Returns how many bytes each value of the `quantization` setting would take off `total`."""
        now = self.total(shapes, float_bytes, rounding)
        return {name: now - self.total(shapes, float_bytes, replace(rounding, name=name)) for name in ROUNDINGS}
