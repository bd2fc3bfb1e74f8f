"""Emits the operations of a mixture of experts, which `products/experts.py` implements."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.cpu.activations import gate_shape
from engine.kernels.cpu.products import experts, linear
from engine.kernels.cpu.products.layout import CHUNK
from engine.kernels.cpu.program import Op
from engine.kernels.cpu.recorder import Recorder
from engine.kernels.cpu.tiles import LINE_WORDS, PANEL
from engine.kernels.interface import Matrix
from engine.kernels.operands import Experts


class ExpertMatrices:
    """One projection of every expert, with a table of their addresses."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self.matrices = matrices
        tensors = ((one.weight.values, one.weight.described, one.bias) for one in matrices)
        self.described = torch.tensor([[one.data_ptr() for one in three if one is not None] for three in tensors])


def emit_mixture(ops: Recorder, x: Tensor, logits: Tensor, given: Experts, out: Tensor) -> None:
    """Emits routing, the two products with their inputs arranged, and the weighted sum."""
    (rows, width), middle, top_k = x.shape, given.middle, given.top_k
    count, slots = rows * top_k, experts.most_blocks(rows * top_k, given.count)
    row_words = (experts.PAIR_WORDS, linear.arranged_words.py_func(max(width, middle)), max(2 * middle, width))
    sizes = [
        -(-size // LINE_WORDS) * LINE_WORDS
        for size in (slots * experts.BLOCK_WORDS, *(count * one for one in row_words))
    ]
    blocks, pairs, arranged, results = ops.workspace(sum(sizes))[: sum(sizes)].split(sizes)

    def multiply(table: ExpertMatrices, inputs: int) -> None:
        outputs, layout = table.matrices[0].outputs, table.matrices[0].weight.layout
        panels = linear.task_panels(usual := -(-count // slots), layout)
        across, scratch = (
            -(-outputs // (panels * PANEL)),
            linear.EXPANDED_WORDS + 2 * panels * linear.BLOCK_ROWS * PANEL,
        )
        arguments = (arranged, table, blocks, results, inputs, outputs, panels, across)
        ops.emit(Op.EXPERT_LINEAR, slots * across, usual, arguments, scratch)

    routing = (logits, pairs, blocks, slots, rows, given.count, top_k, given.normalized, given.scales)
    ops.emit(Op.ROUTE, 1, rows, routing, 4 * given.count)
    ops.by_rows(Op.EXPERT_INPUTS, count, x, arranged, pairs, blocks, given.gate_up, width, top_k, scratch_floats=CHUNK)
    multiply(given.gate_up, width)
    gating = (results, arranged, pairs, blocks, given.down, middle, 0, *gate_shape(given.gate))
    ops.by_rows(Op.EXPERT_INPUTS, count, *gating, scratch_floats=CHUNK + middle)
    multiply(given.down, middle)
    ops.by_rows(Op.COMBINE, rows, results, pairs, out, width, top_k)
