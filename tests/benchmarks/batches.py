"""A batch is timed from the start of its upload to the end of its results' download."""

import io
import os
import random
import statistics
import time
from contextlib import contextmanager, redirect_stdout

import psutil

from tests.batch_files import CHAT, ENDED, choices, jsonl, results, submit
from tests.checkpoints import make_checkpoint
from tests.e2e.service import CREDENTIALS, Service, events

WORDS = "river mountain letter garden window market winter engine harbour teacher forest bridge candle orange".split()  # noqa: SIM905
ROLES = ("web", "redis", "node", "worker", "engine")


@contextmanager
def serving(folder, model, *flags, **env):
    service = Service(folder, "--model", model, "--served-model-name", "m", *flags, **CREDENTIALS, **env)
    try:
        yield service.__enter__().wait_until_ready()
    finally:
        with redirect_stdout(io.StringIO()):  # its log
            service.__exit__()


def chats(count, seed, lengths):
    draw = random.Random(seed)
    texts = (" ".join(draw.choices(WORDS, k=draw.randint(10, 40))) for _ in range(count))
    settings = {"model": "m", "temperature": 0, "ignore_eos": True}
    return [
        settings | {"messages": [{"role": "user", "content": f"{text}. Go on."}], "max_tokens": draw.randint(*lengths)}
        for text in texts
    ]


def run(service, bodies, watch=lambda batch: None):
    content, start = jsonl(bodies, CHAT), time.perf_counter()
    batch = submit(service.sdk, content, CHAT)
    while (batch := service.sdk.batches.retrieve(batch.id)).status not in ENDED:
        watch(batch)
        time.sleep(0.5)
    output = results(service.sdk, batch.output_file_id)
    seconds = time.perf_counter() - start
    assert [result["custom_id"] for result in output] == [f"row-{i}" for i in range(len(bodies))]
    return batch, output, seconds


def throughput(folder, model, rows):
    from engine import LLM, SamplingParams

    def offline(bodies):
        params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=body["max_tokens"]) for body in bodies]
        start = time.perf_counter()
        answers = llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
        return [answer.outputs[0].text for answer in answers], time.perf_counter() - start

    def first_token(batch):
        if not 0 < batch.request_counts.completed < rows // 2:  # while the engine is full, and rows are waiting
            return
        body = {"model": "m", "messages": [{"role": "user", "content": f"Name {len(waits) + 2} rivers."}]}
        start = time.perf_counter()
        with service.http.stream("POST", CHAT, json=body | {"max_tokens": 2, "stream": True}) as response:
            next(chunks := events(response))
            waits.append(time.perf_counter() - start)
            list(chunks)

    llm, bodies, warm_up, waits = LLM(model), chats(rows, 1, (16, 64)), chats(4, 0, (4, 4)), []
    with serving(folder, model, OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))) as service:
        offline(warm_up), run(service, warm_up)
        texts, alone = offline(bodies)
        batch, output, served = run(service, bodies)
        assert [choices(result)[0]["message"]["content"] for result in output] == texts
        tokens = {"rows": rows, "input_tokens": batch.usage.input_tokens, "output_tokens": batch.usage.output_tokens}
        yield tokens | {"offline_s": round(alone, 1), "batch_s": round(served, 1), "ratio": round(alone / served, 3)}

        batch = submit(service.sdk, jsonl(chats(rows, 2, (16, 64)), CHAT), CHAT)
        while (batch := service.sdk.batches.retrieve(batch.id)).request_counts.completed < rows // 2:
            first_token(batch)
            time.sleep(0.3)
        yield {
            "live_requests": len(waits),
            "first_token_median_s": round(statistics.median(waits), 3),
            "max_s": round(max(waits), 3),
        }


def scaling(folder, sizes, kv_cache_memory_bytes):
    flags = ["--kv-cache-memory-bytes", kv_cache_memory_bytes] if kv_cache_memory_bytes else []
    model = make_checkpoint(folder / "tiny")
    for size in sizes:
        with serving(folder / str(size), model, *flags) as service:
            batch, _, seconds = run(service, chats(size, 1, (4, 12)))
            processes = {role: service.find(role) for role in ROLES}
            yield {
                "rows": size,
                "seconds": round(seconds, 1),
                "rows_a_second": round(size / seconds),
                "validating_s": batch.in_progress_at - batch.created_at,
                "finalizing_s": batch.completed_at - batch.finalizing_at,
                "peak_mib": {role: peak_memory(process) for role, process in processes.items()},
                "cpu_s": {role: round(sum(process.cpu_times()[:2])) for role, process in processes.items()},
            }


def peak_memory(process: psutil.Process):
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next(int(entry.split()[1]) for entry in status if entry.startswith("VmHWM")) // 1024
