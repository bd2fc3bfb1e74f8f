"""How the worker of an embedder, a reranker or a classifier answers: one engine request and one result for a row.

An attempt that is interrupted runs again from the start, and gives the same result. Small rows of a batch are answered
in groups, each on one thread and with one commit. Only a few of a key's large requests have tokens and vectors at once.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakValueDictionary

from django.utils import timezone
from msgspec import msgpack

from engine.types import Delta, ModelInfo, PoolingInputs, PoolingRequest
from inference_site.common.errors import INTERNAL, Failure
from inference_site.jobs.models import Status
from inference_site.jobs.pooled_results import complete_pooling
from inference_site.jobs.pooling import FLOAT_BYTES, Pooled
from inference_site.registry.models import Replica
from workers.ipc.engine_host import EngineHost
from workers.ipc.messages import Pool
from workers.replica.attempt import Attempt
from workers.replica.budget import await_tokens
from workers.replica.database import Database
from workers.replica.feeder import Feeder
from workers.replica.inputs.pooling_inputs import InputBuilder
from workers.replica.tasks import KeyPools, Tasks

logger = logging.getLogger(__name__)

LARGE_INPUTS, LARGE_CHARACTERS = 256, 2**18  # a request with more of either is large
LARGE_AT_ONCE = 3  # of one key's single requests, and of its batch rows
TURN_POLL_SECONDS = 0.1
GROUPS = 4  # that share a worker's batch slots, so that the engine has work while one is committed and replaced


def _count(attempt: Attempt) -> int:
    return len(pooling.inputs) if (pooling := attempt.row.spec.pooling) else 1


def _is_large(attempt: Attempt) -> bool:
    pooling = attempt.row.spec.pooling
    return bool(pooling) and (len(pooling.inputs) > LARGE_INPUTS or pooling.size > LARGE_CHARACTERS)


class PoolingTasks(Tasks):
    """Runs the attempts of a worker whose model pools."""

    def __init__(self, replica: Replica, info: ModelInfo, engine: EngineHost, database: Database) -> None:
        super().__init__(replica, info, engine, database)
        self._labels = info.labels
        self._builder = InputBuilder(info, replica.config.chat_template)
        self._inputs: WeakKeyDictionary[Attempt, PoolingInputs] = WeakKeyDictionary()
        self._large_turns: WeakValueDictionary[tuple[int, bool], threading.Semaphore] = WeakValueDictionary()

    def answer(self, attempt: Attempt) -> None:
        with self._turn(attempt):
            super().answer(attempt)

    def answer_together(self, attempts: Sequence[Attempt]) -> None:
        """Runs small batch rows to their ends, and commits them. They are of one key, which has no budget."""
        pools = self._pools_of(attempts[0])
        for attempt in attempts:
            self._try(self._start, attempt, pools)
        for attempt in reversed(attempts):  # the last ends last, so this thread wakes once
            attempt.ended.wait()
            self._withdraw(attempt)
        completed = [attempt for attempt in attempts if attempt.status == Status.COMPLETED]
        try:
            self._database.run(self._complete, completed)
        except Exception:
            logger.exception("A group's results couldn't be stored, and will be stored one by one.")
            completed = []
        for attempt in set(attempts).difference(completed):
            self._commit(attempt)

    def on_step(self, deltas: list[Delta]) -> None:
        """Ends the attempts whose results these are."""
        with self._lock:
            for delta in deltas:
                if (attempt := self._in_engine.get(delta.request_id)) is None or attempt.ended.is_set():
                    continue
                if delta.finish_reason != "stop":
                    attempt.end(Status.FAILED, Failure(500, "pooling_failed", f"The engine failed: {delta.error}"))
                    continue
                row, inputs = attempt.row, self._inputs[attempt]
                labels = self._labels if row.spec.pooling.task == "classify" else ()
                width = len(delta.pooled) // (FLOAT_BYTES * inputs.count)
                row.pooled = Pooled(delta.pooled, width, labels, inputs.truncated)
                attempt.end(Status.COMPLETED)

    @contextmanager
    def _turn(self, attempt: Attempt) -> Iterator[None]:
        """Has a large request wait until few enough of its key's others are running, or until it is ended."""
        if not _is_large(attempt):
            yield
            return
        with self._lock:
            which = attempt.row.key_id, attempt.low_priority
            turns = self._large_turns.setdefault(which, threading.Semaphore(LARGE_AT_ONCE))
        while not (has_turn := turns.acquire(timeout=TURN_POLL_SECONDS)) and not attempt.ended.is_set():
            pass
        try:
            yield
        finally:
            attempt.row.pooled = None  # the attempt may be remembered for a while
            if has_turn:
                turns.release()

    def _start(self, attempt: Attempt, pools: KeyPools) -> None:
        row = attempt.row
        with pools.building:
            attempt.raise_if_ended()
            inputs = self._builder.build(row.spec)
        await_tokens(attempt, inputs.tokens, self._database, pools.budget_lock)
        row.prompt_tokens, row.started_at = inputs.tokens, timezone.now()
        row.checkpoint, row.fingerprint = self.prompts.checkpoint, self.prompts.fingerprint
        request_id, params = f"{row.id}/{row.attempt}", row.spec.pooling.params
        with self._lock:
            self._inputs[attempt], attempt.choice_offsets[request_id] = inputs, 0
        request = PoolingRequest(request_id, inputs, params, attempt.low_priority, str(row.owner), row.priority)
        self._send(attempt, msgpack.encode(Pool(request)))

    def _commit(self, attempt: Attempt) -> bool:
        if attempt.status == Status.COMPLETED:
            try:
                return bool(self._database.run(self._complete, [attempt]))
            except Exception:
                logger.exception("The result of %s couldn't be stored.", attempt.row.id)
                attempt.status, attempt.error = Status.FAILED, INTERNAL
        return super()._commit(attempt)

    def _complete(self, attempts: Sequence[Attempt]) -> int:
        """Stores results and lets go of their attempts, on the database thread. Returns how many had their claims."""
        completed = complete_pooling([(attempt.row, self._inputs[attempt].lengths) for attempt in attempts])
        for attempt in attempts:
            self.claims.forget(attempt)
        return completed


