"""Fetches the work that waits in the database: single requests, rows of batches, and quarantined requests."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from workers.replica.attempt import Attempt
from workers.replica.claims import OVERFLOW
from workers.replica.database import Database
from workers.replica.tasks import Tasks

INTERVAL_SECONDS = 0.5
EMPTYING_SECONDS = 0.02


class Feeder:
    """A worker's loop that claims waiting requests, at intervals and whenever slots come free."""

    def __init__(self, tasks: Tasks, database: Database) -> None:
        self._tasks = tasks
        self._claims = tasks.claims
        self._database = database
        self._threads = ThreadPoolExecutor(self._claims.most_held + OVERFLOW * self._claims.batch_slots, "fed")
        self._running: list[Future[None]] = []
        self._rows_ended = 0  # since the last feed

    def run(self) -> None:
        next_check = 0.0
        while True:
            if time.monotonic() >= next_check:
                self._run_quarantined()
                next_check = time.monotonic() + INTERVAL_SECONDS
            self._tasks.has_room.clear()
            self._feed()
            self._tasks.has_room.wait(max(0, next_check - time.monotonic()))

    def _feed(self) -> None:
        self._rows_ended = 0
        self._running = [task for task in self._running if not task.done() or task.result()]  # a fault ends the worker
        self._start(self._database.run_unsynced(self._claims.take_waiting))

    def _start(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self._running.append(task := self._threads.submit(self._tasks.answer, attempt))
            if attempt.low_priority:
                task.add_done_callback(self._note_row_ended)
            elif self._claims.passed_over:  # one call takes only so many
                self._tasks.has_room.set()

    def _note_row_ended(self, _: Future[None]) -> None:
        self._rows_ended += 1
        if self._rows_ended >= self._claims.spare_batch_slots // 2:  # several slots are filled with one query
            self._tasks.has_room.set()

    def _run_quarantined(self) -> None:
        """Runs the quarantined requests that are waiting, one at a time and alone."""
        if self._database.run(self._claims.begin_quarantine):
            self._tasks.not_quarantining.clear()
            self._tasks.interrupt_all()
            while self._claims.held:
                time.sleep(EMPTYING_SECONDS)
            while attempt := self._database.run(self._claims.take_quarantined):
                self._tasks.answer(attempt)
        self._tasks.not_quarantining.set()
