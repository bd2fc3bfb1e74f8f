"""Times work on the GPU, and measures the two ceilings that every speed is a share of."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from engine.bench.gpu.plan import BenchPlan, Result
from engine.kernels.gpu.kernels import GpuKernels
from engine.kernels.gpu.properties import GpuProperties


class Work(NamedTuple):
    """Something to time, and a buffer that it writes."""

    run: Callable[[], None]
    out: torch.Tensor


def properties(plan: BenchPlan) -> GpuProperties:
    """Returns the GPU's properties, which in a rehearsal are made up."""
    return GpuProperties.of(torch.device(plan.device)) if plan.device == "cuda" else GpuProperties(2, 9)


def triton_kernels(plan: BenchPlan, dtype: str, cache_dtype: torch.dtype | None = None) -> GpuKernels:
    """Returns our GPU kernels. In a rehearsal they are on the CPU."""
    return GpuKernels(torch.device(plan.device), getattr(torch, dtype), properties(plan), cache_dtype)


def seconds(plan: BenchPlan, work: Callable[[], object], repeats: int = 1) -> float:
    """Returns the mean time of one run of `work`, until the device has finished it."""
    device = torch.get_device_module(plan.device)
    device.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    device.synchronize()
    return (time.perf_counter() - start) / repeats


def steady_seconds(plan: BenchPlan, work: Callable[[], object]) -> float:
    """Returns the median time of `work`, after a warm-up."""
    work()
    rounds, repeats = (5, 20) if plan.device == "cuda" else (1, 1)
    return statistics.median(seconds(plan, work, repeats) for _ in range(rounds))


def share(name: str, achieved: float, target: float, **figures: float) -> Result:
    """Returns a speed's result: its figures, and the share of a ceiling that it achieved beside its target."""
    rounded = {key: round(value, 2) for key, value in figures.items()}
    return {"speed": name, **rounded, "share": round(achieved, 3), "target": target, "on_target": achieved >= target}


class Ceilings:
    """Measures the GPU's copy bandwidth and its rate of matrix multiplication."""

    def __init__(self, plan: BenchPlan) -> None:
        source = torch.rand(plan.sized(2**28), device=plan.device)
        target = torch.empty_like(source)
        self.bytes_per_second = 2 * source.nbytes / steady_seconds(plan, lambda: target.copy_(source))
        side = plan.sized(8192)
        a, b = torch.randn(2, side, side, device=plan.device, dtype=getattr(torch, plan.dtypes[0]))
        self.flops = 2 * side**3 / steady_seconds(plan, lambda: a @ b.T)


def describe(plan: BenchPlan) -> Iterator[Result]:
    """Yields the GPU's name and its ceilings."""
    ceilings = Ceilings(plan)
    yield {
        "card": torch.cuda.get_device_name() if plan.device == "cuda" else "none: a rehearsal",
        "tuned_tiles": properties(plan).tiles,
        "torch": torch.__version__,
        "copy_gb_per_s": round(ceilings.bytes_per_second / 1e9),
        "matrix_tflops": round(ceilings.flops / 1e12, 1),
    }
