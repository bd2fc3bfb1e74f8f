"""The processor time of a one-token chat in each process, alone, in a crowd and as a batch's row.

Each figure is user and system time, less what the process uses in as long a time when idle.
"""

import json
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection

from tests.batch_files import CHAT
from tests.benchmarks.batches import ROLES, chats, run, serving
from tests.checkpoints import make_checkpoint
from tests.e2e.service import ROOT, postgres_server

CROWD = 16  # clients
IDLE_SECONDS = 4
SETTLING_SECONDS = 2.5  # in which the node adds up the last charges


class Meter:
    def __init__(self, service):
        self.service = service
        self._processes = {role: service.find(role) for role in ROLES}
        send(service, chats(30, 0, (1, 1)))
        time.sleep(SETTLING_SECONDS)
        before = self._read()
        time.sleep(IDLE_SECONDS)
        self._idle = {role: (used - before[role]) / IDLE_SECONDS for role, used in self._read().items()}

    def measure(self, load, bodies):
        before, start = self._read(), time.perf_counter()
        figures = load(self.service, bodies)
        time.sleep(SETTLING_SECONDS)
        after, seconds = self._read(), time.perf_counter() - start
        used = {role: after[role] - before[role] - self._idle[role] * seconds for role in ROLES}
        return {f"{role}_ms": 1000 * used[role] / len(bodies) for role in ROLES} | figures

    def _read(self):
        return {role: sum(process.cpu_times()[:2]) for role, process in self._processes.items()}


def send(service, bodies):
    """Returns each request's seconds. The client is the standard library's, which takes little of the cores."""
    headers, seconds = {"Authorization": f"Bearer {service.key}", "Content-Type": "application/json"}, []
    with closing(HTTPConnection(service.url.removeprefix("http://"))) as connection:
        for body in bodies:
            start = time.perf_counter()
            connection.request("POST", CHAT, json.dumps(body).encode(), headers)
            content = (response := connection.getresponse()).read()
            seconds.append(time.perf_counter() - start)
            assert response.status == 200, content
    return seconds


def singles(service, bodies, clients=1):
    with ThreadPoolExecutor(clients) as threads:
        each = threads.map(partial(send, service), (bodies[first::clients] for first in range(clients)))
        return {"median_latency_ms": 1000 * statistics.median(seconds for some in each for seconds in some)}


def batch(service, bodies):
    return {"rows_a_second": len(bodies) / run(service, bodies)[2]}


def per_request(folder, requests, rows, rounds, against, postgres):
    model, meters = make_checkpoint(folder / "tiny"), {}
    loads = {"alone": (singles, requests), "crowd": (partial(singles, clients=CROWD), requests), "batch": (batch, rows)}
    with ExitStack() as stack:
        for number, checkout in enumerate([against.resolve(), ROOT] if against else [ROOT]):
            options = {"program": checkout / "manage.py", "cwd": checkout, "PYTHONPATH": str(checkout)}
            if postgres:
                options["DATABASE_URL"] = stack.enter_context(postgres_server())
            meters[checkout] = Meter(stack.enter_context(serving(folder / str(number), model, **options)))
        for name, (load, count) in loads.items():
            runs = defaultdict(list)
            for seed in range(1, rounds + 1):
                for checkout, meter in meters.items():
                    runs[checkout].append(meter.measure(load, chats(count, seed, (1, 1))))
            for checkout, some in runs.items():
                medians = {figure: round(statistics.median(one[figure] for one in some), 2) for figure in some[0]}
                yield {"load": name, "checkout": str(checkout), **medians}
