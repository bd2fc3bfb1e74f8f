"""Checks and times attention on uneven and mixed steps, and on an FP8 KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from engine.bench import cases
from engine.bench.gpu.card import Ceilings, Work, share, steady_seconds, triton_kernels
from engine.bench.gpu.checks import KERNEL_TOLERANCE, verdict, worst_row_error
from engine.bench.gpu.plan import BenchPlan, Costs, Result
from engine.kernels.interface import BLOCK_SIZE, AttentionOptions, Heads, Kernels, KvScales, LayerCache, Span, Step
from engine.kernels.reference import ReferenceKernels

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALES = KvScales(0.005, 0.3)  # with which the largest keys saturate E4M3
FP8_TOLERANCE = 0.08  # the last bit of a key may tip it to the next FP8 value

Chunks = Sequence[tuple[int, int]]  # each sequence's length, and its rows in the step


def checks(plan: BenchPlan) -> Iterator[Result]:
    """Checks split contexts in a replayed graph, every value's FP8 code, and attention over those codes."""
    dtype, heads, sized = plan.dtypes[0], Costs(plan.large).heads, plan.sized
    yield verdict("a replay with other lengths", _replay_error(plan, heads), KERNEL_TOLERANCE[dtype])
    ours = triton_kernels(plan, dtype)
    mixed = [(sized(30_000), 1), (sized(9000), sized(200)), (40, 3), *[(sized(300), 1)] * sized(20)]
    for name, chunks in (("one long context among short ones", mixed[:1] + mixed[3:]), ("a mixed step", mixed)):
        got, expected = (
            _result(attending(one, heads, chunks, ours.span_rows(heads)))
            for one in (ours, ReferenceKernels(ours.device, ours.dtype))
        )
        yield verdict(name, worst_row_error(got, expected), KERNEL_TOLERANCE[dtype])
    runs = [(heads, cases.PLAIN), (Heads(8, 4, 256), AttentionOptions(300, soft_cap=2.0))][
        : 2 if plan.shrink == 1 else 1
    ]
    for cache_dtype in FP8:
        ours = triton_kernels(plan, dtype, cache_dtype)
        pair = ours, ReferenceKernels(ours.device, ours.dtype, cache_dtype)
        got, expected = (cases.cached_values(one, cases.every_float16(), SCALES) for one in pair)
        yield verdict(f"{cache_dtype}: values that are stored otherwise", int((got != expected).sum()), 0)
        for own, options in runs if cache_dtype == FP8[0] else runs[:1]:
            case = partial(cases.paged_attention, heads=own, options=options, scales=SCALES, padding=2)
            got, expected = (case(one, lengths=[1, 33, sized(700)], cuts=[-9, -1]) for one in pair)
            yield verdict(f"{cache_dtype}: attention {own} {options}", worst_row_error(got, expected), FP8_TOLERANCE)


def speeds(plan: BenchPlan) -> Iterator[Result]:
    """Times attention alone, as a share of the bandwidth that reading each context once takes."""
    ceilings, heads, sized = Ceilings(plan), Costs(plan.large).heads, plan.sized
    even = [(sized(2048), 1)] * sized(64)
    runs: dict[str, tuple[Chunks, torch.dtype | None, float]] = {
        "64 sequences of 2,048 decoding": (even, None, 0.8),
        "one of 100,000 and 63 of 500 decoding": ([(sized(100_000), 1), *[(sized(500), 1)] * sized(63)], None, 0.7),
        "64 of 2,048 decoding beside a prompt of 256": ([*even, (sized(256), sized(256))], None, 0.65),
        "64 of 2,048 decoding from FP8": (even, FP8[0], 0.6),
    }
    for name, (chunks, cache_dtype, target) in runs.items():
        kernels = triton_kernels(plan, plan.dtypes[0], cache_dtype)
        work = attending(kernels, heads, chunks)
        elapsed = steady_seconds(plan, kernels.capture(work.run))
        read = sum(length for length, _ in chunks) * kernels.block_bytes(1, heads) / BLOCK_SIZE
        yield share(
            f"attention, {name}", read / elapsed / ceilings.bytes_per_second, target, microseconds=elapsed * 1e6
        )


def attending(kernels: Kernels, heads: Heads, chunks: Chunks, span_rows: int | None = None) -> Work:
    """Returns one step's attention on seeded inputs, in scattered blocks. As in most layers, it reuses a plan."""
    step, qkv, cache, out = _inputs(kernels, heads, chunks, span_rows or kernels.span_rows(heads))
    return Work(partial(kernels.paged_attention, qkv, step, cache, cases.PLAIN, out), out)


def _inputs(kernels: Kernels, heads: Heads, chunks: Chunks, most: int) -> tuple[Step, Tensor, LayerCache, Tensor]:
    torch.manual_seed(0)
    spans, rows, blocks = [], 0, 0
    for length, count in chunks:
        spans += [Span(rows + i, min(most, count - i), length - count + i, blocks) for i in range(0, count, most)]
        rows, blocks = rows + count, blocks + -(-length // BLOCK_SIZE)
    cache, noise = (
        kernels.new_cache(1, heads, blocks)[0],
        partial(torch.randn, device=kernels.device, dtype=kernels.dtype),
    )
    for half in (cache.keys, cache.values):
        half.copy_(noise(half.shape))
    unused, tables = cases.ints(kernels, []), torch.randperm(blocks).to(kernels.device, torch.int32)
    step = Step(unused, unused, unused, unused, cases.ints(kernels, spans), tables)
    return step, noise(rows, heads.qkv_width), cache, cases.empty(kernels, rows, heads.queries * heads.size)


def _replay_error(plan: BenchPlan, heads: Heads) -> float:
    """Captures a step of even contexts, and replays it with one long and many short."""
    ours, length = triton_kernels(plan, plan.dtypes[0]), plan.sized(8192)
    step, qkv, cache, out = _inputs(ours, heads, [(length, 1)] * plan.sized(16), 1)
    replay = ours.capture(lambda: ours.paged_attention(qkv, replace(step), cache, cases.PLAIN, out))
    step.spans[1:, Span._fields.index("first_position")] = length // 100
    got = _result(Work(replay, out))
    ReferenceKernels(ours.device, ours.dtype).paged_attention(qkv, step, cache, cases.PLAIN, out)
    return worst_row_error(got, out.float())


def _result(work: Work) -> Tensor:
    work.out.fill_(torch.nan)
    work.run()
    return work.out.to(torch.float32, copy=True)
