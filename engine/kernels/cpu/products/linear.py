"""The tasks of a matrix product, and reading embeddings back out of a packed matrix."""

from typing import Any, NamedTuple

from engine.kernels.cpu.activations import apply_gelu
from engine.kernels.cpu.products import codes, fp8, integers
from engine.kernels.cpu.products.inputs import ROW_WORDS
from engine.kernels.cpu.products.layout import BFLOAT16, CHUNK, FLOAT16, FP8, GROUPED, SLICE, Layout, layout_at
from engine.kernels.cpu.tiles import (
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
    at,
    compiled,
    floats,
    inlined,
    ints,
    merged,
    scale,
    store,
)

NEAR_WORDS = 1024 if WIDE_ZEN else 256
EXPANDED_WORDS = max(integers.EXPANDED_WORDS, CHUNK * PANEL)  # at the start of a task's scratch memory
FLOAT_ROW_WORDS = CHUNK + 16  # of a chunk of a row of copied inputs. An odd number of lines spreads over the cache.
BLOCK_ROWS = 144
FEW_ROWS = (*[min(MOST_ROWS, 8)] * 3, 0, 1)  # by encoding: the most rows that read whole panels
EXPANSION_ROWS = 5  # expanding a chunk takes as long as multiplying so many rows by it


class Task(NamedTuple):
    """A block of rows, and the panels to multiply them by."""

    layout: Layout
    x: Pointer  # all the rows
    all_rows: int
    top: int
    rows: int
    inputs: int
    weights: Lines
    panels: int
    bias: Pointer
    out: Lines


def task_panels(rows: int, layout: Layout) -> int:
    """Returns how many panels one task of a product takes.

    They share each read of the inputs. But with few rows the time goes into reading weights, which AMD's Zen does
    fastest in one long run.
    """
    if rows > 2 * MOST_ROWS:
        return 4
    return 1 if WIDE_ZEN or layout.encoding >= FP8 else 2


