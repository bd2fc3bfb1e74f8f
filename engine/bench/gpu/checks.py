"""Checks answers on the GPU: kernels against the reference, graphs against eager, and models against transformers."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models

from engine.bench import cases, operand_cases
from engine.bench.gpu.card import triton_kernels
from engine.bench.gpu.plan import BenchPlan, Result, folder_with
from engine.kernels.interface import BLOCK_SIZE, AttentionMask, AttentionOptions, Heads, Kernels
from engine.kernels.reference import ReferenceKernels
from engine.kernels.weights import DenseWeight
from engine.llm import LLM
from engine.types.params import SamplingParams
from engine.types.results import RequestOutput

KERNEL_TOLERANCE = {"bfloat16": 0.03, "float16": 0.004}  # of the worst row's error, relative to that row's norm
LOGPROB_TOLERANCE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.25, "fp8": 1.5}
CACHE_BYTES = 2**28  # parts that run side by side share the GPU
ATTENTION_CASES = [
    (Heads(32, 8, 128), AttentionOptions()),
    (Heads(9, 3, 64), AttentionOptions()),
    (Heads(7, 1, 80), AttentionOptions(100)),
    (Heads(8, 4, 256), AttentionOptions(300, soft_cap=2.0)),
]
GEMMA_CASES: dict[str, dict[str, Any]] = {
    "bidirectional rows in a window": {
        "heads": Heads(16, 8, 256),
        "options": AttentionOptions(300),
        "groups": [range(2, 20), range(300, 556)],
    },
    "heads of 512 on another layer's cache": {"heads": Heads(16, 2, 512), "shared": True},
}
VARLEN_CASES = [
    (Heads(2, 2, 64), AttentionMask(window=65)),
    (Heads(12, 12, 32), AttentionMask()),
    (Heads(16, 8, 128), AttentionMask(causal=True)),
]
BACKEND_FAMILIES: dict[str, dict[str, Any]] = {
    "gemma2": {"sliding_window": 100},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]},
}


def verdict(name: str, error: float, tolerance: float) -> Result:
    """Returns a check's result, which passes if the error is within the tolerance."""
    return {"check": name, "error": float(f"{error:.3g}"), "tolerance": tolerance, "passed": error <= tolerance}


def worst_row_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the largest error of a row, relative to that row's norm."""
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def kernels(plan: BenchPlan) -> Iterator[Result]:
    """Checks each Triton kernel against the reference kernels."""
    lengths = [plan.sized(length) for length in (1, 31, 32, 33, 257, 700)]
    dense = DenseWeight(cases.noise(200, 96) / 10)
    for dtype in plan.dtypes:
        ours = triton_kernels(plan, dtype)
        reference = ReferenceKernels(ours.device, ours.dtype)
        runs = {
            "add_rms_norm": partial(cases.add_rms_norm, rows=9, width=4096, adding=True),
            "rms_norm": partial(cases.add_rms_norm, rows=9, width=576, adding=False),
            "gated_silu": partial(cases.gated_silu, rows=9, width=1408),
            "post_norm": partial(cases.post_norm, rows=9, width=384),
            "gated_gelu": partial(cases.gated_gelu, rows=9, width=1152, kind="exact"),
            "product with gelu": partial(cases.linear, weight=dense, rows=9, gelu="tanh", margin=8),
            "int8 with gelu": partial(
                cases.linear_gelu, rows=7, outputs=201, inputs=99, kind="exact", quantization=cases.INT8
            ),
            "mean pooling": partial(cases.pool, ranges=[(0, 1), (1, 70)], width=384, reduction="mean"),
            "max pooling": partial(cases.pool, ranges=[(0, 1), (1, 70)], width=384, reduction="max"),
            "rms_norm with float32 weights": partial(cases.add_rms_norm, rows=9, width=576, adding=True, float32=True),
            "scale": partial(cases.scale, rows=9, width=1152),
            "soft_cap": partial(cases.soft_cap, rows=9, width=1152),
            "multiply by a sigmoid": partial(cases.multiply, rows=9, width=1152, one_column=False, sigmoid=True),
            "multiply by a column": partial(cases.multiply, rows=9, width=1152, one_column=True, sigmoid=False),
        }
        for heads, mask in VARLEN_CASES if plan.shrink == 1 else VARLEN_CASES[:1]:
            runs[f"varlen attention {heads} {mask}"] = partial(
                cases.varlen_attention, heads=heads, lengths=[*lengths, 0], mask=mask, padding=2
            )
        for heads, options in ATTENTION_CASES if dtype == plan.dtypes[0] and plan.shrink == 1 else ATTENTION_CASES[1:2]:
            attend = partial(cases.paged_attention, heads=heads, options=options, normed=heads.size > 64, padding=2)
            runs[f"attention {heads} {options}"] = partial(attend, lengths=lengths, cuts=[-9, -2, -1])
            runs[f"attention {heads}, full batch"] = partial(attend, lengths=range(2, plan.sized(150) + 1), cuts=[-1])
        for name, case in GEMMA_CASES.items() if dtype == plan.dtypes[0] and plan.shrink == 1 else ():
            runs[name] = partial(cases.paged_attention, lengths=lengths, cuts=[-1], value_norm=True, padding=2, **case)
        far = 2**31 // (BLOCK_SIZE * 3 * 64)
        runs["attention, 64-bit offsets"] = partial(
            cases.paged_attention, heads=Heads(9, 3, 64), lengths=[plan.sized(70)], cuts=[-1], first_block=far
        )
        for name, run in runs.items():
            yield verdict(f"{name}, {dtype}", worst_row_error(run(ours), run(reference)), KERNEL_TOLERANCE[dtype])
    yield from _sampling(plan, ours, reference)


