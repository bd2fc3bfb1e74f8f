"""Tunes the kernels' tiles on this GPU, and writes each result down as soon as it is known.

From the usual tiling, each field in turn moves a value at a time for as long as that is quicker. A tiling counts only
if it compiles and gives the usual one's results.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from triton.errors import TritonError

from engine.bench.gpu.attention import FP8, attending
from engine.bench.gpu.card import Work, properties, steady_seconds
from engine.bench.gpu.checks import KERNEL_TOLERANCE, worst_row_error
from engine.bench.gpu.operands import mixing
from engine.bench.gpu.plan import BenchPlan, Costs, Result
from engine.bench.gpu.quantized import large_weight, multiplying
from engine.kernels.gpu.kernels import GpuKernels
from engine.kernels.gpu.properties import TUNABLE, TUNED_FILE, GpuProperties, Tiling, write_tuned
from engine.kernels.interface import Heads, Kernels

LEAST_GAIN = 0.02  # so that noise changes nothing
LAYERS = 2  # of linear layers, whose weights are larger than the GPU's cache

Workload = Callable[[Kernels], list[Work]]


@dataclass(frozen=True)
class Recording(GpuProperties):
    """A GPU that notes the usual tilings that the kernels ask for."""

    asked: dict[str, Any] = field(default_factory=dict)

    def tuned(self, name: str, usual: Tiling) -> Tiling:
        self.asked[name] = usual
        return super().tuned(name, usual)


def attention(plan: BenchPlan) -> Iterator[Result]:
    """Tunes attention for the common head sizes. Decoding is timed for one sequence and for many."""
    sized, large = plan.sized, Costs(plan.large).heads
    steps = {
        "decoding": [[(sized(4096), 1)], [(sized(1024 + 32 * i), 1) for i in range(sized(64))]],
        "prompt": [[(sized(4096), sized(4096))]],
    }
    uses: list[tuple[str, Heads, torch.dtype | None]] = [("decoding", large, None), ("prompt", large, None)]
    uses += [("decoding", large, FP8[0]), ("decoding", Heads(64, 8, 64), None), ("decoding", Heads(16, 8, 256), None)]
    uses += [("prompt", large, FP8[0]), ("prompt", Heads(64, 8, 64), None), ("prompt", Heads(16, 8, 256), None)]
    for kind, heads, cache_dtype in uses[: sized(len(uses))]:
        workload = partial(_attending, heads=heads, steps=steps[kind])
        yield _tune(plan, f"attention {kind} ", workload, cache_dtype, fixed="rows" if kind == "decoding" else None)


def products(plan: BenchPlan) -> Iterator[Result]:
    """Tunes the large model's linear layers in 4 and in 8 bits."""
    shapes = Costs(plan.large).layer_matrices * (LAYERS if plan.shrink == 1 else 1)
    uses = [("awq", 1, 8), ("awq", 32, 32), ("fp8_block", 1, 8), ("fp8_block", 32, 32)]
    uses += [("awq", 128, 64)] * (properties(plan).generation == 9)
    for layout, rows, tile_rows in uses if plan.shrink == 1 else uses[:1]:
        workload = partial(_multiplying, layout=layout, shapes=shapes, rows=rows)
        yield _tune(plan, f"product {tile_rows} rows ", workload)


def experts(plan: BenchPlan) -> Iterator[Result]:
    """Tunes dense and MXFP4 experts, for decoding and for a prompt."""
    uses = [("Qwen3-30B-A3B", 16), ("gpt-oss-20b", 4), ("Qwen3-30B-A3B", 4096), ("gpt-oss-20b", 4096)]
    for name, rows in uses if plan.shrink == 1 else uses[:1]:
        yield _tune(plan, "experts ", partial(_mixing, plan=plan, name=name, rows=plan.sized(rows)))


def descend(
    usual: Mapping[str, int], choices: Mapping[str, tuple[int, ...]], seconds: Callable[[dict[str, int]], float]
) -> tuple[dict[str, int], float]:
    """Returns the changes that were quickest, and how many times as quick they are as none."""
    changes: dict[str, int] = {}
    first = best = seconds(changes)
    for key, values in choices.items():
        for onwards in ([one for one in values if one > usual[key]], [one for one in values[::-1] if one < usual[key]]):
            for value in onwards:
                if not (elapsed := seconds(changes | {key: value})) < best * (1 - LEAST_GAIN):
                    break
                best, changes = elapsed, changes | {key: value}
            if key in changes:
                break
    return changes, first / best


def _tune(
    plan: BenchPlan, prefix: str, workload: Workload, cache_dtype: torch.dtype | None = None, fixed: str | None = None
) -> Result:
    """Tunes the tiling that a workload uses and whose name has this prefix. A rehearsal writes nothing."""
    card, device, dtype = properties(plan), torch.device(plan.device), getattr(torch, plan.dtypes[0])
    recording = Recording(card.processors, card.generation)
    expected = workload(GpuKernels(device, dtype, recording, cache_dtype))
    for work in expected:
        work.run()
    name = next(name for name in recording.asked if name.startswith(prefix))

    def seconds(changes: dict[str, int]) -> float:
        kernels = GpuKernels(
            device, dtype, GpuProperties(card.processors, card.generation, {name: changes}), cache_dtype
        )
        try:
            works = workload(kernels)
            times = [steady_seconds(plan, kernels.capture(work.run)) for work in works]
        except (TritonError, RuntimeError):  # as when it needs too much shared memory
            if not changes:
                raise
            return math.inf
        errors = [worst_row_error(a.out.float(), b.out.float()) for a, b in zip(works, expected, strict=True)]
        is_right = all(error <= KERNEL_TOLERANCE[plan.dtypes[0]] for error in errors)
        return math.prod(times) ** (1 / len(times)) if is_right else math.inf

    choices = {key: values for key, values in TUNABLE[prefix.split()[0]].items() if key != fixed}
    changes, gain = descend(vars(recording.asked[name]), choices if plan.shrink == 1 else {"warps": (4, 8)}, seconds)
    if plan.device == "cuda":
        write_tuned(TUNED_FILE, torch.cuda.get_device_name(), name, changes)
    return {"speed": name, "tuned": changes, "times_quicker": round(gain, 3)}


def _attending(kernels: Kernels, heads: Heads, steps: list[list[tuple[int, int]]]) -> list[Work]:
    return [attending(kernels, heads, chunks) for chunks in steps]


def _multiplying(kernels: Kernels, layout: str, shapes: list[tuple[int, int]], rows: int) -> list[Work]:
    return [multiplying(kernels, [kernels.pack(large_weight(kernels, layout, *shape)) for shape in shapes], rows)]


def _mixing(kernels: Kernels, plan: BenchPlan, name: str, rows: int) -> list[Work]:
    return [mixing(plan, kernels, name, rows, 1)]
