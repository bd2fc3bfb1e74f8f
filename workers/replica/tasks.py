"""The task that answers a request: claim the row, build the prompts, hand them to the engine, wait, commit.

Tasks wait in threads of their own and share the engine's one running batch. Tokens never wake them: the thread that
reads the engine passes each step on as one message for each web process.

A request with media is started by two small pools instead, one that fetches and one that prepares pixels. Its task
only waits, so a cancel ends it at once, and a text request meets neither pool. Each key has pools of its own.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

from django.utils import timezone
from msgspec import msgpack

from engine.types import Delta, InvalidRequest, ModelInfo
from inference_site.common.errors import INTERNAL, NO_STORAGE, ApiError, Failure
from inference_site.jobs.messaging.broker import broker
from inference_site.jobs.models import Status
from inference_site.jobs.spec import as_sent
from inference_site.jobs.values import AttemptId, ChoiceDelta, Ended, Follow, Input, Update, count_tokens
from inference_site.registry.models import Replica
from workers.ipc.engine_host import EngineHost
from workers.ipc.messages import Abort, Add, RequestRejected
from workers.replica.adapters import Adapters, LeftToOthers
from workers.replica.attempt import Attempt, AttemptOver
from workers.replica.backlog import Backlog
from workers.replica.budget import await_budget
from workers.replica.claims import MAX_PASSES, Claims
from workers.replica.database import Database
from workers.replica.inputs.media import AttemptMedia
from workers.replica.inputs.prompts import Prompts, cache_salt

logger = logging.getLogger(__name__)

BUILDING_THREADS = 4
FETCHING_THREADS = 8
PREPARING_THREADS = 2
BATCH_BACKLOG_BYTES = 2**26
STORAGE_RETRY_SECONDS = 5
PUBLISHED_VECTOR_BYTES = 2**15


class KeyPools:
    """The threads and locks that start one key's single requests, or its batch rows, apart from other keys'."""

    def __init__(self) -> None:
        self.building = threading.Semaphore(BUILDING_THREADS)
        self.fetching = ThreadPoolExecutor(FETCHING_THREADS, "fetching")
        self.preparing = ThreadPoolExecutor(PREPARING_THREADS, "preparing")
        self.budget_lock = threading.Lock()  # held by the one request that is waiting for its key's tokens


class Tasks:
    """Runs a worker's attempts, each on a thread of its own, and passes the engine's reports to them."""

    def __init__(self, replica: Replica, info: ModelInfo, engine: EngineHost, database: Database) -> None:
        self.claims = Claims(replica, info.max_num_seqs, info.fingerprint)
        self.not_quarantining = threading.Event()
        self.has_room = threading.Event()  # tells the feeder to look for work
        self._model_id = replica.model_id
        self.prompts = Prompts(replica, info, self.claims.sampling_defaults)
        self._adapters = Adapters(replica, info, database, self.claims.failed_adapters)
        self._engine = engine
        self._database = database
        self._lock = threading.Lock()  # over `_in_engine`, `_pools`, and every change to an attempt
        self._in_engine: dict[str, Attempt] = {}
        self._busy_since = 0.0
        # Keyed by `low_priority`, so that batch rows and single requests don't wait for each other.
        # A key's pools last while it has such a request here.
        self._pools: WeakValueDictionary[tuple[int, bool], KeyPools] = WeakValueDictionary()
        self._backlogs = {False: Backlog(), True: Backlog(BATCH_BACKLOG_BYTES)}
        self._media_decoding = {low_priority: threading.Semaphore(PREPARING_THREADS) for low_priority in (False, True)}

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has had work and said nothing."""
        return time.monotonic() - max(self._busy_since, self._engine.heard_at) if self._in_engine else 0

    def generate(self, request_id: str, passes: int = 0) -> None:
        """Runs the Celery task: claims and answers an offered request, or passes it on to a freer replica."""
        self.not_quarantining.wait()
        if attempt := self._database.run_unsynced(self._take_or_pass_on, request_id, passes):
            self.answer(attempt)

    def answer(self, attempt: Attempt) -> None:
        """Runs a claimed attempt to its end, commits it, and tells the web process that is waiting."""
        row = attempt.row
        pools = self._pools_of(attempt)
        self._try(self._start, attempt, pools)
        attempt.ended.wait()
        self._withdraw(attempt)
        if attempt.adapter_problem:
            self._adapters.report_failure(row.adapter, attempt.adapter_problem)
        committed = self._commit(attempt)
        if attempt.low_priority:
            return
        if self.claims.passed_over:
            self.has_room.set()
        if committed and attempt.status == Status.QUEUED:
            broker().enqueue(row.id, self._model_id)
        elif committed:
            if row.listener:
                broker().tell_listener(row.listener, [_ended(attempt)])
            tokens = count_tokens(row.output)
            logger.info("%s %s: %d tokens in, %d out", row.id, attempt.status, row.prompt_tokens, tokens)

    def on_step(self, deltas: list[Delta]) -> None:
        """Adds a step's deltas to their attempts, and publishes those of streams."""
        updates = defaultdict(list)
        with self._lock:
            for delta in deltas:
                attempt = self._in_engine.get(delta.request_id)
                if attempt and attempt.row.has_media:
                    self._backlogs[attempt.low_priority].leave(attempt)
                if attempt and not attempt.ended.is_set() and (added := attempt.add_delta(delta)):
                    row = attempt.row
                    if row.stream and row.listener:
                        updates[row.listener].append(Update(row.id, row.attempt, row.prompt_tokens, added))
        for listener, messages in updates.items():
            broker().tell_listener(listener, messages)

    def on_scheduled(self, scheduled: dict[str, float]) -> None:
        """Notes when requests first ran, by the machine's monotonic clock, unless an earlier attempt got a token."""
        for request_id, at in scheduled.items():
            attempt = self._in_engine.get(request_id)
            if attempt and not (attempt.row.scheduled_at or attempt.row.first_token_at):
                attempt.row.scheduled_at = timezone.now() - timedelta(seconds=time.monotonic() - at)

    def on_refused(self, refusal: RequestRejected) -> None:
        if attempt := self._in_engine.get(refusal.request_id):
            self._refuse(attempt, InvalidRequest(refusal.message, refusal.param, refusal.code))

    def on_message(self, message: AttemptId | Follow) -> None:
        if isinstance(message, AttemptId):
            self.stop(message)
        elif attempt := self.claims.held.get(message.attempt):
            self._stream_to(attempt, message.listener)

    def stop(self, which: AttemptId) -> None:
        """Cancels an attempt. If it has lost its claim instead, its commit will change nothing."""
        if attempt := self.claims.held.get(which):
            self._end(attempt, Status.CANCELLED)

    def interrupt_all(self, failure: Failure | None = None) -> None:
        """Ends every attempt, keeping what it has generated for the next. With `failure`, single requests fail."""
        for attempt in list(self.claims.held.values()):
            if failure and not attempt.low_priority:
                self._end(attempt, Status.FAILED, failure)
            else:
                self._end(attempt, Status.QUEUED)

    def on_engine_death(self) -> None:
        """Ends the attempts that the engine held, and notes on each how many were present."""
        with self._lock:
            self.claims.accepting = False
            present = set(self._in_engine.values())
            for attempt in present:
                if not attempt.ended.is_set():
                    attempt.held_at_engine_death = len(present)
                    attempt.end(Status.QUEUED)

    def _take_or_pass_on(self, request_id: str, passes: int) -> Attempt | None:
        """Makes all the queries that an offer needs, so that they share one turn at the database."""
        claims = self.claims
        if claims.accepting and not claims.should_pass_on(passes) and not claims.leaves_to_others(request_id):
            return claims.take_offered(request_id)
        if passes < MAX_PASSES:
            broker().enqueue(request_id, self._model_id, passes + 1)
        return None

    def _pools_of(self, attempt: Attempt) -> KeyPools:
        """Returns the pools of the attempt's key, which last for as long as someone holds them."""
        which = attempt.row.key_id, attempt.low_priority
        with self._lock:
            if (pools := self._pools.get(which)) is None:
                pools = self._pools[which] = KeyPools()
            return pools

    def _try(self, stage: Callable[..., None], attempt: Attempt, *args: Any) -> None:
        """Runs a stage on the way to the engine. Whatever stops it ends the attempt."""
        try:
            attempt.raise_if_ended()
            stage(attempt, *args)
        except AttemptOver:
            self._end(attempt, Status.CANCELLED)
        except LeftToOthers:
            self._end(attempt, Status.QUEUED)
        except InvalidRequest as error:
            self._refuse(attempt, error)
        except ApiError as error:
            if error.failure == NO_STORAGE and attempt.row.background:  # no one is kept waiting, so it can wait
                attempt.ended.wait(STORAGE_RETRY_SECONDS)
                self._end(attempt, Status.QUEUED)
            else:
                self._end(attempt, Status.FAILED, error.failure)
        except Exception:
            logger.exception("%s couldn't be started.", attempt.row.id)
            self._end(attempt, Status.FAILED, INTERNAL)

    def _commit(self, attempt: Attempt) -> bool:
        """Stores how the attempt ended. If that can't be done its request fails, or failing that is queued again."""
        try:
            return self._database.run(self.claims.commit, attempt)
        except Exception:
            logger.exception("The result of %s couldn't be stored.", attempt.row.id)
        try:
            attempt.status = Status.FAILED
            return self._database.run(attempt.row.fail_without_result, INTERNAL)
        except Exception:
            logger.exception("%s will be run again.", attempt.row.id)
            return False
        finally:
            self._database.run(self.claims.forget, attempt)

    def _start(self, attempt: Attempt, pools: KeyPools) -> None:
        """Sends a text request to the engine, or hands one with media to its key's pools."""
        row = attempt.row
        if row.adapter:
            row.lora = self._adapters.open(row.adapter)
        if not (parts := row.spec.media):
            with pools.building:
                attempt.raise_if_ended()
                inputs = self.prompts.inputs(row)
            self._send(attempt, self._record_and_encode(attempt, pools, inputs))
            return
        self.prompts.check_media(row)
        media = AttemptMedia(attempt, parts, self._database)
        pool, stage = (pools.preparing, self._prepare) if media.complete else (pools.fetching, self._fetch)
        pool.submit(self._try, stage, attempt, pools, media)

    def _fetch(self, attempt: Attempt, pools: KeyPools, media: AttemptMedia) -> None:
        media.fetch()
        pools.preparing.submit(self._try, self._prepare, attempt, pools, media)

    def _prepare(self, attempt: Attempt, pools: KeyPools, media: AttemptMedia) -> None:
        """Prepares the pixels and sends them. It keeps its thread until then, so the worker holds only so many."""
        with self._media_decoding[attempt.low_priority]:
            inputs = self.prompts.inputs(attempt.row, media.read)
        command = self._record_and_encode(attempt, pools, inputs)
        del inputs  # the command has its own copy of the pixels
        self._backlogs[attempt.low_priority].enter(attempt, len(command))
        wait([self._send(attempt, command)])

    def _record_and_encode(self, attempt: Attempt, pools: KeyPools, inputs: list[Input]) -> bytes:
        """Waits for budget, records the inputs, lets a stream send its headers, and returns the engine's command."""
        row, prompts = attempt.row, self.prompts
        if not prompts.can_resume(row):
            inputs = await_budget(attempt, inputs, self._database, pools.budget_lock)
        identity = prompts.checkpoint_of(row), prompts.fingerprint_of(row)
        if not self._database.run_unsynced(row.record_inputs, inputs, *identity):
            raise AttemptOver
        if row.stream and row.listener:
            broker().tell_listener(row.listener, [Update(row.id, row.attempt, row.prompt_tokens)])
        with self._lock:
            attempt.raise_if_ended()
            if not (requests := attempt.begin(inputs, cache_salt(row))):  # an earlier attempt ended them all
                attempt.end(Status.COMPLETED)
            attempt.raise_if_ended()
        return msgpack.encode(Add.of(requests))

    def _send(self, attempt: Attempt, command: bytes) -> Future[None]:
        with self._lock:
            attempt.raise_if_ended()
            if not self._in_engine:
                self._busy_since = time.monotonic()
            self._in_engine |= dict.fromkeys(attempt.choice_offsets, attempt)
            return self._engine.send_encoded(command)

    def _stream_to(self, attempt: Attempt, listener: str) -> None:
        """Sends the answer so far to a new listener. Under the lock, no delta can come before it or be missed."""
        with self._lock:
            row = attempt.row
            row.listener, row.stream = listener, True
            if row.has_begun and not attempt.ended.is_set():
                deltas = (ChoiceDelta(index, 0, choice) for index, choice in enumerate(row.output))
                updates = [Update(row.id, row.attempt, row.prompt_tokens, delta) for delta in deltas]
                broker().tell_listener(listener, updates)

    def _refuse(self, attempt: Attempt, error: InvalidRequest) -> None:
        self._end(attempt, Status.FAILED, Failure.of(as_sent(error, attempt.row.spec.field_names)))

    def _end(self, attempt: Attempt, status: Status, error: Failure | None = None) -> None:
        with self._lock:
            attempt.end(status, error)

    def _withdraw(self, attempt: Attempt) -> None:
        """Takes an attempt that has ended out of the engine and the backlog."""
        with self._lock:
            for request_id in attempt.choice_offsets:
                if self._in_engine.pop(request_id, None) and attempt.status != Status.COMPLETED:
                    self._engine.send(Abort(request_id))
        self._backlogs[attempt.low_priority].leave(attempt)


def _ended(attempt: Attempt) -> Ended:
    """Returns the message for an attempt that has been committed."""
    row = attempt.row
    if attempt.status == Status.COMPLETED and row.pooled and len(row.pooled.data) <= PUBLISHED_VECTOR_BYTES:
        return Ended(row.id, row.pooled, row.prompt_tokens)
    return Ended(row.id)