def _sampling(plan: BenchPlan, ours: Kernels, reference: Kernels) -> Iterator[Result]:
    masked, expected = cases.mask(ours, 9, plan.small["vocab_size"])
    yield verdict("grammar mask: logits that differ", int((masked != expected).sum()), 0)
    for drafts in (0, 3):
        got, expected = (operand_cases.penalize(one, plan.small["vocab_size"], drafts) for one in (ours, reference))
        differing = int((~torch.isclose(got, expected, atol=1e-5)).sum())
        yield verdict(f"penalties with {drafts} draft tokens: logits that differ", differing, 0)
    logits, draws = cases.varied_draws(plan.sized(400), plan.small["vocab_size"])
    logits[0, -1], logits[1] = torch.nan, -torch.inf
    pairs = zip(cases.sample(ours, logits, draws), cases.sample(reference, logits, draws), strict=True)
    wrong = [row for row, (got, expected) in enumerate(pairs) if got != expected]
    narrow = [row for row in wrong if row < 2 or draws[row].temperature == 0 or draws[row].top_k in (1, 4)]
    yield verdict("sample: rows with few candidates or none that differ", len(narrow), 0)
    # Float32 sums over a large vocabulary may now and then land on the neighbour of the token that float64 picks.
    yield verdict("sample: share of all rows that differ", len(wrong) / len(draws), 0.01)