class PoolingFeeder(Feeder):
    """Feeds a pooling model. Batch slots are counted in inputs, so the larger the rows are, the fewer it holds."""

    _tasks: PoolingTasks

    def __init__(self, tasks: Tasks, database: Database) -> None:
        super().__init__(tasks, database)
        self._most_inputs = self._claims.batch_slots
        self._claims.set_batch_slots(LARGE_AT_ONCE)  # until it has seen how large they are

    def _start(self, attempts: list[Attempt]) -> None:
        super()._start([attempt for attempt in attempts if not attempt.low_priority])
        if not (rows := [attempt for attempt in attempts if attempt.low_priority]):
            if not any(held.low_priority for held in list(self._claims.held.values())):
                self._claims.set_batch_slots(LARGE_AT_ONCE)  # the next batch's rows may be larger
            return
        slots = max(self._most_inputs * len(rows) // sum(map(_count, rows)), LARGE_AT_ONCE)
        if slots > self._claims.batch_slots:
            self._tasks.has_room.set()
        self._claims.set_batch_slots(slots)
        for group in self._in_groups(rows):
            work = (self._tasks.answer, group[0]) if len(group) == 1 else (self._tasks.answer_together, group)
            self._running.append(task := self._threads.submit(*work))
            task.add_done_callback(lambda _: self._tasks.has_room.set())

    def _in_groups(self, rows: list[Attempt]) -> Iterator[list[Attempt]]:
        """Yields the rows in groups of one key's. One that may have to wait for a turn or a budget is alone."""
        group: list[Attempt] = []
        inputs = 0
        for row in rows:
            if row.may_have_budget or _is_large(row):
                yield [row]
                continue
            if group and (inputs >= self._most_inputs // GROUPS or group[0].row.key_id != row.row.key_id):
                yield group
                group, inputs = [], 0
            group.append(row)
            inputs += _count(row)
        if group:
            yield group
