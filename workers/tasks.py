"""The task that answers a request: claim the row, build the prompts, hand them to the engine, wait, commit.

Tasks wait in threads of their own and share the engine's one running batch. Tokens never wake them: the thread that
reads the engine passes each step on as one message for each web process.

A request with media is started by two small pools instead, one that fetches and one that prepares pixels. Its task
only waits, so a cancel ends it at once, and a text request meets neither pool. Rows of batches have pools of their own.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from msgspec import msgpack

from engine import InvalidRequest
from engine.info import ModelInfo
from engine.messages import Delta
from inference_site.api.parsing import Order, parse
from inference_site.errors import INTERNAL, NO_STORAGE, ApiError, Failure
from inference_site.jobs.broker import broker
from inference_site.jobs.models import Kind, Status
from inference_site.jobs.values import Ended, Input, Stop, Update
from inference_site.registry.models import Replica
from workers.attempt import Attempt, AttemptOver
from workers.backlog import Backlog
from workers.claims import MAX_PASSES, Claims
from workers.database import Database
from workers.engine_host import EngineHost
from workers.media import AttemptMedia
from workers.prompts import Prompts, cache_salt
from workers.protocol import Abort, Add, Refused

logger = logging.getLogger(__name__)

FETCHING_THREADS = 8
PREPARING_THREADS = 2
ROW_BACKLOG_BYTES = 2**26
STORAGE_RETRY_SECONDS = 5


class MediaPools:
    """The way to the engine for requests with media."""

    def __init__(self, backlog: Backlog) -> None:
        self.fetching = ThreadPoolExecutor(FETCHING_THREADS, "fetching")
        self.preparing = ThreadPoolExecutor(PREPARING_THREADS, "preparing")
        self.backlog = backlog


class Tasks:
    def __init__(self, replica: Replica, info: ModelInfo, engine: EngineHost, database: Database) -> None:
        self.claims = Claims(replica, info.max_num_seqs)
        self.open = threading.Event()  # set unless suspects have the engine
        self._model_id = replica.model_id
        self.prompts = Prompts(replica, info)
        self._engine = engine
        self._database = database
        self._lock = threading.Lock()  # over `_in_engine`, and every change to an attempt
        self._in_engine: dict[str, Attempt] = {}
        self._busy_since = 0.0
        # By whether their requests are patient.
        self._media_pools = {False: MediaPools(Backlog()), True: MediaPools(Backlog(ROW_BACKLOG_BYTES))}

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has had work and said nothing."""
        return time.monotonic() - max(self._busy_since, self._engine.heard_at) if self._in_engine else 0

    def generate(self, request_id: str, passes: int = 0) -> None:
        self.open.wait()
        if not self.claims.accepting or self._database.run(self.claims.should_pass_on, passes):
            if passes < MAX_PASSES:
                broker().enqueue(request_id, self._model_id, passes + 1)
            return
        attempt = self._database.run(self.claims.take, request_id)
        while attempt:
            self.answer(attempt)
            attempt = self._database.run(self.claims.take_passed_over) if attempt.row.has_media else None

    def answer(self, attempt: Attempt) -> None:
        self._try(self._start, attempt)
        attempt.ended.wait()
        self._withdraw(attempt)
        if not self._database.run(self.claims.commit, attempt) or attempt.patient:
            return
        row = attempt.row
        if attempt.status != Status.QUEUED:
            if row.listener:
                broker().tell_listener(row.listener, [Ended(row.id)])
            tokens = sum(len(choice.token_ids) for choice in row.output or ())
            logger.info("%s %s: %d tokens in, %d out", row.id, attempt.status, row.prompt_tokens, tokens)
        else:
            broker().enqueue(row.id, self._model_id)

    def on_step(self, deltas: list[Delta]) -> None:
        updates = defaultdict(list)
        with self._lock:
            for delta in deltas:
                attempt = self._in_engine.get(delta.request_id)
                if attempt and attempt.row.has_media:
                    self._media_pools[attempt.patient].backlog.leave(attempt)
                if attempt and not attempt.ended.is_set() and (piece := attempt.take(delta)):
                    row = attempt.row
                    if row.stream and row.listener:
                        updates[row.listener].append(Update(row.id, row.attempt, row.prompt_tokens, piece))
        for listener, messages in updates.items():
            broker().tell_listener(listener, messages)

    def on_refused(self, refusal: Refused) -> None:
        if attempt := self._in_engine.get(refusal.request_id):
            self._end(attempt, Status.FAILED, Failure(400, refusal.code, refusal.message, refusal.param))

    def stop(self, which: Stop) -> None:
        """If the attempt has lost its claim, its commit will change nothing, so this too ends as a cancel."""
        if attempt := self.claims.held.get(which):
            self._end(attempt, Status.CANCELLED)

    def hand_back(self, failure: Failure | None = None) -> None:
        """End every attempt, keeping what it has generated for the next. With `failure`, single requests fail."""
        for attempt in list(self.claims.held.values()):
            if failure and not attempt.patient:
                self._end(attempt, Status.FAILED, failure)
            else:
                self._end(attempt, Status.QUEUED)

    def on_engine_death(self) -> None:
        with self._lock:
            self.claims.accepting = False
            present = set(self._in_engine.values())
            for attempt in present:
                if not attempt.ended.is_set():
                    attempt.died_with = len(present)
                    attempt.end(Status.QUEUED)

    def _try(self, stage: Callable[..., None], attempt: Attempt, *args: Any) -> None:
        """Run a stage on the way to the engine. Whatever stops it ends the attempt."""
        try:
            attempt.go_on()
            stage(attempt, *args)
        except AttemptOver:
            self._end(attempt, Status.CANCELLED)
        except InvalidRequest as error:
            self._end(attempt, Status.FAILED, Failure.of(error))
        except ApiError as error:
            if error.failure == NO_STORAGE and attempt.row.background:  # no one is kept waiting, so it can wait
                attempt.ended.wait(STORAGE_RETRY_SECONDS)
                self._end(attempt, Status.QUEUED)
            else:
                self._end(attempt, Status.FAILED, error.failure)
        except Exception:
            logger.exception("%s couldn't be started.", attempt.row.id)
            self._end(attempt, Status.FAILED, INTERNAL)

    def _start(self, attempt: Attempt) -> None:
        row = attempt.row
        order = parse(row.body, chat=row.kind == Kind.CHAT)
        if not order.media:
            self._send(attempt, self._accept(attempt, order, self.prompts.inputs(row, order)))
            return
        self.prompts.check_media(row, order)
        media = AttemptMedia(attempt, order.media, self._database)
        pools = self._media_pools[attempt.patient]
        pool, stage = (pools.preparing, self._prepare) if media.complete else (pools.fetching, self._fetch)
        pool.submit(self._try, stage, attempt, order, media)

    def _fetch(self, attempt: Attempt, order: Order, media: AttemptMedia) -> None:
        media.fetch()
        self._media_pools[attempt.patient].preparing.submit(self._try, self._prepare, attempt, order, media)

    def _prepare(self, attempt: Attempt, order: Order, media: AttemptMedia) -> None:
        """Keeps its thread until the engine has the pixels, so the worker holds those of only so many requests."""
        commands = self._accept(attempt, order, self.prompts.inputs(attempt.row, order, media.read))
        self._media_pools[attempt.patient].backlog.enter(attempt, sum(map(len, commands.values())))
        wait(self._send(attempt, commands))

    def _accept(self, attempt: Attempt, order: Order, inputs: list[Input]) -> dict[str, bytes]:
        """Record the inputs, and return the commands that give them to the engine, by request id."""
        row = attempt.row
        if not self._database.run(row.accept, inputs, self.prompts.checkpoint):
            raise AttemptOver
        if row.stream and row.listener:
            broker().tell_listener(row.listener, [Update(row.id, row.attempt, row.prompt_tokens)])
        with self._lock:
            attempt.go_on()
            requests = attempt.begin(inputs, cache_salt(row, order))
        return {request.id: msgpack.encode(Add(request)) for request in requests}

    def _send(self, attempt: Attempt, commands: dict[str, bytes]) -> list[Future[None]]:
        with self._lock:
            attempt.go_on()
            if not self._in_engine:
                self._busy_since = time.monotonic()
            self._in_engine |= dict.fromkeys(commands, attempt)
            return [self._engine.send_encoded(command) for command in commands.values()]

    def _end(self, attempt: Attempt, status: Status, error: Failure | None = None) -> None:
        with self._lock:
            attempt.end(status, error)

    def _withdraw(self, attempt: Attempt) -> None:
        with self._lock:
            for request_id in attempt.first_choice:
                if self._in_engine.pop(request_id, None) and attempt.status != Status.COMPLETED:
                    self._engine.send(Abort(request_id))
        self._media_pools[attempt.patient].backlog.leave(attempt)
