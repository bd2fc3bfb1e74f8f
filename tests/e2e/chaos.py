"""Kills processes at random under streams and batches, and compares every answer with that of a calm run."""

import random
import secrets
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx
import openai
import psutil

from tests.batch_files import choices, ended, jsonl, results, submit
from tests.e2e.chaos_streams import message_text, response_events
from tests.e2e.cluster import NODES, Cluster
from tests.e2e.service import PATIENCE, events, frozen, is_running, wait_for

RESUME_SECONDS = 15
FROZEN_SECONDS = 8
STREAMS = 3
OTHER_STREAMS = (response_events, message_text)
LONG_RUN = [
    *("engine", "worker", "node", "redis", "web", "frozen worker", "frozen redis"),
    *("engine + redis", "worker + web", "engine + frozen redis", "frozen worker + web", "node + frozen redis"),
]
BASE = {"model": "tiny", "max_tokens": 300, "ignore_eos": True}
SETTINGS = [
    {"temperature": 0},
    {"n": 2, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": [f"{letter}\0never" for letter in "abcdefghijklmnopqrstuvwxyz"]},  # often half matched
    {"prompt": ["one", "two"], "logprobs": 1},
]
BODIES = [BASE | {"prompt": f"Hello {i}", "seed": i} | SETTINGS[i % 4] for i in range(8)]
ROWS = jsonl([BODIES[i % 8] | {"seed": i, "max_tokens": 10 + i} for i in range(100)])
NO_WEB = (httpx.TransportError, openai.APIConnectionError)


def patiently(action):
    def once():
        with suppress(*NO_WEB):
            return [action()]

    return wait_for(once, "a web process")[0]


class Chaos:
    def __init__(self, service, seed):
        self.counts, self.slowest = Counter(), 0.0
        self._service, self._random, self._seed = service, random.Random(seed), seed
        self._name = secrets.token_hex(8)
        self._over = threading.Event()
        self._dead = set()  # replicas
        self._web_is_down = False
        self._sent = []  # each stream's tokens
        self._calm = [service.http.post("/v1/completions", json=body).json() for body in BODIES]
        self._calm_others = {read: read(service, secrets.token_hex(8)) for read in OTHER_STREAMS}
        self._calm_batch = self._run_batch()

    def run(self, victims, kills):
        """Each victim has its turn, in an order that the seed decides. "a + b" strikes two at once."""
        order = []
        while len(order) < kills:
            order += self._random.sample(victims, len(victims))
        with ThreadPoolExecutor(STREAMS + len(OTHER_STREAMS) + 1) as pool:
            clients = [pool.submit(self._keep_streaming, i) for i in range(STREAMS)]
            clients += [pool.submit(self._keep_reading, read) for read in OTHER_STREAMS]
            clients.append(pool.submit(self._keep_batching))
            try:
                for victim in order[:kills]:
                    time.sleep(self._random.uniform(0.2, 1.5))
                    self._strike(victim.split(" + "))
                    if any(client.done() for client in clients):
                        break
            finally:
                self._over.set()
            for client in clients:
                client.result()
        stored = self._service.sql(f"SELECT completion_tokens FROM jobs_request WHERE body LIKE '%{self._name}%'")
        assert sorted(tokens for (tokens,) in stored) == sorted(self._sent)
        print(f"Seed {self._seed}: {dict(self.counts)}; work resumed within {self.slowest:.1f} s")
        assert self.slowest <= RESUME_SECONDS or kills <= len(victims)  # the short run must pass on a busy machine

    def _keep_streaming(self, client):
        for number in count():
            self._stream((client + number) % len(BODIES), f"{self._name}-{client}-{number}")
            if self._over.is_set():
                return

    def _stream(self, which, name):
        """Only the death of its own web process may break it. Then a repeat gets the same request's answer."""
        body = BODIES[which] | {"stream": True, "stream_options": {"include_usage": True}, "user": name}
        tries = []

        def read():
            tries.append(received := [])
            with self._service.http.stream(
                "POST", "/v1/completions", json=body, headers={"Idempotency-Key": name}
            ) as response:
                assert response.status_code == 200, response.read()
                received.extend(events(response))

        web_deaths = self.counts["web"] + self.counts["service"] - self._web_is_down
        patiently(read)
        assert len(tries) == 1 or self.counts["web"] + self.counts["service"] > web_deaths
        *chunks, usage, done = tries[-1]
        assert done == "[DONE]", done
        calm = self._calm[which]
        assert usage["usage"]["completion_tokens"] == calm["usage"]["completion_tokens"]
        for expected in calm["choices"]:
            texts = ["".join(piece["text"] for piece in _pieces(received, expected["index"])) for received in tries]
            assert texts[-1] == expected["text"] and all(map(expected["text"].startswith, texts))
            reasons = [piece["finish_reason"] for piece in _pieces(chunks, expected["index"])]
            assert list(filter(None, reasons)) == [expected["finish_reason"]]
        self._sent.append(usage["usage"]["completion_tokens"])
        self.counts["streams"] += 1

    def _keep_reading(self, read):
        for number in count():
            tokens, content = read(self._service, f"{self._name}-{read.__name__}-{number}")
            assert (tokens, content) == self._calm_others[read]
            self._sent.append(tokens)
            self.counts[read.__name__] += 1
            if self._over.is_set():
                return

    def _keep_batching(self):
        while True:
            assert self._run_batch() == self._calm_batch
            self.counts["rows"] += len(self._calm_batch[0])
            if self._over.is_set():
                return

    def _run_batch(self):
        sdk = self._service.sdk
        batch = patiently(lambda: submit(sdk, ROWS))
        batch = patiently(lambda: ended(sdk, batch))
        output = patiently(lambda: results(sdk, batch.output_file_id))
        assert (batch.status, batch.error_file_id, len(output)) == ("completed", None, 100)
        return [(r["custom_id"], choices(r)) for r in output], batch.usage.input_tokens, batch.usage.output_tokens

    def _strike(self, victims):
        """Kill it, and time how long the work that was under way takes to resume once a replica is there for it."""
        sql = self._service.sql
        wait_for(lambda: sql("SELECT id FROM jobs_request WHERE status = 'running' AND batch_id IS NOT NULL"), "rows")
        self._web_is_down = bool({"web", "service"} & set(victims))
        self.counts.update(victims)
        with ThreadPoolExecutor() as pool:
            self._dead = self._dead.union(*pool.map(self._kill, victims))
        unfinished = "SELECT id, attempt, status, replica_id FROM jobs_request WHERE finished_at IS NULL"
        under_way = {pk: attempt for pk, attempt, *_ in sql(f"{unfinished} AND (attempt > 0 OR batch_id IS NULL)")}
        wait_for(lambda: {pk for (pk,) in sql("SELECT id FROM registry_replica WHERE state = 'ready'")} - self._dead)
        available = time.monotonic()

        def resumed():
            rows = sql(unfinished)
            return not any(pk in under_way and (status == "queued" or on in self._dead) for pk, _, status, on in rows)

        wait_for(resumed, "work to resume")
        self.slowest = max(self.slowest, time.monotonic() - available)
        patiently(lambda: self._service.http.get("/health"))
        self._web_is_down = False

    def _kill(self, victim):
        """Returns the replicas that it takes along."""
        service, cluster = self._service, isinstance(self._service, Cluster)
        if victim == "frozen redis":
            self._freeze_redis()
            return set()
        if victim in ("web", "redis"):
            if cluster:
                self._restart(victim)
            else:
                wait_for(lambda: self._process(victim)).kill()
            return set()
        node = self._random.choice(NODES) if cluster else None
        where = f"AND node IN (SELECT name FROM registry_node WHERE labels LIKE '%{node}%')" if cluster else ""
        live = f"SELECT id FROM registry_replica WHERE state IN ('ready', 'loading') {where}"
        replicas = wait_for(lambda: {pk for (pk,) in service.sql(live)} - self._dead, "a replica")
        if victim == "service":
            service.process.kill()
            service.start_again()
        elif victim == "node" and cluster:
            self._restart(node)
        elif victim == "leaving node":
            self._restart(node, signal.SIGTERM)
        elif victim == "node":
            wait_for(lambda: self._worker(replicas), "a worker").parent().kill()
        elif victim == "worker":
            wait_for(lambda: self._worker(replicas), "a worker").kill()
        else:
            worker = wait_for(lambda: self._worker(replicas), "a worker")
            (engine,) = wait_for(worker.children, "an engine")
            if victim == "engine":
                engine.kill()
            else:  # while it loads, a worker has a minute to be heard
                wait_for(lambda: {(pk,) for pk in replicas} & set(service.sql(f"{live} AND state = 'ready'")))
                worker.suspend()
        return replicas

    def _freeze_redis(self):
        """`serve` must replace its own. A shared one thaws once every call to it has timed out."""
        if isinstance(self._service, Cluster):
            with frozen(psutil.Process(self._service.parts["redis"].pid)):
                time.sleep(FROZEN_SECONDS)
        else:
            with frozen(redis := wait_for(lambda: self._process("redis"))):
                wait_for(lambda: not is_running(redis), "the frozen Redis to be replaced")

    def _restart(self, part, number=signal.SIGKILL):
        self._service.parts[part].send_signal(number)
        self._service.parts[part].wait(PATIENCE)
        self._service.start(part)

    def _process(self, role):
        return next((psutil.Process(entry["pid"]) for entry in self._service.status() if entry["role"] == role), None)

    def _worker(self, replicas):
        """By its replica, since the one before it may still be dying."""
        service = self._service
        folders = [service.folder / node for node in NODES] if isinstance(service, Cluster) else [service.data_dir]
        for entry in (entry for folder in folders for entry in service.status(folder) if entry["role"] == "worker"):
            with suppress(psutil.NoSuchProcess):
                if (worker := psutil.Process(entry["pid"])).cmdline()[-1:] in [[str(pk)] for pk in replicas]:
                    return worker
        return None


def _pieces(received, index):
    chunks = [event for event in received if event != "[DONE]" and event.get("choices")]
    return [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
