"""Measures speeds on random weights, each as a share of a ceiling that is measured in the same process."""

import random
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from engine.bench.gpu.card import Ceilings, seconds, share
from engine.bench.gpu.plan import BenchPlan, Costs, Job, Result, folder_with
from engine.bench.gpu.shapes import SHAPES, StepCosts
from engine.kernels.quantization import SCHEMES
from engine.llm import LLM
from engine.types.params import SamplingParams

LARGE, DECODING = "Llama-3.1-8B", "{}, one sequence decoding"
INT4_GAIN = 2.2  # the target, over 16 bits
TOY_SIZES = {"num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 300}  # for a rehearsal


def large_model(plan: BenchPlan) -> Iterator[Result]:
    """Times one sequence's decoding and a long prefill, on the large model."""
    ceilings, costs, llm = Ceilings(plan), Costs(plan.large), load_dummy(plan, plan.large)
    yield _decoding(plan, llm, LARGE, costs, ceilings, 0.8)
    tokens = plan.sized(8192)
    elapsed = median_seconds(plan, llm, [(_prompt(plan.large, tokens), 1)])
    achieved = costs.prefill_flops(tokens) / elapsed / ceilings.flops
    yield share("Llama-3.1-8B, prefill of 8,192 tokens", achieved, 0.6, tokens_per_s=tokens / elapsed)


def rounded_model(plan: BenchPlan) -> Iterator[Result]:
    """Times one sequence's decoding on the large model, rounded to 4 bits, and compares it with 16 bits."""
    layers, head = SCHEMES["int4"], SCHEMES["int8"]
    assert layers and head
    costs = Costs(plan.large, layers.bytes_per_value, head.bytes_per_value)
    ceilings, llm = Ceilings(plan), load_dummy(plan, plan.large, quantization="int4", max_num_seqs=8)
    rounded = _decoding(plan, llm, f"{LARGE} in int4", costs, ceilings, 0.55)
    yield rounded
    del llm
    whole = plan.earlier(DECODING.format(LARGE)) or next(large_model(plan))
    gain = rounded["tokens_per_s"] / whole["tokens_per_s"]
    name = f"{LARGE} in int4, against 16 bits"
    yield {"speed": name, "times": round(gain, 2), "target": INT4_GAIN, "on_target": gain >= INT4_GAIN}


def shapes(plan: BenchPlan) -> Iterator[Result]:
    """Times the decoding of one sequence and of 16, on a small Gemma, expert model and hybrid."""
    ceilings, steps = Ceilings(plan), plan.sized(256)
    for name, full in SHAPES.items():
        config = full if plan.shrink == 1 else full | TOY_SIZES
        costs, llm = StepCosts(config), load_dummy(plan, config, max_num_seqs=16, max_model_len=1024)
        for count in (1, 16):
            elapsed = median_seconds(plan, llm, [(_prompt(config, 8), steps) for _ in range(count)])
            achieved = steps * costs.bytes_read(count) / elapsed / ceilings.bytes_per_second
            yield share(f"{name} shape, {count} decoding", achieved, 0.25, tokens_per_s=count * steps / elapsed)
        del llm  # before the next one is sized


def throughput(plan: BenchPlan) -> Iterator[Result]:
    """Times the small model on many requests and on one, and transformers' `generate` beside it."""
    ceilings, sizes = Ceilings(plan), random.Random(0)
    lengths = [[plan.sized(sizes.randint(100, 1024)) for _ in range(2)] for _ in range(plan.sized(256))]
    jobs = [(_prompt(plan.small, given), wanted) for given, wanted in lengths]
    began = time.perf_counter()
    llm = load_dummy(plan, plan.small, gpu_memory_utilization=0.6)  # which leaves room for the baseline
    yield {"speed": "Qwen3-0.6B, start-up with its graphs", "seconds": round(time.perf_counter() - began, 1)}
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
    elapsed = median_seconds(plan, llm, job)
    achieved = costs.bytes_moved(job) / elapsed / ceilings.bytes_per_second
    return share(DECODING.format(name), achieved, target, tokens_per_s=job[0][1] / elapsed)


def load_dummy(plan: BenchPlan, config: Mapping[str, Any], **settings: Any) -> LLM:
    """Returns a model of this shape, with random weights."""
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


def median_seconds(plan: BenchPlan, llm: LLM, jobs: list[Job]) -> float:
    """Returns the time that these jobs take together, after a warm-up."""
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
