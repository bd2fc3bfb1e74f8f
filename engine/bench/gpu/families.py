"""Checks small random models on the GPU, with and without adapters, against the reference kernels on the CPU."""

import json
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from engine.bench.cases import noise
from engine.bench.gpu.checks import LOGPROB_TOLERANCE, no_accidental_waits, verdict
from engine.bench.gpu.plan import BenchPlan, Result, folder_with, shape
from engine.checkpoints.weights import Shapes
from engine.llm import LLM
from engine.models.model_config import ModelConfig
from engine.models.spec import read_spec
from engine.types.lora import LoRARequest
from engine.types.params import SamplingParams
from engine.types.results import RequestOutput

DECODER = (2, 256, 4, 2, 64, 192, 300)  # its sizes, as `shape` takes them
FORCED = SamplingParams(temperature=0, max_tokens=4, logprobs=20, logit_bias={5: 100})  # so every run has one answer
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}  # all, so no dtype tips a choice
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 48}
FAMILIES: dict[str, dict[str, Any]] = {
    "gemma3_text": {**SLIDING, "query_pre_attn_scalar": 64},
    "gemma4_text": {
        **SLIDING,
        **EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "enable_moe_block": True,
        "top_k_experts": 3,
        "vocab_size_per_layer_input": 300,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 30.0,
    },
    "phi3": {"partial_rotary_factor": 0.75},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt_oss": {**SLIDING, "num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 64},
}
# These multiply their queries by 1 + the norm's weights, or don't scale their scores. With weights near 1 their
# attention would be so sharp that bfloat16 alone moves a logprob by up to 1.2, even with the reference kernels.
QUERY_GAINS = dict.fromkeys(("gemma3_text", "gemma4_text", "qwen3_5_moe_text"), 0.05)
RANKS = (16, 3, 32)


def families(plan: BenchPlan) -> Iterator[Result]:
    """Checks each family's logprobs in 16 bits, and in float32 those of a hybrid that chooses among its experts."""
    runs = [(family, more, plan.dtypes[0]) for family, more in FAMILIES.items()]
    runs += [("qwen3_5_moe_text", FAMILIES["qwen3_5_moe_text"] | {"num_experts": 8}, "float32")]
    for family, more, dtype in runs:
        with _random_model(family, more) as (folder, _):
            yield verdict(f"{family} against the CPU, {dtype}", _error(plan, folder, dtype), LOGPROB_TOLERANCE[dtype])


def adapters(plan: BenchPlan) -> Iterator[Result]:
    """Checks a batch of the base and three adapters, which take turns in two slots, also on rounded weights."""
    with _random_model("qwen3", {}) as (folder, model):
        requests = [None, *(_write_adapter(folder / str(rank), model.lora.shapes, rank) for rank in RANKS)]
        slots = {"enable_lora": True, "max_loras": 2, "max_lora_rank": max(RANKS)}
        for dtype, quantization in (("float32", None), (plan.dtypes[0], None), (plan.dtypes[0], "int4")):
            error = _error(plan, folder, dtype, requests, quantization=quantization, **slots)
            yield verdict(f"adapters against the CPU, {quantization or dtype}", error, LOGPROB_TOLERANCE[dtype])


def write_weights(folder: Path, shapes: Shapes, query_gain: float = 1) -> None:
    """Writes a checkpoint's random weights. Those of norms are near 1, or for queries near `query_gain`."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name, size in shapes.items():
        values = torch.randn(size, generator=generator) * (math.prod(size[1:]) ** -0.5 if len(size) > 1 else 0.2)
        if len(size) == 1 and name.endswith("weight"):
            values = (values + 1) * (query_gain if name.endswith("q_norm.weight") else 1)
        tensors[name] = values.bfloat16()  # so that every dtype runs the same weights
    save_file(tensors, folder / "model.safetensors")


def worst_difference(expected: list[RequestOutput], got: list[RequestOutput]) -> float:
    """Returns the largest difference in the logprob of a token that both runs report."""
    errors = [
        first[token].logprob - second[token].logprob
        for a, b in zip(expected, got, strict=True)
        for first, second in zip(a.outputs[0].logprobs or (), b.outputs[0].logprobs or (), strict=True)
        for token in first.keys() & second.keys()
    ]
    return float(torch.tensor(errors).abs().max())


@contextmanager
def _random_model(family: str, more: Mapping[str, Any]) -> Iterator[tuple[Path, ModelConfig]]:
    with folder_with(config := {**shape(family, *DECODER), **more}) as folder:
        write_weights(folder, (model := ModelConfig.of(read_spec(config))).shapes, QUERY_GAINS.get(family, 1))
        Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
        yield folder, model


def _write_adapter(folder: Path, shapes: Shapes, rank: int) -> LoRARequest:
    """Writes a random adapter of these projections, as peft would."""
    tensors = {}
    for seed, (module, (outputs, inputs)) in enumerate(shapes.items()):
        for half, size in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = noise(*size, seed=seed + rank) * 0.6 * size[1] ** -0.5
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = values.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, rank, str(folder))


def _error(
    plan: BenchPlan, folder: Path, dtype: str, requests: list[LoRARequest | None] | None = None, **settings: Any
) -> float:
    """Returns the worst difference from the reference kernels, over a chunked batch and then its next turns."""
    chooser = random.Random(0)
    prompts = [chooser.choices(range(DECODER[-1]), k=length) for length in (1, 33, 64, 250)]
    turns = [prompts, [[*prompt, 5, 5, 5, 5, 7, 8] for prompt in prompts]]
    limits = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 100, "kv_cache_memory_bytes": 2**26}

    def generate(**where: Any) -> list[RequestOutput]:
        llm = LLM(folder, **limits, **settings, **where)
        with no_accidental_waits(where["device"] == "cuda"):
            return [one for turn in turns for one in llm.generate(turn, FORCED, use_tqdm=False, lora_request=requests)]

    return worst_difference(generate(device="cpu", kernels="reference"), generate(device=plan.device, dtype=dtype))
