"""Checks and times products on quantized weights, alone and in a whole model."""

from collections.abc import Iterator
from functools import partial

import torch

from engine.bench import cases
from engine.bench.gpu.card import Ceilings, Work, share, steady_seconds, triton_kernels
from engine.bench.gpu.checks import KERNEL_TOLERANCE, verdict, worst_row_error
from engine.bench.gpu.plan import BenchPlan, Costs, Result
from engine.bench.layouts import random_weight
from engine.kernels.gpu.quantized import MOST_FUSED_ROWS
from engine.kernels.interface import Kernels, Matrix
from engine.kernels.reference import ReferenceKernels
from engine.kernels.weights import QuantizedWeight

TIMED = ("awq", "q4_k", "fp8_block", "int8")
# Each layout is compiled apart, which takes most of the time. These have every width and every kind of scale.
CHECKED = (*TIMED, "q2_k", "q3_k", "q5_1", "q6_k", "mxfp4", "gptq")
TIMED_LAYERS = 4  # whose weights are several times the GPU's cache
DISTINCT_OUTPUTS = 256  # that a timed matrix repeats, which saves drawing them all


def checks(plan: BenchPlan) -> Iterator[Result]:
    """Checks products and embeddings against the reference kernels in float32, with each tiling of rows."""
    outputs, inputs = 32 * plan.sized(128) + 16, 16 * plan.sized(256)
    runs = [(layout, 3) for layout in CHECKED] + [("q4_k", rows) for rows in (30, 130, MOST_FUSED_ROWS + 1)]
    for dtype in plan.dtypes:
        ours = triton_kernels(plan, dtype)
        reference = ReferenceKernels(ours.device, torch.float32)
        for layout, rows in runs if dtype == plan.dtypes[0] else [("q4_k", 3), ("fp8_block", 3)]:
            weight = random_weight(layout, outputs, inputs)
            product = partial(cases.linear, weight=weight, rows=rows, biased=False, margin=16)
            got = product(ours)
            error = worst_row_error(got, product(reference))
            yield verdict(f"{layout}, {rows} rows, {dtype}", error, KERNEL_TOLERANCE[dtype])
            if layout == "q4_k" and rows <= MOST_FUSED_ROWS:
                changed = sum(not torch.equal(product(ours), got) for _ in range(plan.sized(10)))
                yield verdict(f"{layout}, {rows} rows, {dtype}: repeats that differ", changed, 0)
            if rows == 3:
                error = worst_row_error(*(cases.embed(kernels, weight, 5) for kernels in (ours, reference)))
                yield verdict(f"{layout}, embedding, {dtype}", error, KERNEL_TOLERANCE[dtype])


def speeds(plan: BenchPlan) -> Iterator[Result]:
    """Times the large model's linear layers alone: few rows against the bandwidth, and many against cuBLAS's rate."""
    ceilings, kernels = Ceilings(plan), triton_kernels(plan, plan.dtypes[0])
    shapes = Costs(plan.large).layer_matrices * plan.sized(TIMED_LAYERS)
    for layout in TIMED:
        matrices = [kernels.pack(large_weight(kernels, layout, *shape)) for shape in shapes]
        packed_bytes = sum(matrix.weight.nbytes for matrix in matrices)
        for rows in (1, 32, MOST_FUSED_ROWS, MOST_FUSED_ROWS + 8, 4096) if layout == "q4_k" else (1,):
            work = multiplying(kernels, matrices, plan.sized(rows) if rows > 1 else 1)
            elapsed = steady_seconds(plan, kernels.capture(work.run))
            name, each = f"{layout} products, batch of {rows}", 1e6 * elapsed / plan.sized(TIMED_LAYERS)
            if rows < MOST_FUSED_ROWS:
                achieved, target = packed_bytes / elapsed / ceilings.bytes_per_second, 0.7 if rows == 1 else 0.45
            else:
                flops = 2 * rows * sum(outputs * inputs for outputs, inputs in shapes)
                achieved, target = flops / elapsed / ceilings.flops, 0.85 if rows == 4096 else 0.35
            yield share(name, achieved, target, microseconds_a_layer=each)


def large_weight(kernels: Kernels, layout: str, outputs: int, inputs: int) -> QuantizedWeight:
    """Returns a weight on the kernels' device, which repeats a few random outputs."""
    some = random_weight(layout, DISTINCT_OUTPUTS, inputs).to(kernels.device)
    return some.rows(torch.arange(outputs, device=kernels.device) % DISTINCT_OUTPUTS)


def multiplying(kernels: Kernels, matrices: list[Matrix], rows: int) -> Work:
    """Returns the products of seeded rows with each matrix in turn."""
    torch.manual_seed(0)
    random = partial(torch.randn, rows, device=kernels.device, dtype=kernels.dtype)
    products = [(random(matrix.weight.inputs), matrix, random(matrix.outputs)) for matrix in matrices]

    def work() -> None:
        for product in products:
            kernels.linear(*product)

    return Work(work, products[-1][-1])
