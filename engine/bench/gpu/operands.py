"""Checks and times the kernels for experts, recurrent states and LoRA adapters, at published models' sizes."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from engine.bench import operand_cases as cases
from engine.bench.cases import ints, noise
from engine.bench.gpu.card import Ceilings, Work, share, steady_seconds, triton_kernels
from engine.bench.gpu.checks import KERNEL_TOLERANCE, verdict, worst_row_error
from engine.bench.gpu.plan import ITEM_BYTES, BenchPlan, Result
from engine.bench.gpu.quantized import large_weight
from engine.kernels.interface import NO_SLOT, Kernels
from engine.kernels.operands import NO_ADAPTER, ClampedSwiglu, DeltaHeads, Experts, StateSpan
from engine.kernels.reference import ReferenceKernels
from engine.kernels.weights import DenseWeight

GPT_OSS_GATE = ClampedSwiglu(1.702, 7.0)
QWEN3_5 = DeltaHeads(keys=16, values=48, key_size=128, value_size=128, taps=4)  # of the 27B model
TOY_HEADS = DeltaHeads(keys=1, values=1, key_size=16, value_size=16, taps=4)
QKV = (4096, 1024, 1024)  # Llama-3.1-8B's
# The width, the experts' middle, their count, top_k, and their layout and bytes for each weight.
MIXTURES = {"Qwen3-30B-A3B": (2048, 768, 128, 8, None, ITEM_BYTES), "gpt-oss-20b": (2880, 2880, 32, 4, "mxfp4", 0.5625)}
ROUTINGS = 16  # of one row, in one graph, so that its experts aren't in the GPU's cache


def checks(plan: BenchPlan) -> Iterator[Result]:
    """Checks each tiling against the reference kernels, and that the order in which programs run changes no bit."""
    ours = triton_kernels(plan, dtype := plan.dtypes[0])
    reference = ReferenceKernels(ours.device, ours.dtype)
    for name, run in _runs(plan).items():
        yield verdict(f"{name}, {dtype}", worst_row_error(got := run(ours), run(reference)), KERNEL_TOLERANCE[dtype])
        if plan.shrink == 1:
            yield verdict(f"{name}, {dtype}: values that differ in a repeat", int((run(ours) != got).sum()), 0)


def _runs(plan: BenchPlan) -> dict[str, Callable[[Kernels], Tensor]]:
    sized, is_full = plan.sized, plan.shrink == 1
    mix = partial(cases.mix_experts, width=sized(704), middle=sized(2112), count=sized(12), top_k=2, spoiled=True)
    runs: dict[str, Callable[[Kernels], Tensor]] = {}
    for rows in (1, 100, 1000) if is_full else (1,):
        runs[f"dense experts, {rows} rows"] = partial(mix, rows=rows, gate="tanh", scaled=True)
        runs[f"mxfp4 experts, {rows} rows"] = partial(mix, rows=rows, layout="mxfp4", gate=GPT_OSS_GATE, biased=True)
    for layout in ("q4_k", "gptq", "fp8_block") if is_full else ():
        runs[f"{layout} experts"] = partial(mix, rows=3, layout=layout)
    runs["routing among 128"] = partial(
        mix, rows=sized(300), width=64, middle=32, count=sized(128), top_k=sized(8), normalized=False
    )
    heads, lengths = QWEN3_5 if is_full else TOY_HEADS, [1, 2, sized(33), sized(400)]
    runs["gated delta rule"] = partial(
        cases.gated_delta, heads=heads, lengths=lengths, cuts=[-2, -1], checkpoint=sized(64), padding=2
    )
    for rows in (1, 64, 2000) if is_full else (3,):
        runs[f"adapters, {rows} rows"] = partial(
            cases.add_lora,
            adapters=[0, *random.Random(0).choices(range(NO_ADAPTER, 5), k=rows - 1)],
            inputs=sized(4096),
            sections=[sized(width) for width in QKV],
            ranks=(16, 8, 0, 64, 5),
            margin=16,
            padding=2,
        )
    return runs


def speeds(plan: BenchPlan) -> Iterator[Result]:
    """Times one layer of each kind alone, for decoding and for a long prompt."""
    ceilings, kernels = Ceilings(plan), triton_kernels(plan, plan.dtypes[0])
    for name in MIXTURES:
        yield from _time_experts(plan, kernels, ceilings, name)
    yield from _time_states(plan, kernels, ceilings)
    yield from _time_adapters(plan, kernels)


def mixing(plan: BenchPlan, kernels: Kernels, name: str, rows: int, routings: int) -> Work:
    """Returns one layer's experts on seeded rows, which are routed in so many ways in turn."""
    *sizes, layout, _ = MIXTURES[name]
    width, middle, count, top_k = map(plan.sized, sizes)

    def packed(outputs: int, inputs: int) -> object:
        if layout:
            return kernels.pack_experts([(large_weight(kernels, layout, outputs, inputs), None)] * count, count)
        weight = DenseWeight(noise(outputs, inputs) / inputs**0.5).to(kernels.device)
        return kernels.pack_experts([(weight, None)] * count, count)

    gate_up, down = packed(2 * middle, width), packed(width, middle)
    experts = Experts(gate_up=gate_up, down=down, count=count, middle=middle, top_k=top_k)
    torch.manual_seed(0)
    (x, out), logits = _random(kernels, 2, rows, width), [_random(kernels, rows, count) for _ in range(routings)]

    def work() -> None:
        for one in logits:
            kernels.mix_experts(x, one, experts, out)

    return Work(work, out)


