"""Finds the quantized matrices among a checkpoint's tensors, and checks each one's tensors against its layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from engine.checkpoints.experts import EXPERT
from engine.checkpoints.quantized.config import QuantizationConfig
from engine.checkpoints.quantized.layouts import MXFP4_GROUP, Layout, Part, Shape
from engine.checkpoints.tensors import PACKED_DTYPES, StoredTensor, read_bytes
from engine.types.errors import UnsupportedModel

VALUES = {"awq": "qweight", "gptq": "qweight", "int32": "weight_packed", "int8": "weight", "fp8": "weight"} | {
    "mxfp4": "blocks"
}


@dataclass(frozen=True, kw_only=True)
class StoredMatrix:
    """A quantized matrix whose tensors fit a layout."""

    module: str
    shape: tuple[int, int]  # its outputs and inputs
    layout: Layout
    parts: Mapping[str, str]  # the name of each of its tensors, by role

    @property
    def is_expert(self) -> bool:
        return bool(EXPERT.search(self.module))


def find_matrices(config: QuantizationConfig, tensors: Mapping[str, StoredTensor]) -> Iterator[StoredMatrix]:
    """Yields each quantized matrix. Raises `UnsupportedModel` for one that fits none of the config's layouts."""
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        layouts = [layout for layout in config.layouts if VALUES[layout.packing] == suffix]
        if not layouts or (suffix == "weight" and tensor.dtype not in ("I8", "F8_E4M3")):
            continue
        if suffix != "weight" and f"{module}.weight" in tensors:
            raise UnsupportedModel(f"The checkpoint has both {tensor.name} and {module}.weight.")
        if len(layouts) > 1 and (named := config.layout_of(tensor.name.rpartition(".")[0])) in layouts:
            layouts.sort(key=lambda layout: layout != named)
        yield _in_any(layouts, module, tensors)


def _in_any(layouts: list[Layout], module: str, tensors: Mapping[str, StoredTensor]) -> StoredMatrix:
    """Returns a module's matrix in the first layout that it fits, or raises what is wrong with the first."""
    faults = []
    distinct: dict[tuple[object, ...], Layout] = {}
    for layout in layouts:  # so that a matrix which has lost its zero points can't pass for a symmetric one
        distinct.setdefault((layout.packing, layout.bits, layout.rows, layout.group), layout)
    for layout in distinct.values():
        try:
            shape, parts = _shape(layout, module, tensors), {}
            for role, ways in layout.parts(*shape).items():
                if name := _find_part(ways, module, tensors, needed=role != "shape" and layout.needs(role)):
                    parts[role] = name
            return StoredMatrix(module=module, shape=shape, layout=layout, parts=parts)
        except UnsupportedModel as fault:
            faults.append(fault)
    raise faults[0]


def _shape(layout: Layout, module: str, tensors: Mapping[str, StoredTensor]) -> tuple[int, int]:
    """Returns the outputs and inputs that a module's values would have in a layout."""
    values = tensors[f"{module}.{VALUES[layout.packing]}"]
    if len(values.shape) != 2 + (layout.packing == "mxfp4") or not all(values.shape):
        raise UnsupportedModel(f"{values.name} has the shape {values.shape}, and only a matrix can be quantized.")
    rows, columns = values.shape[:2]
    if layout.packing == "mxfp4":
        return rows, columns * MXFP4_GROUP
    if layout.packing == "awq":
        return columns * 8, rows
    if layout.packing == "gptq":
        return columns, rows * 32 // layout.bits
    if layout.packing == "int32":  # the last word of a row may be short
        if not (name := _find_part(layout.parts(1, 1)["shape"], module, tensors, needed=not values.is_expert)):
            return rows, columns * 32 // layout.bits  # stacked experts don't state it
        stated = tensors[name]
        rows, columns = read_bytes(stated).view(PACKED_DTYPES[stated.dtype]).tolist()
        if min(rows, columns) < 1:
            raise UnsupportedModel(f"{stated.name} holds {[rows, columns]}, which is no matrix's shape.")
    return rows, columns


def _find_part(ways: list[Part], module: str, tensors: Mapping[str, StoredTensor], *, needed: bool) -> str:
    """Returns the name of the tensor that is stored in one of these ways, or "" if it is absent and not needed."""
    present = [(way, tensors[name]) for way in ways if (name := f"{module}.{way.suffix}") in tensors]
    if not present and needed:
        raise UnsupportedModel(f"The checkpoint lacks {module}.{ways[0].suffix}, which its quantized matrix needs.")
    for way, tensor in present:
        if tensor.dtype in way.dtypes and _squeezed(tensor.shape) == _squeezed(way.shape):
            return f"{module}.{way.suffix}"
    for way, tensor in present:
        raise UnsupportedModel(
            f"{tensor.name} is {tensor.dtype} of the shape {tensor.shape}, and the quantization_config calls for "
            f"{' or '.join(way.dtypes)} of the shape {way.shape}."
        )
    return ""


def _squeezed(shape: Shape) -> Shape:
    """Returns a shape without its sizes of one, in which the tools differ."""
    return tuple(size for size in shape if size != 1)
