"""Linear layers: packing weights into panels, multiplying by them, and reading embeddings back out of them."""

import torch
from llvmlite import ir
from torch import Tensor

from engine.kernels.cpu.tiles import PANEL, product_bfloat16, product_float16, product_float32
from engine.kernels.cpu.vectors import (
    FEATURES,
    LANES,
    Pointer,
    at,
    compiled,
    floats,
    from_bits,
    instruction,
    integer,
    ints,
    pointer,
    real,
    scale,
)

FORMATS = (torch.float32, torch.bfloat16, torch.float16)
FLOAT32, BFLOAT16, FLOAT16 = range(len(FORMATS))
WIDENS_FLOAT16 = bool(FEATURES & {"f16c", "fp-armv8"})
TASK_PANELS = 2
MANY_ROWS = 64  # from here on, arithmetic takes far longer than fetching the weights
MOST_WORDS_AHEAD = 2**15  # a quarter of a small second-level cache


def pack_panels(weight: Tensor, panels: Tensor) -> None:
    """Fill zeroed [panels, inputs, PANEL] from [outputs, inputs]."""
    whole = len(weight) // PANEL
    rest = torch.zeros(PANEL * (len(panels) - whole), weight.shape[1], dtype=weight.dtype)
    rest[: len(weight) % PANEL] = weight[whole * PANEL :]
    for source, target in ((weight[: whole * PANEL], panels[:whole]), (rest, panels[whole:])):
        if panels.dtype == torch.bfloat16:
            target.unflatten(2, (LANES, 2)).copy_(source.unflatten(0, (len(target), 2, LANES)).permute(0, 3, 2, 1))
        else:
            target.copy_(source.unflatten(0, (len(target), PANEL)).transpose(1, 2))


@compiled
def linear(task: int, op: Pointer, scratch: Pointer) -> None:
    """A task is TASK_PANELS panels, for every row."""
    x, weight, bias, out = floats(op[0]), floats(op[1]), floats(op[2]), floats(op[3])
    rows, inputs, outputs, form = op[4], op[5], op[6], op[7]
    first = task * TASK_PANELS * PANEL
    width = min(TASK_PANELS * PANEL, outputs - first)
    ragged = width % PANEL != 0  # tiles write whole panels, which would run into the next row
    target, target_stride = (scratch, TASK_PANELS * PANEL) if ragged else (at(out, first), outputs)
    panel_stride = inputs * (PANEL if form == FLOAT32 else PANEL // 2)
    panels, right = (width + PANEL - 1) // PANEL, at(weight, task * TASK_PANELS * panel_stride)
    lookahead = TASK_PANELS * panel_stride  # the next task's weights
    if rows > MANY_ROWS and lookahead > MOST_WORDS_AHEAD:
        lookahead = 0  # they would evict this task's, which every tile of rows reads again
    given = (rows, panels, inputs, x, inputs, right, panel_stride, at(bias, first), 0, target, target_stride, lookahead)
    if form == BFLOAT16:
        product_bfloat16(*given)
    elif form == FLOAT32:
        product_float32(*given)
    elif WIDENS_FLOAT16:
        product_float16(*given)
    if ragged:
        for row in range(rows):
            scale(at(scratch, row * target_stride), 1.0, at(out, row * outputs + first), width)


@instruction(real, pointer, integer)
def _read_float16(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    if not WIDENS_FLOAT16:  # such weights are packed as float32, and the conversion would not link
        return ir.FloatType()(0)
    halves = builder.bitcast(base, ir.HalfType().as_pointer())
    return builder.fpext(builder.load(builder.gep(halves, [index])), ir.FloatType())


@compiled
def embed(row: int, op: Pointer) -> None:
    """Reads a packed matrix, so that a tied head needs no second copy."""
    token, weight, words, width, form = ints(op[0])[row], floats(op[1]), ints(op[1]), op[3], op[4]
    out = at(floats(op[2]), row * width)
    first, column = token // PANEL * width, token % PANEL
    for i in range(width):
        if form == BFLOAT16:
            word = words[(first + i) * LANES + column % LANES]
            out[i] = from_bits(word << 16 if column < LANES else word & -(2**16))
        elif form == FLOAT32:
            out[i] = weight[(first + i) * PANEL + column]
        else:
            out[i] = _read_float16(weight, (first + i) * PANEL + column)
