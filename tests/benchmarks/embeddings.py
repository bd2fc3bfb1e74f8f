"""Passages as a batch, beside the offline engine. The batch is timed from its upload to the end of its download."""

import base64
import json
import os
import random
import time

import numpy as np
from tokenizers import Tokenizer

from engine.checkpoints.hub import find_checkpoint
from tests.batch_files import ENDED, jsonl, submit
from tests.benchmarks.batches import ROLES, peak_memory, serving

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDINGS = "/v1/embeddings"


def passages(model, count, lengths):
    vocabulary = Tokenizer.from_file(str(find_checkpoint(model).folder / "tokenizer.json")).get_vocab()
    words, draw = sorted(word for word in vocabulary if word.isascii() and word.isalpha()), random.Random(0)
    return [" ".join(draw.choices(words, k=draw.randint(*lengths))) for _ in range(count)]


def offline(model, texts):
    """Returns the vectors and the seconds."""
    from engine import LLM

    llm = LLM(model)
    llm.embed(texts[:64], use_tqdm=False)
    start = time.perf_counter()
    outputs = llm.embed(texts, use_tqdm=False)
    seconds = time.perf_counter() - start
    return np.array([one.outputs.embedding for one in outputs], np.float32), seconds


def run(service, texts, per_row, encoding, path):
    """Runs a batch, saves its results, and returns the seconds."""
    body = {"model": "m", "encoding_format": encoding}
    content = jsonl((body | {"input": texts[at : at + per_row]} for at in range(0, len(texts), per_row)), EMBEDDINGS)
    start = time.perf_counter()
    batch = submit(service.sdk, content, EMBEDDINGS)
    while (batch := service.sdk.batches.retrieve(batch.id)).status not in ENDED:
        done = batch.request_counts.completed / max(batch.request_counts.total, 1)
        time.sleep(0.2 if done > 0.9 or len(texts) < 10_000 else 2)
    with service.sdk.files.with_streaming_response.content(batch.output_file_id) as response:
        response.stream_to_file(path)
    return time.perf_counter() - start


def saved_vectors(path):
    with path.open() as lines:
        given = (one["embedding"] for line in lines for one in json.loads(line)["response"]["body"]["data"])
        read = (
            np.frombuffer(base64.b64decode(one), "<f4") if isinstance(one, str) else np.float32(one) for one in given
        )
        return np.array(list(read))


def throughput(folder, model, sizes, per_row, words, encoding):
    texts, path = passages(model, max(sizes), words), folder / "results.jsonl"
    expected, alone = offline(model, texts)
    yield {"passages": len(texts), "offline_per_s": round(rate := len(texts) / alone, 1)}
    threads = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))
    for each in per_row:
        for size in sizes:
            with serving(folder / f"{size}-{each}", model, OMP_NUM_THREADS=threads) as service:
                run(service, texts[:64], 1, encoding, path)
                processes = {role: service.find(role) for role in ROLES}
                before = {role: sum(process.cpu_times()[:2]) for role, process in processes.items()}
                seconds = run(service, texts[:size], each, encoding, path)
                spent = {role: sum(process.cpu_times()[:2]) - before[role] for role, process in processes.items()}
                peaks = {role: peak_memory(process) for role, process in processes.items()}
            yield {
                "passages": size,
                "per_row": each,
                "per_s": round(size / seconds, 1),
                "ratio": round(size / seconds / rate, 3),
                "largest_difference": float(abs(saved_vectors(path) - expected[:size]).max()),
                "peak_mib": peaks,
                "cpu_ms_per_passage": {role: round(1000 * total / size, 3) for role, total in spent.items()},
            }