def _time_experts(plan: BenchPlan, kernels: Kernels, ceilings: Ceilings, name: str) -> Iterator[Result]:
    width, middle, _, top_k, _, weight_bytes = MIXTURES[name]
    weights = top_k * 3 * middle * width

    def seconds(rows: int, routings: int) -> float:
        work = mixing(plan, kernels, name, rows, routings)
        return steady_seconds(plan, kernels.capture(work.run)) / routings

    elapsed = seconds(1, max(ROUTINGS // plan.shrink, 1))
    achieved = weights * weight_bytes / elapsed / ceilings.bytes_per_second
    yield share(f"{name}'s experts, one token", achieved, 0.5, microseconds=1e6 * elapsed)
    elapsed = seconds(rows := plan.sized(8192 // plan.shrink), 1)
    achieved = 2 * rows * weights / elapsed / ceilings.flops
    yield share(f"{name}'s experts, 8,192 tokens", achieved, 0.45, microseconds=1e6 * elapsed)


def _time_states(plan: BenchPlan, kernels: Kernels, ceilings: Ceilings) -> Iterator[Result]:
    heads, sequences = QWEN3_5 if plan.shrink == 1 else TOY_HEADS, plan.sized(64)
    rule, states = cases.delta_rule(kernels, heads), kernels.new_states(1, heads, sequences)[0]
    states.matrices.zero_()
    states.recent.zero_()

    def seconds(count: int, rows: int) -> float:
        step = cases.state_step(kernels, [StateSpan(i * rows, rows, i, i, NO_SLOT, 0) for i in range(count)])
        x, out = (_random(kernels, count * rows, n) for n in (heads.projected_width, heads.values * heads.value_size))
        return steady_seconds(plan, kernels.capture(lambda: kernels.gated_delta(x, rule, step, states, out)))

    elapsed = seconds(sequences, 1)
    achieved = 2 * sequences * kernels.state_bytes(heads) / elapsed / ceilings.bytes_per_second
    yield share("Qwen3.5-27B's delta rule, 64 sequences decoding", achieved, 0.7, microseconds=1e6 * elapsed)
    elapsed = seconds(1, plan.sized(8192 // plan.shrink))
    yield {"speed": "Qwen3.5-27B's delta rule, a prompt of 8,192 tokens", "microseconds": round(1e6 * elapsed, 2)}


def _time_adapters(plan: BenchPlan, kernels: Kernels) -> Iterator[Result]:
    inputs, sections = plan.sized(4096), [plan.sized(width) for width in QKV]
    lora = cases.lora_slots(kernels, inputs, sections, [16] * 8)
    for rows in (64, 8192):
        count = plan.sized(rows // plan.shrink)
        x, out = _random(kernels, count, inputs), _random(kernels, count, sum(sections))
        adapters = ints(kernels, [row % 8 if rows == 64 else 8 * row // count for row in range(count)])
        elapsed = steady_seconds(plan, kernels.capture(partial(kernels.add_lora, x, lora, adapters, out)))
        yield {"speed": f"8 adapters of rank 16 on one product, {rows} tokens", "microseconds": round(1e6 * elapsed, 2)}


def _random(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape, device=kernels.device, dtype=kernels.dtype)
