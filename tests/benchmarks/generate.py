"""The service beside transformers' batched `generate`, in alternating rounds on the same requests."""

import random
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.bench.remote import RemoteServer
from engine.bench.workloads import summarise, workloads
from engine.host.machine import usable_cores
from tests.benchmarks.batches import serving

ROUNDS = 3


def compare(folder, model):
    peer, tokenizer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), _padding_left(model)
    rates = []
    with serving(folder, model, "--device", "cpu", OMP_NUM_THREADS=str(usable_cores())) as service:
        server = RemoteServer(service.url, "m", service.key)
        for _ in range(ROUNDS):
            work = workloads(random.getrandbits(32))
            server.run(work["warm-up"])
            start = time.perf_counter()
            ours = summarise(work["mixed"], server.run(work["mixed"]), time.perf_counter() - start)["tokens_per_s"]
            _rate(peer, tokenizer, work["warm-up"])
            rates.append((ours, _rate(peer, tokenizer, work["mixed"])))
            yield {"service": ours, "generate": rates[-1][1]}
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    yield {"median_service": ours, "median_generate": theirs, "ratio": round(ours / theirs, 2)}


def _padding_left(model):
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _rate(peer, tokenizer, workload):
    """A batch runs as long as its longest answer. Only the tokens that were asked for count."""
    start = time.perf_counter()
    for first in range(0, len(workload.jobs), workload.concurrency):
        prompts, counts = zip(*workload.jobs[first : first + workload.concurrency], strict=True)
        lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], max(counts))
        inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
        peer.generate(**inputs, **lengths, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    return round(sum(job.max_tokens for job in workload.jobs) / (time.perf_counter() - start), 1)
