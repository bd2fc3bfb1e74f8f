"""Times the host's work in a decode step, with a runner that computes nothing.

All else is a real `Engine.step`: scheduling, packing and copying the inputs, what the sampler does around its kernels,
detokenizing, and making deltas. Steps overlap, as on a GPU. The cost of launching kernels is left out.
"""

import gc
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from engine.bench.gpu.plan import Result, folder_with, shape
from engine.core import Engine
from engine.grammar.formats import GENERIC
from engine.kernels.interface import BLOCK_SIZE
from engine.models.cache_spec import CacheSize
from engine.runner.padding import CaptureSizes
from engine.types.config import EngineConfig
from engine.types.messages import EngineRequest, Prompt, ReplyFormat
from engine.types.params import SamplingParams

VOCAB_SIZE = 4096  # only the kernels' work depends on it
ROUND = BLOCK_SIZE  # steps, in which each sequence fills one block
PARAMS = SamplingParams(
    temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05, frequency_penalty=0.1, presence_penalty=0.1
)


def measure(lengths: Iterable[int], sequences: int, rounds: int, extra: str | None = None) -> Iterator[Result]:
    """Yields a step's microseconds at each length: the best round's mean, the quickest step, and each part's mean."""
    for length in lengths:
        engine = _idle_engine(length + (2 * rounds + 4) * ROUND + 2 * sequences, sequences)
        _start_decoding(engine, length, sequences, extra)
        with _frozen_heap():
            steps = [_round(engine, sequences) for _ in range(rounds)]
            parts = _parts(engine, sequences, rounds)
        whole = {"us": round(min(map(statistics.fmean, steps))), "quickest_us": round(min(map(min, steps)))}
        yield {"speed": "the host's step", "sequences": sequences, "length": length} | whole | parts


def _idle_engine(context: int, sequences: int) -> Engine:
    """Returns an engine whose forward pass and sampling kernels do nothing, with blocks for all its sequences."""
    with folder_with(shape("llama", 1, 8, 1, 1, 8, 8, VOCAB_SIZE) | {"max_position_embeddings": context}) as folder:
        tokenizer = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(VOCAB_SIZE)}, []))
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        config = EngineConfig(model=str(folder), device="cpu", load_format="dummy", kernels="reference")
        sizes: dict[str, Any] = {"max_num_seqs": sequences, "max_num_batched_tokens": max(8192, sequences)}
        engine = Engine(replace(config, async_scheduling=True, max_model_len=context, **sizes))
    runner: Any = engine._runner
    drawn = torch.randint(VOCAB_SIZE, (sequences,), dtype=torch.int32)

    def sample(logits: Tensor, draws: Tensor, out: Tensor) -> None:
        out.copy_(drawn[: len(out)])

    runner._forward = runner.kernels.penalize = lambda *_: None
    runner.kernels.sample = sample
    runner.capture(CaptureSizes(decode=[sequences]))
    runner.cache_size = CacheSize((sequences * -(-context // BLOCK_SIZE),))  # which nothing reads or writes
    engine.reset()
    return engine


def _start_decoding(engine: Engine, length: int, sequences: int, extra: str | None) -> None:
    """Adds requests, and steps until all decode. Their prompts share a prefix, which only makes that quicker."""
    chooser = random.Random(0)
    prefix = tuple(chooser.choices(range(VOCAB_SIZE), k=length))
    params = replace(PARAMS, max_tokens=None, stop=["\nUser:"] if extra == "stop" else None)
    reply = ReplyFormat(("<think>", "</think>"), True, GENERIC) if extra == "thinking" else None
    for i in range(sequences):  # of different lengths, so that some need a block in every step
        prompt = Prompt((*prefix, *chooser.choices(range(VOCAB_SIZE), k=i % BLOCK_SIZE)), reply=reply)
        engine.add(EngineRequest(str(i), prompt, params))
    while len(engine.step()) < sequences:
        pass


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Keeps the garbage collector running, but away from what exists already, as an engine's process does."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _round(engine: Engine, sequences: int) -> list[float]:
    """Returns the processor time of each of a round's steps, in microseconds."""
    spent = []
    for _ in range(ROUND):
        began = time.thread_time_ns()
        tokens = len(engine.step())
        spent.append((time.thread_time_ns() - began) / 1000)
        assert tokens == sequences
    return spent


def _parts(engine: Engine, sequences: int, rounds: int) -> dict[str, int]:
    """Returns the microseconds of each part of a step, from more rounds."""
    spent, runner = Counter[str](), engine._runner

    def timed(part: str, work: Callable[..., object]) -> Callable[..., object]:
        def run(*arguments: object) -> object:
            began = time.thread_time_ns()
            result = work(*arguments)
            spent[part] += time.thread_time_ns() - began
            return result

        return run

    places = {"scheduling": "_schedule", "packing": "run", "sampling": "sample", "deltas": "_update"}
    for part, name in places.items():
        owner = engine if name.startswith("_") else runner
        setattr(owner, name, timed(part, getattr(owner, name)))
    seen = []
    for _ in range(rounds):
        spent.clear()
        _round(engine, sequences)
        seen.append(spent.copy())
    return {f"{part}_us": round(min(one[part] for one in seen) / ROUND / 1000) for part in places}
