"""Turns a quantized matrix's stored tensors into one of the kernels' types, with its own values and scales.

The work is on bytes and words, so a matrix takes about a byte for each weight until the kernels pack it.
An expert's matrix is never simplified for what it happens to hold, since all experts must be packed in one way.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from engine.checkpoints.gguf.blocks import FP4_VALUES
from engine.checkpoints.quantized.layouts import MXFP4_GROUP, Layout
from engine.checkpoints.quantized.matrices import StoredMatrix
from engine.kernels.weights import SMALLEST_GROUP, Fp8Weight, GroupedWeight, QuantizedWeight
from engine.types.errors import UnsupportedModel

AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs lies in it
ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # by the fields' bits


def unpack(matrix: StoredMatrix, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
    """Returns a matrix, given its tensors by role. Raises `UnsupportedModel` if they hold what no tool writes."""
    layout, (outputs, inputs), scales = matrix.layout, matrix.shape, tensors["scales"]
    if layout.packing == "mxfp4":
        return _mxfp4(matrix, tensors["values"], scales.reshape(outputs, -1))
    scales = _by_output(matrix, scales.float() if layout.packing == "fp8" else scales)
    if not scales.isfinite().all():
        raise _damaged(matrix, "scales", "a scale that is infinite or NaN")
    if layout.packing == "fp8":
        values = tensors["values"].view(torch.uint8)
        if values.max() == 0xFF or values.view(torch.int8).max() == 0x7F:
            raise _damaged(matrix, "values", "NaN")
        if "zeros" in tensors and tensors["zeros"].float().any():
            raise _damaged(matrix, "zeros", "a zero point that isn't 0")
        return Fp8Weight(values=values, block=min(layout.group or inputs, inputs), scales=scales)
    codes, order = _codes(matrix, tensors["values"]), _input_order(matrix, tensors.get("groups"))
    whole = -(-inputs // SMALLEST_GROUP) * SMALLEST_GROUP
    block, (zero, zero_points) = min(layout.group or whole, whole), _zero_points(matrix, tensors.get("zeros"))
    return GroupedWeight(
        codes=codes if order is None else codes.gather(1, order.expand(outputs, -1)),
        bits=layout.bits,
        zero=zero,
        block=block,
        scales=scales,
        offsets=None if zero_points is None else scales,
        group=block,
        offset_multipliers=zero_points,
        input_order=None if order is None else order.int(),
    )


def _mxfp4(matrix: StoredMatrix, pairs: Tensor, exponents: Tensor) -> GroupedWeight:
    """A scale is 2 ** (exponent - 127), and is halved since the table is doubled. bfloat16 holds each exactly."""
    if exponents.max() == 0xFF:
        raise _damaged(matrix, "scales", "a scale that is NaN")
    powers = torch.arange(-128, 127, dtype=torch.float64).exp2().bfloat16()
    return GroupedWeight(
        codes=_fields(pairs.flatten(1), 4, matrix.shape[1]),
        bits=4,
        table=FP4_VALUES,
        block=MXFP4_GROUP,
        scales=powers[exponents.int()],
        group=MXFP4_GROUP,
    )


def _codes(matrix: StoredMatrix, values: Tensor) -> Tensor:
    """Returns uint8 [outputs, inputs]. Signed values are raised by half their range."""
    layout, inputs = matrix.layout, matrix.shape[1]
    if layout.packing == "awq":
        return _awq_fields(values)
    if layout.packing == "int8":
        return _unsigned(matrix, "values", values)
    return _fields(values.T if layout.packing == "gptq" else values, layout.bits, inputs)


def _zero_points(matrix: StoredMatrix, stored: Tensor | None) -> tuple[int, Tensor | None]:
    """Returns the code that stands for zero, and int8 [outputs, groups] to add to it unless all groups agree."""
    layout, middle = matrix.layout, 2 ** (matrix.layout.bits - 1)
    if stored is None:
        return middle, None
    rows, groups = layout.grid(*matrix.shape)
    if layout.packing == "awq":
        zeros = _awq_fields(stored.reshape(groups, -1))
    elif layout.packing == "gptq":
        zeros = _by_output(matrix, _gptq_zero_points(layout, stored.reshape(groups, -1), rows))
    elif stored.dtype == torch.int32:
        zeros = _by_output(matrix, _fields(stored.reshape(-1, groups).T, layout.bits, rows).T)
    else:
        zeros = _by_output(matrix, _unsigned(matrix, "zeros", stored))
    if (lowest := int(zeros.min())) != int(zeros.max()) or (matrix.is_expert and not layout.symmetric):
        return (middle, (zeros ^ middle).view(torch.int8)) if layout.bits == 8 else (0, zeros.view(torch.int8))
    if layout.packing != "gptq" or not layout.symmetric:
        return lowest, None
    # Symmetric weights have one zero point in either format, and some checkpoints name the wrong format.
    if lowest - layout.zeros_less_one not in (middle - 1, middle):
        raise _damaged(matrix, "zeros", f"the zero point {lowest} for symmetric weights")
    return middle, None


def _gptq_zero_points(layout: Layout, words: Tensor, outputs: int) -> Tensor:
    """Returns uint8 [groups, outputs].

    GPTQModel takes one from each field by subtracting from whole words, so a zero point of 0 borrows from the next.
    """
    if layout.zeros_less_one and layout.bits in ONE_IN_EACH_FIELD:
        return _fields(words + ONE_IN_EACH_FIELD[layout.bits], layout.bits, outputs)
    return (_fields(words, layout.bits, outputs) + int(layout.zeros_less_one)) & (2**layout.bits - 1)


def _input_order(matrix: StoredMatrix, groups: Tensor | None) -> Tensor | None:
    """Returns the inputs in the order of their groups, or None if they are stored so."""
    if groups is None or (not matrix.layout.reordered and (groups == -1).all()):  # which compressed-tensors left unset
        return None
    inputs = matrix.shape[1]
    usual, (ranked, order) = torch.arange(inputs) // (matrix.layout.group or inputs), groups.flatten().sort(stable=True)
    if ranked[0] < 0 or ranked[-1] > usual[-1]:
        raise _damaged(matrix, "groups", f"a group that isn't from 0 to {int(usual[-1])}")
    if (ranked != usual).any():
        raise _damaged(matrix, "groups", "groups of other sizes than group_size")
    return None if (groups.flatten() == usual).all() and not (matrix.is_expert and matrix.layout.reordered) else order


def _by_output(matrix: StoredMatrix, factors: Tensor) -> Tensor:
    """Returns a copy of stored scales or zero points as [outputs, groups]."""
    layout, (outputs, inputs) = matrix.layout, matrix.shape
    rows, groups = layout.grid(outputs, inputs)
    grid = factors.reshape(groups, rows).T if layout.packing in ("awq", "gptq") else factors.reshape(rows, groups)
    return grid.index_select(0, torch.arange(outputs) // (layout.rows or outputs))


def _unsigned(matrix: StoredMatrix, role: str, values: Tensor) -> Tensor:
    bits = matrix.layout.bits
    codes = values.view(torch.uint8) + 2 ** (bits - 1)
    if bits < 8 and codes.max() >= 2**bits:
        raise _damaged(matrix, role, f"a value of more than {bits} bits")
    return codes


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns uint8 [rows, count] of integer [rows, words], each row a stream of fields from its lowest bit on."""
    stream = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        pairs = stream.short()
        stream = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    elif bits < 8:
        runs = functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))  # of eight fields each
        fields = runs.new_empty(*runs.shape[:2], 8)
        for index in range(8):
            byte, shift = divmod(index * bits, 8)
            fields[..., index] = runs[..., byte] >> shift
            if shift + bits > 8:
                fields[..., index] |= runs[..., byte + 1] << (8 - shift)
        stream = fields.bitwise_and_(2**bits - 1).flatten(1)
    return stream[:, :count].contiguous()


def _awq_fields(words: Tensor) -> Tensor:
    """Returns uint8 [8 * columns, rows] of AWQ's int32 [rows, columns]."""
    words = words.T.contiguous()
    fields = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for output, nibble in enumerate(AWQ_NIBBLES):
        fields[:, output] = words >> 4 * nibble
    return fields.bitwise_and_(15).flatten(0, 1)


def _damaged(matrix: StoredMatrix, role: str, fault: str) -> UnsupportedModel:
    return UnsupportedModel(f"{matrix.parts[role]} is damaged. It holds {fault}.")
