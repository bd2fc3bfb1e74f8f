"""The time from a request for an unloaded model to its first token, and the memory that is kept idle for that."""

import os
import statistics
import time

import psutil

from tests.e2e.service import CREDENTIALS, Service, events, wait_for

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 8, "stream": True}


def first_tokens(folder, model, wakes):
    flags = ["--model", model, "--served-model-name", "m", "--on-demand", "--idle-seconds", "1"]
    threads = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))
    with Service(folder / "data", *flags, **CREDENTIALS, OMP_NUM_THREADS=threads) as service:
        _wake(service)  # which may download it, and takes its fingerprint
        times = [_wake(service) for _ in range(wakes)]
        yield from times
        _wait_until_unloaded(service)
        launchers = [psutil.Process(one["pid"]) for one in service.status() if one["role"] == "launcher"]
        memory = [process.memory_full_info() for process in launchers]
        yield {
            "first_token_median_s": statistics.median(one["first_token_s"] for one in times),
            "max_s": max(one["first_token_s"] for one in times),
            "launchers_rss_mb": round(sum(one.rss for one in memory) / 1e6),
            "launchers_pss_mb": round(sum(one.pss for one in memory) / 1e6),
        }


def _wait_until_unloaded(service):
    wait_for(lambda: not any(one["role"] in ("worker", "engine") for one in service.status()), "the model to unload")
    time.sleep(0.5)


def _wake(service):
    """Returns the wait, and the processor time that the new worker and engine had used by then."""
    _wait_until_unloaded(service)
    began = time.perf_counter()
    with service.http.stream("POST", "/v1/chat/completions", json=CHAT) as response:
        assert response.status_code == 200, response.read()
        chunks = events(response)
        next(chunk for chunk in chunks if chunk["choices"][0]["delta"].get("content"))
        seconds = time.perf_counter() - began
        used = {f"{role}_cpu_s": round(sum(service.find(role).cpu_times()[:4]), 2) for role in ("worker", "engine")}
        list(chunks)
    return {"first_token_s": round(seconds, 2), **used}
