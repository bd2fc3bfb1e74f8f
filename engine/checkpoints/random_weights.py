"""Made-up weights, for `load_format="dummy"` and for benchmarks."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.checkpoints.quantized.layouts import Layout
from engine.checkpoints.quantized.matrices import StoredMatrix
from engine.checkpoints.quantized.unpacking import unpack
from engine.checkpoints.weights import Shapes
from engine.kernels.weights import QuantizedWeight


@dataclass
class RandomWeights:
    """Random tensors of given shapes. The same name always gives the same values on one device."""

    shapes: Shapes
    dtype: torch.dtype
    device: torch.device
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # of the matrices that are quantized

    def read(self, name: str) -> Tensor | QuantizedWeight:
        layout = self.layouts.get(name)
        return _random_matrix(name, layout, *self.shapes[name]) if layout else self.floats(name)

    def floats(self, name: str) -> Tensor:
        """Returns a tensor as floats, whatever its layout."""
        shape = self.shapes[name]
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        middle, spread = float("norm" in name), shape[-1] ** -0.5
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.uniform_(middle - spread, middle + spread, generator=generator)


def _random_matrix(name: str, layout: Layout, outputs: int, inputs: int) -> QuantizedWeight:
    """Returns what random tensors in a checkpoint's layout unpack into."""
    generator, parts = torch.Generator().manual_seed(zlib.crc32(name.encode())), layout.parts(outputs, inputs)

    def noise(role: str) -> Tensor:
        (_, shape, (dtype, *_)), half = parts[role][0], 2 ** (layout.bits - 1)
        if dtype == "I32":
            return torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)
        if dtype == "U8":
            return torch.randint(256, shape, generator=generator, dtype=torch.uint8)
        values = torch.randint(-half, half, shape, generator=generator, dtype=torch.int8)
        return values if dtype == "I8" else values.bitwise_and_(~8).view(torch.float8_e4m3fn)  # which is never NaN

    scales = torch.full(parts["scales"][0].shape, 2 ** (1 - layout.bits) * inputs**-0.5, dtype=torch.float16)
    if layout.packing == "mxfp4":  # whose scales are stored as their exponents
        scales = scales.float().log2().round().add(127).to(torch.uint8)
    tensors = {"values": noise("values"), "scales": scales} | ({} if layout.symmetric else {"zeros": noise("zeros")})
    if layout.reordered:  # projections of one input have one order
        generator.manual_seed(zlib.crc32(name.rsplit(".", 2)[0].encode()))
        tensors["groups"] = torch.randperm(inputs, generator=generator) // (layout.group or inputs)
    names = dict.fromkeys(tensors, name)
    return unpack(StoredMatrix(module=name, shape=(outputs, inputs), layout=layout, parts=names), tensors)
