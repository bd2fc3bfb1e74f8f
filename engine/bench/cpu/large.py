"""Times random weights in Llama-3.2-1B's shape, against the machine's limits as measured just before each figure."""

import random
import re
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from engine.bench.cpu.limits import measure_limits
from engine.bench.gpu.plan import TOY, Costs, Result, folder_with, shape
from engine.checkpoints.random_weights import RandomWeights
from engine.checkpoints.weights import Shapes, count_values
from engine.llm import LLM
from engine.types.messages import EngineRequest, Prompt
from engine.types.params import SamplingParams

LLAMA_1B = shape("llama", 16, 2048, 32, 8, 64, 8192, 128256) | {"tie_word_embeddings": True}
CONTEXT = 8192


def measure(prompts: Iterable[int], config: Mapping[str, Any] = LLAMA_1B) -> Iterator[Result]:
    """Yields the peak memory of loading, the speed of decoding, and the speed of a prompt of each length."""
    costs = Costs(config)
    weight_bytes = 2 * count_values(costs.shapes)
    with folder_with(config) as folder, folder_with(TOY) as toy:
        idle, peak = _peak_in_child(_write(toy, Costs(TOY).shapes)), _peak_in_child(_write(folder, costs.shapes))
        yield {"speed": "loading", "weights_mb": weight_bytes >> 20, "idle_mb": idle >> 20, "peak_mb": peak >> 20} | {
            "peak_over_weights": round((peak - idle) / weight_bytes, 3)
        }
        llm = _load(folder)
    limit, step = measure_limits().bytes_per_second, statistics.median(_step_seconds(llm, 8, 33)[1:])
    figures = {"machine_gb_per_s": round(limit / 1e9, 1), "tokens_per_s": round(1 / step, 1)}
    yield {"speed": "decoding", **figures, "share": round(weight_bytes / step / limit, 3)}
    for length in prompts:
        limit, seconds = measure_limits().flops, sum(_step_seconds(llm, length, 1))
        share = costs.prefill_flops(length) / seconds / limit
        figures = {"machine_gflops": round(limit / 1e9), "seconds": round(seconds, 2)}
        yield {"speed": f"a prompt of {length}", **figures, "share": round(share, 3)}


def _step_seconds(llm: LLM, length: int, new_tokens: int) -> list[float]:
    """Runs one request with a random prompt, and returns the time of each step."""
    prompt = Prompt(tuple(random.choices(range(llm.engine.info.vocab_size), k=length)))
    llm.engine.add(EngineRequest("", prompt, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)))
    seconds = []
    while llm.engine.has_work:
        start = time.perf_counter()
        llm.engine.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def _write(folder: Path, shapes: Shapes) -> Path:
    """Writes random weights and an empty tokenizer to a checkpoint's folder, and returns the folder."""
    weights = RandomWeights(shapes, torch.bfloat16, torch.device("cpu"))
    save_file({name: weights.floats(name) for name in weights.shapes}, folder / "model.safetensors")
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    return folder


def _load(folder: Path) -> LLM:
    return LLM(folder, device="cpu", max_model_len=CONTEXT)


def _peak_in_child(folder: Path) -> int:
    """Returns the peak memory, in bytes, of a new process that loads this checkpoint."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_peak_of_loading, folder).result()


def _peak_of_loading(folder: Path) -> int:
    _load(folder)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
