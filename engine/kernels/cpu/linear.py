"""Linear layers: packing weights into panels, multiplying by them, and reading embeddings back out of them."""

import torch
from llvmlite import ir
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu import expanded
from engine.kernels.cpu.activations import apply_gelu
from engine.kernels.cpu.integers import GROUP_WORDS, ROUNDED_WORDS, product_int8
from engine.kernels.cpu.tiles import (
    CHUNK,
    MOST_ROWS,
    PANEL,
    STREAMS,
    WIDE_ROWS,
    WIDE_ZEN,
    Lines,
    product_bfloat16,
    product_float16,
    product_float32,
)
from engine.kernels.cpu.vectors import (
    CONVERTS_FLOAT16,
    LANES,
    Pointer,
    Real,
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
from engine.kernels.quantization import GROUP
from engine.kernels.weights import GroupedWeight

FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8)
FLOAT32, BFLOAT16, FLOAT16, INT8 = range(len(FORMATS))
NEAR_WORDS = 1024 if WIDE_ZEN else 256
BLOCK_ROWS = 128
CACHED_BYTES = 10 * 2**20  # of weights that a last-level cache can be expected to keep


def pack_panels(weight: Tensor, panels: Tensor) -> None:
    """Fills [panels, inputs, PANEL] from [outputs, inputs]."""
    whole = len(weight) // PANEL
    rest = functional.pad(weight[whole * PANEL :], (0, 0, 0, -len(weight) % PANEL))
    for source, target in ((weight[: whole * PANEL], panels[:whole]), (rest, panels[whole:])):
        if panels.dtype == torch.bfloat16:
            target.unflatten(2, (LANES, 2)).copy_(source.unflatten(0, (len(target), 2, LANES)).permute(0, 3, 2, 1))
        else:
            target.copy_(source.unflatten(0, (len(target), PANEL)).transpose(1, 2))


def pack_groups(weight: GroupedWeight, panels: Tensor) -> None:
    """Fills int8 [panels, groups, 1 + PAIRS, 2 * PANEL], where a group's first row is its scales."""
    pack_panels(weight.scales, panels[:, :, 0].view(torch.bfloat16))
    for target, integers in zip(panels.split(16), weight.integers.split(16 * PANEL), strict=True):  # keeps copies small
        padded = functional.pad(integers, (0, 0, 0, 0, 0, -len(integers) % PANEL))
        target[:, :, 1:] = padded.unflatten(2, (-1, 2)).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1, 4).flatten(3)


def task_panels(rows: int) -> int:
    """Returns how many panels one task of a product takes.

    Two share each read of the inputs. But with few rows the time goes into reading weights, which AMD's Zen does
    fastest in one long run.
    """
    return 1 if WIDE_ZEN and rows <= 2 * MOST_ROWS else 2


