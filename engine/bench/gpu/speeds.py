"""Measures speeds on random weights, each as a share of a ceiling that is measured in the same process."""

import random
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from engine.bench.cases import PLAIN, ints
from engine.bench.gpu.card import Ceilings, seconds, share, steady_seconds, triton_kernels
from engine.bench.gpu.plan import BenchPlan, Costs, Job, Result, folder_with
from engine.bench.gpu.shapes import SHAPES, StepCosts
from engine.kernels.interface import BLOCK_SIZE, Span, Step
from engine.kernels.quantization import SCHEMES
from engine.llm import LLM
from engine.types.params import SamplingParams

TOY_SIZES = {"num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 300}  # for a rehearsal


def large_model(plan: BenchPlan) -> Iterator[Result]:
    """Times one sequence's decoding and a long prefill, on the large model."""
    ceilings, costs, llm = Ceilings(plan), Costs(plan.large), _load(plan, plan.large)
    yield _decoding(plan, llm, "Llama-3.1-8B", costs, ceilings, 0.75)
    tokens = plan.sized(8192)
    elapsed = _median_seconds(plan, llm, [(_prompt(plan.large, tokens), 1)])
    achieved = costs.prefill_flops(tokens) / elapsed / ceilings.flops
    yield share("Llama-3.1-8B, prefill of 8,192 tokens", achieved, 0.6, tokens_per_s=tokens / elapsed)


def rounded_model(plan: BenchPlan) -> Iterator[Result]:
    """Times one sequence's decoding on the large model, rounded to 4 bits."""
    layers, head = SCHEMES["int4"], SCHEMES["int8"]
    assert layers and head
    costs = Costs(plan.large, layers.bytes_per_value, head.bytes_per_value)
    ceilings, llm = Ceilings(plan), _load(plan, plan.large, quantization="int4", max_num_seqs=8)
    yield _decoding(plan, llm, "Llama-3.1-8B in int4", costs, ceilings, 0.55)


def shapes(plan: BenchPlan) -> Iterator[Result]:
    """Times the decoding of one sequence and of 16, on a small Gemma, expert model and hybrid."""
    ceilings, steps = Ceilings(plan), plan.sized(256)
    for name, full in SHAPES.items():
        config = full if plan.shrink == 1 else full | TOY_SIZES
        costs, llm = StepCosts(config), _load(plan, config, max_num_seqs=16, max_model_len=1024)
        for count in (1, 16):
            elapsed = _median_seconds(plan, llm, [(_prompt(config, 8), steps) for _ in range(count)])
            achieved = steps * costs.bytes_read(count) / elapsed / ceilings.bytes_per_second
            yield share(f"{name} shape, {count} decoding", achieved, 0.25, tokens_per_s=count * steps / elapsed)
        del llm  # before the next one is sized


def attention(plan: BenchPlan) -> Iterator[Result]:
    """Times the attention kernel alone, on a batch of decoding sequences."""
    ceilings, kernels, heads = Ceilings(plan), triton_kernels(plan, plan.dtypes[0]), Costs(plan.large).heads
    sequences, each = plan.sized(64), plan.sized(2048 // BLOCK_SIZE)
    cache = kernels.new_cache(1, heads, sequences * each)[0]
    cache.keys.normal_()
    cache.values.normal_()
    spans = [Span(row, 1, each * BLOCK_SIZE - 1, row * each) for row in range(sequences)]
    tables, unused = random.sample(range(sequences * each), sequences * each), ints(kernels, [])
    step = Step(unused, unused, unused, unused, ints(kernels, spans), ints(kernels, tables))
    qkv = torch.randn(sequences, heads.qkv_width, device=kernels.device, dtype=kernels.dtype)
    out = qkv.new_empty(sequences, heads.queries * heads.size)
    elapsed = steady_seconds(plan, kernels.capture(lambda: kernels.paged_attention(qkv, step, cache, PLAIN, out)))
    achieved = 2 * cache.keys.nbytes / elapsed / ceilings.bytes_per_second
    yield share("attention, 64 sequences of 2,048 decoding", achieved, 0.8, microseconds=elapsed * 1e6)


def throughput(plan: BenchPlan) -> Iterator[Result]:
    """Times the small model on many requests and on one, and transformers' `generate` beside it."""
    ceilings, sizes = Ceilings(plan), random.Random(0)
    lengths = [[plan.sized(sizes.randint(100, 1024)) for _ in range(2)] for _ in range(plan.sized(256))]
    jobs = [(_prompt(plan.small, given), wanted) for given, wanted in lengths]
    llm = _load(plan, plan.small, gpu_memory_utilization=0.6)  # which leaves room for the baseline
    _seconds(plan, llm, [(prompt, 2) for prompt, _ in jobs[:32]])
    elapsed = _seconds(plan, llm, jobs)
    rate = sum(count for _, count in jobs) / elapsed
    achieved = Costs(plan.small).bytes_moved(jobs) / elapsed / ceilings.bytes_per_second
    preemptions = llm.engine.scheduler.preemptions
    yield share("Qwen3-0.6B, 256 requests", achieved, 0.5, tokens_per_s=rate, preemptions=preemptions)
    one = [(jobs[0][0], plan.sized(256))]
    for label, settings in (("greedy", {}), ("top_k and top_p", {"temperature": 0.6, "top_k": 20, "top_p": 0.95})):
        speed = one[0][1] / _seconds(plan, llm, one, **settings)
        yield {"speed": f"Qwen3-0.6B, one sequence, {label}", "tokens_per_s": round(speed, 1)}
    baseline = _transformers_rate(plan, jobs[: plan.sized(64)])
    name = "transformers' generate, on one batch of the first 64"
    yield {"speed": name, "tokens_per_s": round(baseline, 1), "ours_is_times": round(rate / baseline, 1)}


def _decoding(plan: BenchPlan, llm: LLM, name: str, costs: Costs, ceilings: Ceilings, target: float) -> Result:
    job = [(_prompt(plan.large, plan.sized(128)), plan.sized(256))]
    elapsed = _median_seconds(plan, llm, job)
    achieved = costs.bytes_moved(job) / elapsed / ceilings.bytes_per_second
    return share(f"{name}, one sequence decoding", achieved, target, tokens_per_s=job[0][1] / elapsed)


def _load(plan: BenchPlan, config: Mapping[str, Any], **settings: Any) -> LLM:
    with folder_with(config) as folder:
        return LLM(folder, device=plan.device, load_format="dummy", enable_prefix_caching=False, **settings)


def _prompt(config: Mapping[str, Any], length: int) -> list[int]:
    return random.choices(range(config["vocab_size"]), k=length)


def _seconds(plan: BenchPlan, llm: LLM, jobs: list[Job], **sampling: Any) -> float:
    sampling.setdefault("temperature", 0)
    params = [SamplingParams(max_tokens=count, ignore_eos=True, **sampling) for _, count in jobs]

    def run() -> None:
        results = llm.generate([prompt for prompt, _ in jobs], params, use_tqdm=False)
        assert [len(result.outputs[0].token_ids) for result in results] == [count for _, count in jobs]

    return seconds(plan, run)


def _median_seconds(plan: BenchPlan, llm: LLM, jobs: list[Job]) -> float:
    return statistics.median([_seconds(plan, llm, jobs) for _ in range(4)][1:])


def _transformers_rate(plan: BenchPlan, jobs: list[Job]) -> float:
    """Returns the tokens a second of transformers' `generate` on one batch.

    It pads every row to the longest prompt and answer, and only the tokens that were asked for count.
    """
    from transformers import AutoConfig, AutoModelForCausalLM  # only the benchmark's baseline needs it

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a new plan for every length, and flatter us
    with torch.device(plan.device):
        baseline = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plan.small), dtype=torch.bfloat16).eval()
    width, longest = max(len(prompt) for prompt, _ in jobs), max(count for _, count in jobs)
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in jobs], device=plan.device)

    def generate(count: int) -> None:
        baseline.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=count, do_sample=False)

    generate(2)
    return sum(count for _, count in jobs) / seconds(plan, lambda: generate(longest))