def model(plan: BenchPlan) -> Iterator[Result]:
    """Checks our decoder's logprobs. transformers scores each run in float32, on the very tokens that it chose."""
    with folder_with(plan.checked) as folder:
        reference = _write_random_checkpoint(folder).to(plan.device)
        runs: list[dict[str, Any]] = [{"dtype": dtype} for dtype in ("float32", *plan.dtypes)]
        runs += [{"dtype": plan.dtypes[0], "kernels": "reference"}]
        runs += [{"dtype": "float32", "speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}]
        runs += [{"dtype": "float32", "speculative_config": {"model": str(folder)}}]  # it drafts until it is timed
        for settings in runs:
            error = _worst_error(reference, _generate(plan, folder, **settings))
            yield verdict(f"logprobs against transformers, {settings}", error, LOGPROB_TOLERANCE[settings["dtype"]])
        error = _worst_rounded_error(plan, folder, "int4")
        yield verdict("int4's logprobs against the reference kernels", error, LOGPROB_TOLERANCE[plan.dtypes[0]])


def fp8_model(plan: BenchPlan) -> Iterator[Result]:
    """Checks a whole model with an FP8 KV cache. A CPU has one only on the reference kernels."""
    with folder_with(plan.checked) as folder:
        reference, kernels = (
            _write_random_checkpoint(folder).to(plan.device),
            "auto" if plan.shrink == 1 else "reference",
        )
        error = _worst_error(reference, _generate(plan, folder, kv_cache_dtype="fp8", kernels=kernels))
        yield verdict("an FP8 cache's logprobs against transformers", error, LOGPROB_TOLERANCE["fp8"])


def ranks(plan: BenchPlan) -> Iterator[Result]:
    """Checks the logprobs of a model that is split over two GPUs, whose collectives are in its graphs."""
    if plan.device == "cuda" and torch.cuda.device_count() < 2:
        yield {"skipped": "Tensor parallelism needs two GPUs."}
        return
    with folder_with(plan.checked) as folder:
        reference = _write_random_checkpoint(folder).to(plan.device)
        for dtype in ("float32", plan.dtypes[0]):
            error = _worst_error(reference, _generate(plan, folder, dtype=dtype, tensor_parallel_size=2))
            yield verdict(f"two ranks' logprobs against transformers, {dtype}", error, LOGPROB_TOLERANCE[dtype])


def transformers_backend(plan: BenchPlan) -> Iterator[Result]:
    """Checks the Transformers backend's logprobs: with windows and caps, with experts, and with a recurrent state."""
    for family, more in BACKEND_FAMILIES.items():
        with folder_with({**plan.checked, "model_type": family, "num_hidden_layers": 2, **more}) as folder:
            reference = _write_random_checkpoint(folder).to(plan.device)
            for dtype in ("float32", plan.dtypes[0])[: 1 if "num_experts" in more else 2]:  # 16 bits change the routing
                error = _worst_error(reference, _generate(plan, folder, may_wait=True, dtype=dtype))
                yield verdict(f"logprobs against transformers, {family}, {dtype}", error, LOGPROB_TOLERANCE[dtype])


def graphs(plan: BenchPlan) -> Iterator[Result]:
    """Checks that CUDA graphs, of mixed steps too, and async scheduling give the logprobs of the plain eager loop."""
    with folder_with(plan.checked) as folder:
        _write_random_checkpoint(folder)
        plain = _generate(plan, folder, dtype="float32", enforce_eager=True, async_scheduling=False)
        replayed = _generate(
            plan, folder, dtype="float32", cudagraph_capture_sizes=[1, 4, 16, 200], async_scheduling=True
        )
    errors = [
        abs(first[token].logprob - second[token].logprob) if first.keys() == second.keys() else torch.inf
        for a, b in zip(plain, replayed, strict=True)
        for first, second in zip(a.outputs[0].logprobs or (), b.outputs[0].logprobs or (), strict=True)
        for token in first
    ]
    yield verdict("graphs and overlap against the plain eager loop", float(torch.tensor(errors).max()), 1e-3)


def _write_random_checkpoint(folder: Path) -> Any:
    """Writes random weights for the folder's config, and returns transformers' model with them."""
    from transformers import AutoConfig, AutoModelForCausalLM  # only the benchmark's baseline needs it

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder)
    config.initializer_range = config.hidden_size**-0.5
    reference = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16().float()  # so that every dtype runs the same weights
    reference.save_pretrained(folder)
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    return reference


def _generate(plan: BenchPlan, folder: Path, *, may_wait: bool = False, **settings: Any) -> list[RequestOutput]:
    """Runs a batch that has chunked prompts, answers that end at different steps, and every kind of sampling."""
    llm = LLM(folder, device=plan.device, max_num_batched_tokens=200, kv_cache_memory_bytes=CACHE_BYTES, **settings)
    chooser, vocabulary = random.Random(0), range(plan.checked["vocab_size"])
    prompts = [chooser.choices(vocabulary, k=length) for length in (1, 31, 32, 33, 65, 150, 700)]
    kinds: list[dict[str, Any]] = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "min_tokens": 3, "stop_token_ids": [7]},
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 1, "logit_bias": {5: 2}},
        {"temperature": 0, "logit_bias": {5: 100}, "prompt_logprobs": 0},  # it repeats itself, so drafts are right
    ]
    params = [SamplingParams(seed=i, max_tokens=8 + 4 * i, logprobs=0, **kinds[i % 4]) for i in range(len(prompts))]
    with no_accidental_waits(plan.device == "cuda" and not may_wait and settings.get("kernels") != "reference"):
        return llm.generate(prompts, params, use_tqdm=False)


def _worst_rounded_error(plan: BenchPlan, folder: Path, quantization: str) -> float:
    """Returns the largest difference from the logprobs of the reference kernels, in float32 on the same rounding."""
    results = _generate(plan, folder, dtype=plan.dtypes[0], quantization=quantization)
    settings: dict[str, Any] = {"dtype": "float32", "kernels": "reference", "quantization": quantization}
    scorer = LLM(folder, device=plan.device, max_num_batched_tokens=200, kv_cache_memory_bytes=CACHE_BYTES, **settings)
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    scores = scorer.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    errors = [
        one.logprob - (expected or {})[token].logprob
        for result, scored in zip(results, scores, strict=True)
        for row, expected in zip(
            result.outputs[0].logprobs or (),
            (scored.prompt_logprobs or [])[len(result.prompt_token_ids) :],
            strict=True,
        )
        for token, one in row.items()
    ]
    return float(torch.tensor(errors).abs().max())


@contextmanager
def no_accidental_waits(strict: bool) -> Iterator[None]:
    """Makes any call that synchronizes with the GPU raise, if `strict`. Waiting for a step's event does not."""
    if strict:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if strict:
            torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def _worst_error(reference: Any, results: list[RequestOutput]) -> float:
    """Returns the largest difference between the reported logprobs and transformers'."""
    errors = []
    for result in results:
        tokens, reported = result.outputs[0].token_ids, result.outputs[0].logprobs or ()
        ids = torch.tensor([result.prompt_token_ids + tokens[:-1]], device=reference.device)
        scored = [entry for entry in (*(result.prompt_logprobs or ()), *reported) if entry]
        expected = reference(ids, logits_to_keep=len(scored)).logits[0].log_softmax(-1).cpu()
        errors += [
            float(expected[i, token]) - one.logprob for i, row in enumerate(scored) for token, one in row.items()
        ]
    return float(torch.tensor(errors).abs().max())