def block_rows(rows: int, weight_bytes: int) -> int:
    """Returns how many rows one task of a product takes: few enough that they stay cached from one task to the next.

    Every block reads all the weights, so blocks are taller where those would come from memory each time.
    """
    blocks = max(1, -(-rows // (BLOCK_ROWS if weight_bytes <= CACHED_BYTES else 4 * BLOCK_ROWS)))
    return max(1, min(rows, -(-rows // (blocks * MOST_ROWS)) * MOST_ROWS))


@compiled
def _words(encoding: int, inputs: int) -> int:
    """Returns how many 32-bit words so many inputs take in a panel."""
    if encoding == INT8:
        return (inputs + GROUP - 1) // GROUP * GROUP_WORDS
    return inputs * (PANEL if encoding == FLOAT32 else PANEL // 2)


@compiled
def weights_of(task: int, op: Pointer) -> Lines:
    """Returns where a task's weights begin, and the words from one panel to the next."""
    panel_words = _words(op[7], op[5])
    return at(floats(op[1]), task % op[9] * op[8] * panel_words), panel_words


@compiled
def linear(task: int, op: Pointer, following: Lines, scratch: Pointer) -> None:
    """Multiplies a block of rows by one task's panel or two. A sum that pauses between chunks keeps its order.

    `op` holds x, the weights, the bias, out, the rows, inputs and outputs, the weights' encoding, the panels in a task,
    the tasks and the rows in a block, whether GELU follows and of what kind, and the units of any expanded weights.
    `following` is the weights that this thread will probably read next.
    """
    (weight, panel_words), bias, units = weights_of(task, op), floats(op[2]), op[14]
    inputs, outputs, encoding, task_width = op[5], op[6], op[7], op[8] * PANEL
    top, first = task // op[9] * op[10], task % op[9] * task_width
    row_words = (inputs + GROUP - 1) // GROUP * ROUNDED_WORDS if encoding == INT8 else inputs
    if units:
        row_words = expanded.row_words(inputs)
    x, out, rows = at(floats(op[0]), top * row_words), at(floats(op[3]), top * outputs), min(op[10], op[4] - top)
    width = min(task_width, outputs - first)
    ragged = width % PANEL != 0  # tiles write whole panels, which would run into the next row
    start, target = (at(bias, first), 0), (scratch, task_width) if ragged else (at(out, first), outputs)
    panels, chunk = (width + PANEL - 1) // PANEL, CHUNK if rows > MOST_ROWS or units else inputs
    for done in range(0, inputs, chunk):
        depth, left = min(chunk, inputs - done), (at(x, done), inputs)
        right, groups = at(weight, _words(encoding, done)), (depth + GROUP - 1) // GROUP
        if rows <= WIDE_ROWS and STREAMS == 1 and not units:  # only memory limits these: it is quickest just ahead
            prefetch, words = (at(right, NEAR_WORDS), panel_words), panel_words
        elif done + depth < inputs:
            prefetch = (at(right, _words(encoding, depth)), panel_words)
            words = _words(encoding, min(chunk, inputs - done - depth))
        else:
            prefetch, words = following, min(following[1], _words(encoding, min(chunk, inputs)))
        given = (rows, panels, depth, left, (right, panel_words), start, target, prefetch, words)
        if encoding == BFLOAT16:
            product_bfloat16(*given)
        elif encoding == FLOAT32:
            product_float32(*given)
        elif units:
            space, rounded = at(scratch, op[10] * task_width), (at(x, done // CHUNK * expanded.CHUNK_WORDS), row_words)
            wide = expanded.expand((right, panel_words), at(floats(units), first), panels, groups, space)
            expanded.product(rows, panels, groups, rounded, wide, start, target, prefetch, words)
        elif encoding == INT8:
            rounded = (at(x, done // GROUP * ROUNDED_WORDS), row_words)
            product_int8(rows, panels, groups, rounded, (right, panel_words), start, target, prefetch, words)
        elif CONVERTS_FLOAT16:
            product_float16(*given)
        start = target
    if op[11]:
        apply_gelu(target[0], target[1], rows, width, op[12], op[13])
    if ragged:
        for row in range(rows):
            scale(at(scratch, row * target[1]), 1.0, at(out, row * outputs + first), width)


@instruction(real, pointer, integer)
def _read_float16(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    if not CONVERTS_FLOAT16:  # such weights are packed as float32
        return ir.FloatType()(0)
    halves = builder.bitcast(base, ir.HalfType().as_pointer())
    return builder.fpext(builder.load(builder.gep(halves, [index])), ir.FloatType())


@instruction(real, pointer, integer)
def _read_int8(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    integers = builder.bitcast(base, ir.IntType(8).as_pointer())
    return builder.sitofp(builder.load(builder.gep(integers, [index])), ir.FloatType())


@compiled
def _read_bfloat16(row: int, column: int) -> Real:
    word = ints(row)[column % LANES]
    return from_bits(word << 16 if column < LANES else word & -(2**16))


@compiled
def embed(row: int, op: Pointer) -> None:
    """Reads one token's embedding out of a packed matrix, so that a tied head needs no second copy."""
    token, width, encoding = ints(op[0])[row], op[3], op[4]
    out = at(floats(op[2]), row * width)
    panel, column = op[1] + 4 * (token // PANEL) * _words(encoding, width), token % PANEL
    for i in range(width):
        if encoding == BFLOAT16:
            out[i] = _read_bfloat16(panel + 2 * PANEL * i, column)
        elif encoding == FLOAT32:
            out[i] = floats(panel)[i * PANEL + column]
        elif encoding == INT8:
            group = panel + 4 * (i // GROUP) * GROUP_WORDS
            place = 2 * ((1 + i % GROUP // 2) * PANEL + column) + i % 2
            out[i] = _read_int8(floats(group), place) * _read_bfloat16(group, column)
        else:
            out[i] = _read_float16(floats(panel), i * PANEL + column)
