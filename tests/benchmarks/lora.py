"""The workload `mixed` spread over random adapters on all seven projections, beside the base alone.

    python -m tests.benchmarks.lora [MODEL] [--adapters 8] [--rank 16] [--rounds 3]

The sides alternate, and each run has new prompts. The adapters are in their slots before the first round.
"""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import save_file

from engine import EngineConfig
from engine.bench.local import LocalEngine
from engine.bench.workloads import summarise, workloads
from engine.preflight import LoraBase, resolve_model
from tests.checkpoints import SMOLLM2


def write_adapter(folder, shapes, rank, dtype):
    tensors = {}
    for module, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = (torch.randn(rank, inputs) * inputs**-0.5).to(dtype)
        tensors[f"base_model.model.{module}.lora_B.weight"] = (torch.randn(outputs, rank) * 0.01).to(dtype)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return str(folder)


def measure(options, folder):
    config = EngineConfig(model=options.model, device=options.device, gpu_memory_utilization=0.4)
    shapes, base = resolve_model(config).model_config.lora.shapes, LoraBase(config)
    dtype, names = getattr(torch, options.dtype), map(str, range(options.adapters))
    adapters = [base.open(name, write_adapter(folder / name, shapes, options.rank, dtype)) for name in names]
    enabled = LocalEngine(replace(config, enable_lora=True, max_loras=options.max_loras, max_lora_rank=options.rank))
    sides = {"base": (LocalEngine(config), [None]), "enabled": (enabled, [None]), "adapters": (enabled, adapters)}
    seeds, rates = count(), {side: [] for side in sides}
    for engine, loras in sides.values():
        warm_up = workloads(next(seeds))["warm-up"]
        engine.run(replace(warm_up, jobs=warm_up.jobs * len(loras)), loras)
    for number in range(options.rounds):
        for side in list(sides)[:: -1 if number % 2 else 1]:
            (engine, loras), work, start = sides[side], workloads(next(seeds))[options.workload], time.perf_counter()
            outcomes = engine.run(work, loras)
            rates[side].append(summarise(work, outcomes, time.perf_counter() - start)["tokens_per_s"])
        yield {"round": number + 1} | {side: values[-1] for side, values in rates.items()}
    medians = {side: statistics.median(values) for side, values in rates.items()}
    yield {"tokens_per_s": medians, "of_base": {side: round(one / medians["base"], 3) for side, one in medians.items()}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.lora")
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    for flag, default in {"--adapters": 8, "--max-loras": 8, "--rank": 16, "--rounds": 3}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workload", choices=list(workloads(0)), default="mixed")
    with tempfile.TemporaryDirectory() as scratch:
        for result in measure(parser.parse_args(), Path(scratch)):
            print(json.dumps(result), flush=True)
