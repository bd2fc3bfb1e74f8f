"""The work that a worker fetches for itself: single requests that had to wait, rows of batches, and suspects."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from workers.replica.claims import OVERFLOW
from workers.replica.database import Database
from workers.replica.tasks import Tasks

ROUND_SECONDS = 0.5
EMPTYING_SECONDS = 0.02


class Feeder:
    def __init__(self, tasks: Tasks, database: Database) -> None:
        self._tasks = tasks
        self._claims = tasks.claims
        self._database = database
        self._threads = ThreadPoolExecutor(self._claims.most_held + OVERFLOW * self._claims.row_window, "fed")
        self._running: list[Future[None]] = []
        self._rows_ended = 0  # since the last feed

    def run(self) -> None:
        next_round = 0.0
        while True:
            if in_round := time.monotonic() >= next_round:
                self._hold_trials()
                next_round = time.monotonic() + ROUND_SECONDS
            self._tasks.has_room.clear()
            self._feed(singles=in_round or bool(self._claims.passed_over))
            self._tasks.has_room.wait(max(0, next_round - time.monotonic()))

    def _feed(self, *, singles: bool) -> None:
        self._rows_ended = 0
        self._running = [task for task in self._running if not task.done() or task.result()]  # a fault ends the worker
        for take in [self._claims.take_waiting] * singles + [self._claims.take_rows]:
            for attempt in self._database.run_unsynced(take):
                self._running.append(task := self._threads.submit(self._tasks.answer, attempt))
                if attempt.low_priority:
                    task.add_done_callback(self._note_row_ended)
                elif self._claims.passed_over:  # one call takes only so many
                    self._tasks.has_room.set()

    def _note_row_ended(self, _: Future[None]) -> None:
        self._rows_ended += 1
        if self._rows_ended >= self._claims.spare_rows // 2:  # several places are filled with one query
            self._tasks.has_room.set()

    def _hold_trials(self) -> None:
        """Run the suspects that are waiting, one at a time and alone."""
        if self._database.run(self._claims.begin_trials):
            self._tasks.open.clear()
            self._tasks.hand_back()
            while self._claims.held:
                time.sleep(EMPTYING_SECONDS)
            while attempt := self._database.run(self._claims.take_suspect):
                self._tasks.answer(attempt)
        self._tasks.open.set()
