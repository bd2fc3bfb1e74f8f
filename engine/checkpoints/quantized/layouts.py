"""The ways in which a quantized matrix is stored: its tensors' names, shapes and dtypes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Shape = tuple[int, ...]

FLOATS = ("F16", "BF16", "F32")
SMALLEST_GROUP = 16  # the kernels' groups are multiples of it
MXFP4_GROUP = 32
LONGEST_PACKED_BLOCK = 256  # the kernels repeat a scale that more inputs share


class Part(NamedTuple):
    """One way in which one of a matrix's tensors may be stored."""

    suffix: str  # after the module's name
    shape: Shape
    dtypes: tuple[str, ...]  # as safetensors names them


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a matrix is stored.

    | packing | values |
    |---|---|
    | awq | int32 [inputs, outputs / 8], with each word's outputs shuffled |
    | gptq | int32 [words, outputs], each column a stream of bits |
    | int32 | int32 [outputs, words], each row a stream of bits |
    | int8, fp8 | [outputs, inputs] |
    | mxfp4 | uint8 [outputs, groups, 16], two 4-bit floats to a byte, with an exponent for each group |
    """

    packing: Literal["awq", "gptq", "int32", "int8", "fp8", "mxfp4"]
    bits: int
    rows: int | None = 1  # the outputs that share a scale; None is all
    group: int | None = None  # the inputs that share one, likewise
    symmetric: bool = True
    reordered: bool = False  # whether each input's group must be listed (act-order)
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point less one

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Returns the rows and columns of a matrix's scales."""
        return -(-outputs // (self.rows or outputs)), -(-inputs // (self.group or inputs))

    def parts(self, outputs: int, inputs: int) -> dict[str, list[Part]]:
        """Returns the ways in which each tensor of a matrix may be stored, by its role."""
        rows, groups = grid = self.grid(outputs, inputs)
        if self.packing in ("awq", "gptq"):
            values = (inputs, self._words(outputs)) if self.packing == "awq" else (self._words(inputs), outputs)
            return {
                "values": [Part("qweight", values, ("I32",))],
                "scales": [Part("scales", (groups, outputs), FLOATS)],
                "zeros": [Part("qzeros", (groups, self._words(outputs)), ("I32",))],
                "groups": [Part("g_idx", (inputs,), ("I32", "I64"))],
            }
        if self.packing == "mxfp4":
            return {
                "values": [Part("blocks", (outputs, groups, MXFP4_GROUP // 2), ("U8",))],
                "scales": [Part("scales", grid, ("U8",))],
            }
        if self.packing == "fp8":
            return {
                "values": [Part("weight", (outputs, inputs), ("F8_E4M3",))],
                "scales": [Part(name, grid, (*FLOATS, "F8_E8M0")) for name in ("weight_scale", "weight_scale_inv")],
                "zeros": [Part("weight_zero_point", grid, ("F8_E4M3",))],
            }
        parts = {
            "values": [Part("weight", (outputs, inputs), ("I8",))],
            "scales": [Part("weight_scale", grid, FLOATS)],
            "zeros": [Part("weight_zero_point", grid, ("I8",))],
            "groups": [Part("weight_g_idx", (inputs,), ("I32", "I64"))],
        }
        if self.packing == "int32":
            parts["values"] = [Part("weight_packed", (outputs, self._words(inputs)), ("I32",))]
            parts["zeros"].insert(0, Part("weight_zero_point", (self._words(rows), groups), ("I32",)))
            parts["shape"] = [Part("weight_shape", (2,), ("I32", "I64"))]
        return parts

    def needs(self, role: str) -> bool:
        """Tells whether a matrix must have a tensor of this role."""
        if role == "zeros":
            return not self.symmetric or self.packing == "gptq"
        return role != "groups" or (self.reordered and self.group is not None)

    def holds(self, outputs: int, inputs: int) -> bool:
        """Tells whether a matrix of this shape can be stored so, in whole words or groups."""
        if self.packing == "mxfp4":
            return inputs % MXFP4_GROUP == 0
        return {"awq": outputs, "gptq": inputs}.get(self.packing, 0) * self.bits % 32 == 0

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        """Returns about how much memory a matrix takes once the kernels have packed it."""
        blocks = outputs * -(-inputs // min(self.group or inputs, LONGEST_PACKED_BLOCK))
        scale = 4 if self.packing == "fp8" else 2
        return outputs * inputs * self.bits // 8 + blocks * (scale if self.symmetric else 2 * scale + 1)

    def _words(self, values: int) -> int:
        return -(-values * self.bits // 32)