def block_rows(rows: int) -> int:
    """Returns how many rows one task of a product takes: few enough that a chunk of them stays cached."""
    blocks = max(1, -(-rows // BLOCK_ROWS))
    return max(1, min(rows, -(-rows // (blocks * MOST_ROWS)) * MOST_ROWS))


@inlined
def arranged_words(width: int) -> int:
    """Returns the room that one row's inputs take, however a product wants them."""
    return (width + CHUNK - 1) // CHUNK * FLOAT_ROW_WORDS


@compiled
def copy_inputs(row: int, op: Pointer) -> None:
    """Copies one row. `op` holds x, the result, the rows and the inputs."""
    copy_row(at(floats(op[0]), row * op[3]), floats(op[1]), row, op[2], op[3])


@compiled
def copy_row(source: Pointer, result: Pointer, row: int, rows: int, inputs: int) -> None:
    """Copies inputs into one row of [chunks, rows, FLOAT_ROW_WORDS]."""
    for first in range(0, inputs, CHUNK):
        target = at(result, (first // CHUNK * rows + row) * FLOAT_ROW_WORDS)
        scale(at(source, first), 1.0, target, min(CHUNK, inputs - first))


@compiled
def weights_of(task: int, op: Pointer) -> Lines:
    """Returns where a task's weights begin, and the words from one panel to the next."""
    panel_words = layout_at(op[7]).panel_words
    return at(floats(op[1]), task % op[9] * op[8] * panel_words), panel_words


@merged
def _multiply_chunks(task: Task, following: Pointer, scratch: Pointer) -> None:
    """Multiplies one chunk of one panel at a time, which stays in the first-level cache while all rows pass it."""
    layout, rows, (weights, panel_words), (out, out_words) = task.layout, task.rows, task.weights, task.out
    row_words = ROW_WORDS if layout.encoding == GROUPED else FLOAT_ROW_WORDS
    for chunk in range((task.inputs + CHUNK - 1) // CHUNK):
        depth, is_last = min(CHUNK, task.inputs - chunk * CHUNK), (chunk + 1) * CHUNK >= task.inputs
        x = (at(task.x, (chunk * task.all_rows + task.top) * row_words), row_words)
        next_chunk = following if is_last else at(weights, (chunk + 1) * layout.chunk_words)
        for panel in range(task.panels):
            own = at(weights, panel * panel_words + chunk * layout.chunk_words)
            soon = at(own, panel_words) if panel + 1 < task.panels else next_chunk
            sums = (at(scratch, EXPANDED_WORDS + panel * rows * PANEL), PANEL)
            start = sums if chunk else (at(task.bias, panel * PANEL), 0)
            end = (at(out, panel * PANEL), out_words) if is_last else sums
            if layout.encoding == GROUPED:
                slices = (depth + SLICE - 1) // SLICE
                early = layout.chunk_words * EXPANSION_ROWS // (EXPANSION_ROWS + rows)
                integers.expand(layout, own, slices, scratch, soon, early)
                turns, later, rest = slices * integers.TURNS, (at(soon, early), 0), layout.chunk_words - early
                integers.product(rows, 1, turns, x, (scratch, 0), start, end, later, rest)
            else:
                if layout.encoding == FP8:
                    fp8.expand(layout, own, depth, scratch)
                    own = scratch
                _multiply_floats(
                    layout.encoding, (rows, 1, depth, x, (own, 0), start, end, (soon, 0), layout.chunk_words)
                )


@merged
def _multiply_whole_panels(task: Task, following: Lines) -> None:
    """Multiplies so few rows that each weight is read only once, straight from memory."""
    layout, (weights, panel_words) = task.layout, task.weights
    if layout.encoding == GROUPED:
        for panel in range(task.panels):
            own, bias, out = (
                at(weights, panel * panel_words),
                at(task.bias, panel * PANEL),
                at(task.out[0], panel * PANEL),
            )
            soon = at(own, panel_words) if panel + 1 < task.panels else following[0]
            integers.multiply_row(layout, own, (task.inputs + SLICE - 1) // SLICE, task.x, bias, out, soon)
    else:
        is_near = task.rows <= WIDE_ROWS and STREAMS == 1  # only memory limits these: it is quickest just ahead
        later = (at(weights, NEAR_WORDS), panel_words) if is_near else following
        x, start, count = (task.x, task.inputs), (task.bias, 0), min(later[1], panel_words)
        _multiply_floats(
            layout.encoding, (task.rows, task.panels, task.inputs, x, task.weights, start, task.out, later, count)
        )


@merged
def _multiply_floats(encoding: int, arguments: tuple[Any, ...]) -> None:
    if encoding == BFLOAT16:
        product_bfloat16(*arguments)
    elif encoding != FLOAT16:
        product_float32(*arguments)
    elif CONVERTS_FLOAT16:
        product_float16(*arguments)


@merged
def linear(index: int, op: Pointer, following: Lines, scratch: Pointer) -> None:
    """Multiplies a block of rows by one task's panels. A sum that pauses between chunks keeps its order.

    `op` holds x, the weights, the bias, out, the rows, inputs and outputs, the weights' layout, the panels in a task,
    the tasks and the rows in a block, whether GELU follows and of what kind, and the words between rows of out.
    `following` is the weights that this thread will probably read next.
    """
    top, first = index // op[9] * op[10], index % op[9] * op[8] * PANEL
    rows, width = min(op[10], op[4] - top), min(op[8] * PANEL, op[6] - first)
    out, panels = at(floats(op[3]), top * op[14] + first), (width + PANEL - 1) // PANEL
    ragged = width % PANEL != 0  # tiles write whole panels, which would run past the outputs
    target = (at(scratch, EXPANDED_WORDS + panels * rows * PANEL), panels * PANEL) if ragged else (out, op[14])
    task = Task(
        layout=layout_at(op[7]),
        x=floats(op[0]),
        all_rows=op[4],
        top=top,
        rows=rows,
        inputs=op[5],
        weights=weights_of(index, op),
        panels=panels,
        bias=at(floats(op[2]), first),
        out=target,
    )
    if task.all_rows <= FEW_ROWS[task.layout.encoding]:
        _multiply_whole_panels(task, following)
    else:
        _multiply_chunks(task, following[0], scratch)
    if op[11]:
        apply_gelu(target[0], target[1], rows, width, op[12], op[13])
    if ragged:
        for row in range(rows):
            scale(at(target[0], row * target[1]), 1.0, at(out, row * op[14]), width)


@compiled
def embed(row: int, op: Pointer, scratch: Pointer) -> None:
    """Reads one token's embedding out of a packed matrix, so that a tied head needs no second copy."""
    token, width, layout = ints(op[0])[row], op[3], layout_at(op[4])
    out, column = at(floats(op[2]), row * width), token % PANEL
    for first in range(0, width, CHUNK):
        chunk = at(floats(op[1]), token // PANEL * layout.panel_words + first // CHUNK * layout.chunk_words)
        depth = min(CHUNK, width - first)
        if layout.encoding == GROUPED:
            integers.expand(layout, chunk, (depth + SLICE - 1) // SLICE, scratch, chunk, 0)
        elif layout.encoding == FP8:
            fp8.expand(layout, chunk, depth, scratch)
        else:
            for i in range(depth):
                low, high = codes.read_floats(at(chunk, i * (layout.chunk_words // CHUNK)), layout.encoding)
                store(scratch, i * PANEL + column // LANES * LANES, low if column < LANES else high)
        for i in range(depth):
            place = ints(layout.input_order)[first + i] if layout.input_order else first + i
            is_grouped = layout.encoding == GROUPED
            out[place] = (
                integers.expanded_weight(layout, scratch, i, column) if is_grouped else scratch[i * PANEL + column]
            )
