"""Copies each type of weight into panels, without changing a value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.memory import Arena
from engine.kernels.cpu.products.codes import PLANES, SLICE_VECTORS
from engine.kernels.cpu.products.layout import BFLOAT16, CHUNK, FLOAT16, FLOAT32, FP8, GROUPED, SLICE, Layout
from engine.kernels.cpu.tiles import PANEL
from engine.kernels.cpu.vectors import CONVERTS_FLOAT16, LANES
from engine.kernels.weights import DenseWeight, Fp8Weight, GroupedWeight, LinearWeight

ENCODINGS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
BATCH_VALUES = 2**20  # packed at a time, so that their copies stay small
TABLE_ZERO = 128


@dataclass(frozen=True)
class Panels:
    """A packed matrix."""

    values: Tensor  # [panels, …]
    layout: Layout
    described: Tensor  # the layout as int64, for compiled code
    referred: tuple[Tensor | None, ...]  # what the layout has the addresses of


def pack(weight: LinearWeight, arena: Arena) -> Panels:
    """Copies a weight into panels in the arena."""
    count, inputs = -(-weight.shape[0] // PANEL), weight.shape[1]
    referred: tuple[Tensor | None, ...] = ()
    if isinstance(weight, DenseWeight):
        values = arena.take((count, inputs, PANEL), dtype := _readable(weight.values.dtype))
        copy_floats(weight.values, values)
        row_words = PANEL * dtype.itemsize // 4
        layout = Layout(ENCODINGS[dtype], inputs * row_words, CHUNK * row_words)
    else:
        if isinstance(weight, GroupedWeight):
            table = torch.tensor(weight.table).add(TABLE_ZERO).to(torch.uint8) if weight.table else None
            referred = (table, None if weight.input_order is None else weight.input_order.int().clone())
        layout = _layout(weight, *(0 if one is None else one.data_ptr() for one in referred))
        values = arena.take((count, layout.panel_words), torch.int32)
        for target, part in _batches(weight, values):
            _copy_blocks(part, layout, target)
    return Panels(values, layout, torch.tensor(layout), referred)


def _readable(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 and not CONVERTS_FLOAT16 else dtype


def copy_floats(floats: Tensor, panels: Tensor) -> None:
    """Fills [panels, columns, PANEL] from [outputs, columns]."""
    whole = len(floats) // PANEL
    rest = functional.pad(floats[whole * PANEL :], (0, 0, 0, -len(floats) % PANEL))
    for source, target in ((floats[: whole * PANEL], panels[:whole]), (rest, panels[whole:])):
        if panels.dtype == torch.bfloat16:
            target.unflatten(2, (LANES, 2)).copy_(source.unflatten(0, (len(target), 2, LANES)).permute(0, 3, 2, 1))
        else:
            target.copy_(source.unflatten(0, (len(target), PANEL)).transpose(1, 2))


def _layout(weight: GroupedWeight | Fp8Weight, table: int = 0, input_order: int = 0) -> Layout:
    """Lays a quantized weight out. Blocks and groups that don't divide a chunk are cut into parts that do."""
    inputs, dtype = weight.shape[1], _readable(weight.scales.dtype)
    block = CHUNK if weight.block >= inputs else math.gcd(weight.block, CHUNK)
    layout = Layout(FP8, 0, 0, block_slices=block // SLICE, scale_encoding=ENCODINGS[dtype], bits=8)
    header = float_words = PANEL * dtype.itemsize // 4
    if isinstance(weight, GroupedWeight):
        group = block if weight.group >= inputs else math.gcd(weight.group, block)
        places, byte_words = {}, block // group * PANEL // 4
        for name, size in (("offsets", float_words), ("multipliers", byte_words), ("offset_multipliers", byte_words)):
            if getattr(weight, name) is not None:
                places[name], header = header, header + size
        zero = TABLE_ZERO if table else weight.zero
        layout = layout._replace(encoding=GROUPED, bits=weight.bits, zero=zero, group_slices=group // SLICE, **places)
        layout = layout._replace(largest=_largest_integer(weight))
    header, slice_words = -(-header // LANES) * LANES, layout.bits * LANES
    return layout._replace(
        panel_words=-(-inputs // block) * header + -(-inputs // SLICE) * slice_words,
        chunk_words=CHUNK // block * header + CHUNK // SLICE * slice_words,
        header_words=header,
        table=table,
        input_order=input_order,
    )


def _largest_integer(weight: GroupedWeight) -> int:
    values = weight.table or (-weight.zero, 2**weight.bits - 1 - weight.zero)
    multipliers = (1,) if weight.multipliers is None else map(int, weight.multipliers.aminmax())
    return max(map(abs, values)) * max(1, *map(abs, multipliers))


def _batches(weight: GroupedWeight | Fp8Weight, panels: Tensor) -> Iterator[tuple[Tensor, GroupedWeight | Fp8Weight]]:
    """Yields a few panels at a time, each time with their outputs' weights, padded to whole panels."""
    count = max(1, BATCH_VALUES // (PANEL * weight.shape[1]))
    for index, target in enumerate(panels.split(count)):
        part = weight.rows(slice(index * count * PANEL, (index + 1) * count * PANEL))
        yield target, part.map(lambda one: _padded(one, PANEL, 1))


def _copy_blocks(weight: GroupedWeight | Fp8Weight, layout: Layout, panels: Tensor) -> None:
    """Fills int32 [panels, words]. The last block's slices end where the inputs do."""
    inputs, block = weight.shape[1], layout.block_slices * SLICE
    count, dtype = -(-inputs // block), _readable(weight.scales.dtype)
    blocks = panels.new_zeros(len(panels), count, layout.header_words + layout.block_slices * layout.bits * LANES)

    def put(place: int, factors: Tensor | None, given: int, wanted: int, dtype: torch.dtype) -> None:
        """Writes factors, of which there is one for each `given` inputs, as one for each `wanted`."""
        if factors is not None:
            columns = (torch.arange(0, count * block, wanted) // given).clamp_(max=factors.shape[1] - 1)
            rows = torch.empty(len(panels), len(columns), PANEL, dtype=dtype)
            copy_floats(factors if len(columns) == factors.shape[1] and given == wanted else factors[:, columns], rows)
            words = rows.view(torch.int32).view(len(panels), count, -1)
            blocks[:, :, place : place + words.shape[2]] = words

    put(0, weight.scales, weight.block, block, dtype)
    codes = blocks[:, :, layout.header_words :]
    if isinstance(weight, GroupedWeight):
        put(layout.offsets, weight.offsets, weight.block, block, dtype)
        put(layout.multipliers, weight.multipliers, weight.group, layout.group_slices * SLICE, torch.int8)
        put(layout.offset_multipliers, weight.offset_multipliers, weight.group, layout.group_slices * SLICE, torch.int8)
        _copy_codes(_padded(weight.codes, 1, block), layout.bits, codes)
    else:
        values = _padded(weight.values, 1, block).view(len(panels), PANEL, count, block)
        codes.view(torch.uint8).unflatten(2, (block, PANEL)).copy_(values.permute(0, 2, 3, 1))
    panels.copy_(blocks.flatten(1)[:, : panels.shape[1]])


def _copy_codes(codes: Tensor, bits: int, target: Tensor) -> None:
    """Fills int32 [panels, blocks, words] with slices in the form that `codes.py` describes."""
    panels, blocks, _ = target.shape
    pairs = codes.view(torch.int16).view(panels, 2, LANES, blocks, -1, SLICE // 2)
    vectors = pairs.permute(0, 3, 4, 5, 1, 2).contiguous().view(torch.uint8).flatten(3, 4).to(torch.int16)
    planes, done = target.view(torch.int16).unflatten(2, (-1, bits, 2 * LANES)), 0
    for width in PLANES[bits]:
        own = vectors if width == bits else (vectors >> done).bitwise_and_(2**width - 1)
        fields = own.unflatten(3, (width, SLICE_VECTORS // width)).unbind(4)
        for index, field in enumerate(fields[1:], 1):
            fields[0].add_(field, alpha=(2 ** (index * width) + 2**15) % 2**16 - 2**15)  # as an int16
        planes[:, :, :, done : done + width] = fields[0]
        done += width


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Returns a contiguous matrix, with zeros added up to multiples of these sizes."""
    padding = (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows)
    return (functional.pad(matrix, padding) if any(padding) else matrix).contiguous()
