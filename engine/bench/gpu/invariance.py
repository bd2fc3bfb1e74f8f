"""Reports whether an answer is bit-identical alone and in a crowd, and what it would cost to make it so.

It isn't promised on a GPU, so a difference fails nothing. The cost is that of `InvariantKernels`, whose one tiling for
each kernel isn't tuned, so it is an upper bound.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.bench import cases, operand_cases
from engine.bench.gpu.card import properties, triton_kernels
from engine.bench.gpu.plan import BenchPlan, Costs, Result
from engine.bench.gpu.speeds import load_dummy, median_seconds
from engine.bench.layouts import random_weight
from engine.kernels.gpu.kernels import GpuKernels
from engine.kernels.gpu.properties import GpuProperties, Tiling
from engine.kernels.interface import Gelu, Kernels, Matrix
from engine.kernels.weights import DenseWeight
from engine.llm import LLM
from engine.types.params import SamplingParams

TILE = tl.constexpr(64)
FIXED_TILES: dict[str, dict[str, int]] = {
    "attention": {"rows": 64, "positions": 64, "warps": 4, "stages": 3},
    "product": {"rows": 32, "outputs": 128, "warps": 4, "stages": 3},
    "experts": {"rows": 32, "outputs": 128, "inputs": 128, "warps": 4, "stages": 2},
}


class FixedTiles(GpuProperties):
    """A GPU whose kernels have one tiling for any number of rows."""

    def tuned(self, name: str, usual: Tiling) -> Tiling:
        return replace(usual, **FIXED_TILES[name.split()[0]])  # type: ignore[type-var]


class InvariantKernels(GpuKernels):
    """Kernels whose sums are in one order whatever else is in the step. With no processors to fill, none is split."""

    def __init__(self, device: torch.device, dtype: torch.dtype, card: GpuProperties, *more: Any) -> None:
        super().__init__(device, dtype, FixedTiles(0, card.generation), *more)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, gelu: Gelu | None = None) -> None:
        assert matrix.bias is None and gelu is None
        if isinstance(matrix.weight, Tensor):
            grid = (triton.cdiv(len(x), TILE.value), triton.cdiv(matrix.outputs, TILE.value))
            dense_product[grid](x, matrix.weight, out, len(x), out.stride(0), *matrix.weight.shape, num_stages=4)
        else:
            matrix.weight.fused_product(x, None, out, None)


@triton.jit(do_not_specialize=["row_count"])
def dense_product(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, row_count: int, stride: int, output_count: int, input_count: int
) -> None:
    """Computes one tile of a product, in place of cuBLAS, which chooses a kernel by the number of rows."""
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    outputs = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, input_count, TILE):
        inputs = first + tl.arange(0, TILE)
        real = inputs < input_count
        left = tl.load(x + rows * input_count + inputs[None, :], (rows < row_count) & real[None, :], 0.0)
        right = tl.load(weight + outputs * input_count + inputs[:, None], (outputs < output_count) & real[:, None], 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(out + rows * stride + outputs, sums, (rows < row_count) & (outputs < output_count))


def operations(plan: BenchPlan) -> Iterator[Result]:
    """Reports which operations give one row other bits when it has company."""
    sized, usual = plan.sized, triton_kernels(plan, plan.dtypes[0])
    invariant = InvariantKernels(usual.device, usual.dtype, properties(plan))
    shape, length, heads = (sized(1024), 16 * sized(192)), sized(700), Costs(plan.small).heads

    def attention(kernels: Kernels, rows: int) -> Tensor:
        lengths, cuts = [length, *range(2, min(rows, 64) + 1)], [-1] if rows == 1 else [length // 3, -1]
        return cases.paged_attention(kernels, heads, lengths, cuts)[None, :length]

    runs: dict[str, Callable[..., Tensor]] = {
        "dense product": partial(cases.linear, weight=DenseWeight(cases.noise(*shape) / 50), biased=False),
        "4-bit product": partial(cases.linear, weight=random_weight("q4_k", *shape), biased=False),
        "experts": partial(operand_cases.mix_experts, width=sized(512), middle=sized(2048), count=4),
        "attention": attention,
    }
    for name, run in runs.items():
        is_same = [torch.equal(run(one, rows=1)[0], run(one, rows=sized(300))[0]) for one in (usual, invariant)]
        yield {"alone_and_in_a_crowd": name, "identical": is_same[0], "identical_with_fixed_tiles": is_same[1]}


def answers(plan: BenchPlan) -> Iterator[Result]:
    """Compares and times the small model's answers, with our kernels and then with the invariant ones."""
    words, sized = random.Random(0), plan.sized
    prompts = [
        words.choices(range(plan.small["vocab_size"]), k=sized(words.randint(200, 800))) for _ in range(sized(64))
    ]
    loads = {"one sequence": [(prompts[0], sized(128))], "64 sequences": [(prompt, sized(128)) for prompt in prompts]}
    seconds = []
    for kernels in (GpuKernels, InvariantKernels):
        with patch("engine.kernels.gpu.kernels.GpuKernels", kernels):
            llm = load_dummy(plan, plan.small, max_num_seqs=64, max_model_len=1024, gpu_memory_utilization=0.3)
        alone, crowded = _logprobs(llm, prompts[-1:]), _logprobs(llm, prompts)
        first = next((i for i, pair in enumerate(zip(alone, crowded, strict=True)) if pair[0] != pair[1]), None)
        name = f"Qwen3-0.6B's logprobs, {kernels.__name__}"
        yield {"alone_and_in_a_crowd": name, "identical": first is None, "first_token_that_differs": first}
        seconds.append({name: median_seconds(plan, llm, jobs) for name, jobs in loads.items()})
    for name in loads:
        yield {
            "speed": f"the cost of identical answers, {name}",
            "times_slower": round(seconds[1][name] / seconds[0][name], 2),
        }


def _logprobs(llm: LLM, prompts: list[list[int]]) -> list[dict[int, float]]:
    """Returns the last prompt's logprobs."""
    params = SamplingParams(temperature=0, max_tokens=32, logprobs=20, ignore_eos=True)
    rows = llm.generate(prompts, params, use_tqdm=False)[-1].outputs[0].logprobs or ()
    return [{token: one.logprob for token, one in row.items()} for row in rows]
