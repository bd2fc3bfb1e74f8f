"""Ten on-demand models on a node with room for three, under streams, plain calls and batches, and perhaps kills."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.batch_files import choices, ended, jsonl, results, submit
from tests.checkpoints import make_checkpoint
from tests.e2e.service import events, wait_for

MODELS, ROOM = 10, 3
LIMIT = int(2.6 * 2**30)  # a tiny model needs a little over 0.75 GiB
CALLERS, BATCHES, ROWS, PROMPTS = 6, 2, 60, 4
VICTIMS = ("engine", "worker", "node", "launcher", "redis")
MOMENTS = ("loading", "draining")


def body(name, which):
    return {"model": name, "prompt": f"Hello {which}", "seed": which, "max_tokens": 30 + 60 * which, "ignore_eos": True}


class ManyModels:
    """The calm run has one request at a time. Every later answer is compared with it."""

    def __init__(self, service, operator, folder, seed):
        self.counts, self.peaks, self.waits = Counter(), Counter(), []
        self._service, self._seed, self._over = service, seed, threading.Event()
        self._names = [f"m{number}" for number in range(MODELS)]
        for number, name in enumerate(self._names):
            model = {"name": name, "source": str(make_checkpoint(folder / name, seed=number)), "on_demand": True}
            assert operator.post("/api/models", json=model | {"idle_seconds": 30}).status_code == 201
        self._calm = {(name, which): self._ask(name, which) for name in self._names for which in range(PROMPTS)}
        assert len(set(self._calm.values())) == len(self._calm)

    def run(self, seconds, *, strikes=False):
        [(first,)] = self._service.sql("SELECT max(id) FROM registry_replica")
        with ThreadPoolExecutor(CALLERS + BATCHES + 2) as pool:
            jobs = [self._call] * CALLERS + [self._batch] * BATCHES + [self._watch] + [self._strike] * strikes
            threads = [pool.submit(self._repeat, job, random.Random(f"{self._seed} {i}")) for i, job in enumerate(jobs)]
            self._over.wait(seconds)
            self._over.set()
            for thread in threads:
                thread.result()
        [(last,)] = self._service.sql("SELECT max(id) FROM registry_replica")
        assert self._service.sql("SELECT DISTINCT status FROM jobs_request") == [("completed",)]
        waits = sorted(self.waits)
        timing = {"median_s": round(waits[len(waits) // 2], 1), "longest_s": round(waits[-1], 1)}
        return {**self.counts, "loads": last - first, **timing, "limit_bytes": LIMIT, "peaks": dict(self.peaks)}

    def _repeat(self, job, chance):
        try:
            while not self._over.is_set():
                job(chance)
        finally:
            self._over.set()

    def _ask(self, name, which, *, stream=False):
        response = self._service.http.post("/v1/completions", json=body(name, which) | {"stream": stream})
        assert response.status_code == 200, response.text
        *chunks, done = events(response) if stream else (response.json(), "[DONE]")
        assert done == "[DONE]", done
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    def _call(self, chance):
        """A client stays with a model for a few requests, as in a conversation."""
        name = chance.choice(self._names)
        for which in chance.choices(range(PROMPTS), k=chance.randint(1, 5)):
            began = time.monotonic()
            assert self._ask(name, which, stream=chance.random() < 0.5) == self._calm[name, which]
            self.waits.append(time.monotonic() - began)
            self.counts["requests"] += 1

    def _batch(self, chance):
        name, sdk = chance.choice(self._names), self._service.sdk
        batch = ended(sdk, submit(sdk, jsonl([body(name, row % PROMPTS) for row in range(ROWS)])))
        texts = [choices(result)[0]["text"] for result in results(sdk, batch.output_file_id)]
        assert texts == [self._calm[name, row % PROMPTS] for row in range(ROWS)]
        self.counts["batch_rows"] += ROWS

    def _watch(self, chance):
        """The processes' resident memory counts the pages that they share with the launchers in each of them."""
        live = "SELECT coalesce(sum(ram_bytes), 0) FROM registry_replica WHERE state NOT IN ('stopped', 'failed')"
        now = Counter(reserved_bytes=self._service.sql(live)[0][0])
        for entry in self._service.status():
            with suppress(psutil.NoSuchProcess):
                if entry["role"] in ("worker", "engine"):
                    now.update(resident_bytes=psutil.Process(entry["pid"]).memory_info().rss)
                    now.update(engines=int(entry["role"] == "engine"))
        assert now["engines"] <= ROOM and max(now["reserved_bytes"], now["resident_bytes"]) <= LIMIT, now
        self.peaks |= now
        time.sleep(0.2)

    def _strike(self, chance):
        """Each kind of process is killed in turn, while a model is loading and while one is being evicted."""
        number = sum(count for name, count in self.counts.items() if name.startswith("killed"))
        role, moment = VICTIMS[number % len(VICTIMS)], MOMENTS[number % len(MOMENTS)]
        joined = "registry_servedmodel m JOIN registry_replica r ON r.model_id = m.id"
        while not self._over.wait(0.01):
            names = [name for (name,) in self._service.sql(f"SELECT name FROM {joined} WHERE state = '{moment}'")]
            entries = self._service.status() if names else []
            if found := [one["pid"] for one in entries if one["role"] == role and one["model"] in (None, *names)]:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(chance.choice(found)).kill()
                    self.counts[f"killed {role} while {moment}"] += 1
                    answered = self.counts["requests"]
                    wait_for(lambda before=answered: self.counts["requests"] > before + 3 or self._over.is_set())
                    return
