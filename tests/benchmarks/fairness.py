"""One key crowds a model in each of three ways, and another key, with no limits set on either, is measured."""

import os
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.batch_files import CHAT, ENDED, jsonl, submit
from tests.benchmarks.batches import chats, serving
from tests.e2e.service import events, wait_for

LONG = {"model": "m", "messages": [{"role": "user", "content": "Tell a story."}], "ignore_eos": True}
LONG |= {"max_tokens": 4000, "background": True}
FLOOD = 1100
BATCHES = 60


def beside_a_crowd(folder, model, chats):
    threads = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))
    with serving(folder, model, OMP_NUM_THREADS=threads) as service, service.new_client() as other:
        yield {"crowd": "none", **first_tokens(other, chats)}
        for name, bodies in {"n=128": [LONG | {"n": 128}], "a full queue": [LONG] * FLOOD}.items():
            with ThreadPoolExecutor(8) as pool:
                statuses = Counter(pool.map(lambda body: service.http.post(CHAT, json=body).status_code, bodies))
            time.sleep(5)
            yield {"crowd": name, "its_statuses": statuses, **first_tokens(other, chats)}
            service.sql("UPDATE jobs_request SET cancel_requested = 1 WHERE finished_at IS NULL")
            wait_for(lambda: not service.sql("SELECT id FROM jobs_request WHERE finished_at IS NULL"))
        yield share_of_rows(service, other)


def first_tokens(client, count):
    waits, statuses = [], Counter()
    for number in range(count):
        body = {"model": "m", "messages": [{"role": "user", "content": f"Name {number + 2} rivers."}]}
        start = time.perf_counter()
        with client.stream("POST", CHAT, json=body | {"max_tokens": 8, "stream": True}) as response:
            statuses[response.status_code] += 1
            next(chunks := events(response), None)
            waits.append(time.perf_counter() - start)
            list(chunks)
        time.sleep(0.37)  # so that it doesn't always arrive at the same moment of a step
    return {
        "statuses": statuses,
        "first_token_median_s": round(statistics.median(waits), 3),
        "max_s": round(max(waits), 3),
    }


def share_of_rows(service, other):
    """Of the rows that end between the lone batch's submission and its end."""
    for seed in range(BATCHES):
        submit(service.sdk, jsonl(chats(50, seed, (8, 24)), CHAT), CHAT)
    done = "SELECT count(*) FROM jobs_request WHERE batch_id IS NOT NULL AND status = 'completed'"
    sdk = service.sdk.with_options(api_key=other.headers["Authorization"].removeprefix("Bearer "))
    rows, [(before,)] = 400, service.sql(done)
    lone = submit(sdk, jsonl(chats(rows, BATCHES, (8, 24)), CHAT), CHAT)
    while sdk.batches.retrieve(lone.id).status not in ENDED:
        time.sleep(0.5)
    [(after,)] = service.sql(done)
    return {
        "crowd": f"{BATCHES} batches",
        "own_rows": rows,
        "all_rows": after - before,
        "share": round(rows / (after - before), 3),
    }
