"""The work that a worker fetches for itself: rows of batches, and suspects, which it runs one at a time and alone."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from workers.database import Database
from workers.tasks import Tasks

ROUND_SECONDS = 0.5
EMPTYING_SECONDS = 0.02


class Feeder:
    def __init__(self, tasks: Tasks, database: Database) -> None:
        self._tasks = tasks
        self._claims = tasks.claims
        self._database = database
        self._threads = ThreadPoolExecutor(self._claims.row_window, "row")
        self._running: list[Future[None]] = []
        self._ended = threading.Semaphore(0)  # released by each row

    def run(self) -> None:
        next_look = 0.0
        while True:
            if time.monotonic() >= next_look:
                self._hold_trials()
                next_look = time.monotonic() + ROUND_SECONDS
            self._feed()
            for _ in range(self._claims.spare_rows // 2):  # several places are filled with one query
                if not self._ended.acquire(timeout=max(0, next_look - time.monotonic())):
                    break

    def _feed(self) -> None:
        while self._ended.acquire(blocking=False):
            pass
        self._running = [row for row in self._running if not row.done() or row.result()]  # a fault ends the worker
        for attempt in self._database.run(self._claims.take_rows):
            self._running.append(row := self._threads.submit(self._tasks.answer, attempt))
            row.add_done_callback(lambda _: self._ended.release())

    def _hold_trials(self) -> None:
        if self._database.run(self._claims.begin_trials):
            self._tasks.open.clear()
            self._tasks.hand_back()
            while self._claims.held:
                time.sleep(EMPTYING_SECONDS)
            while attempt := self._database.run(self._claims.take_suspect):
                self._tasks.answer(attempt)
        self._tasks.open.set()
