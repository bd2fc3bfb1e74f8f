"""The task that answers a request: claim the row, build the prompts, hand them to the engine, wait, commit.

Tasks wait in threads of their own and share the engine's one running batch. Tokens never wake them: the thread that
reads the engine passes each step on as one message for each web process.

A request with media is started by two small pools instead, one that fetches and one that prepares pixels. Its task
only waits, so a cancel ends it at once, and a text request meets neither pool.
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
from inference_site.errors import INTERNAL, ApiError, Failure
from inference_site.jobs.broker import broker
from inference_site.jobs.models import Kind, Request, Status
from inference_site.jobs.values import Ended, Input, Stop, Update
from inference_site.registry.models import Replica
from workers.attempt import Attempt, AttemptOver
from workers.backlog import Backlog
from workers.database import Database
from workers.engine_host import EngineHost
from workers.media import AttemptMedia
from workers.prompts import Prompts, cache_salt
from workers.protocol import Abort, Add, Refused

logger = logging.getLogger(__name__)

RESERVE = 16  # requests held beyond what the engine runs, so that one is always at hand when another ends
TEXT_PLACES = 8  # of those, the ones that no request with media takes
FETCHING_THREADS = 8
PREPARING_THREADS = 2


class Tasks:
    def __init__(self, replica: Replica, info: ModelInfo, engine: EngineHost, database: Database) -> None:
        self.accepting = True
        self.window = info.max_num_seqs + RESERVE
        self._replica = replica
        self._prompts = Prompts(replica, info)
        self._engine = engine
        self._database = database
        self._lock = threading.Lock()  # over the two tables, and every change to an attempt in them
        self._claimed: dict[Stop, Attempt] = {}  # changed only on the database thread, in step with the rows
        self._in_engine: dict[str, Attempt] = {}
        self._busy_since = 0.0
        self._fetching = ThreadPoolExecutor(FETCHING_THREADS, "fetching")
        self._preparing = ThreadPoolExecutor(PREPARING_THREADS, "preparing")
        self._backlog = Backlog()
        self._passed_over = False  # whether requests with media may be waiting for a place; the database thread's

    @property
    def idle(self) -> bool:
        return not self._claimed

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has had work and said nothing."""
        return time.monotonic() - max(self._busy_since, self._engine.heard_at) if self._in_engine else 0

    def generate(self, request_id: str) -> None:
        attempt = self._database.run(self._claim, request_id)
        while attempt:
            self._answer(attempt)
            attempt = self._database.run(self._claim_passed_over) if attempt.row.has_media else None

    def on_step(self, deltas: list[Delta]) -> None:
        updates = defaultdict(list)
        with self._lock:
            for delta in deltas:
                attempt = self._in_engine.get(delta.request_id)
                if attempt and attempt.row.has_media:
                    self._backlog.leave(attempt)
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
        if attempt := self._claimed.get(which):
            self._end(attempt, Status.CANCELLED)

    def fail_all(self, failure: Failure) -> None:
        for attempt in list(self._claimed.values()):
            self._end(attempt, Status.FAILED, failure)

    def reconcile(self) -> None:
        """Make the attempts and the rows agree, in case a message or a reply was lost. On the database thread."""
        ours = Request.objects.running().filter(replica=self._replica)
        rows = ours.values_list("id", "attempt", "cancel_requested")
        cancelled = {Stop(request_id, attempt): asked for request_id, attempt, asked in rows}
        for which in self._claimed:
            if cancelled.get(which, True):
                self.stop(which)
        for which in cancelled.keys() - self._claimed.keys():
            ours.filter(pk=which.request_id).requeue()

    def _claim(self, request_id: str) -> Attempt | None:
        if not self.accepting:
            return None
        full = sum(attempt.row.has_media for attempt in self._claimed.values()) >= self.window - TEXT_PLACES
        if (row := Request.claim(request_id, self._replica, text_only=full)) is None:
            if full and Request.objects.filter(pk=request_id, has_media=True).pass_over():
                self._passed_over = True
            return None
        attempt = self._claimed[Stop(row.id, row.attempt)] = Attempt(row)
        return attempt

    def _claim_passed_over(self) -> Attempt | None:
        """The place that a request with media leaves goes to the oldest that found none."""
        if not self._passed_over:
            return None
        waiting = Request.objects.claimable(self._replica).filter(has_media=True)
        oldest = waiting.order_by("created_at").values_list("pk", flat=True).first()
        self._passed_over = oldest is not None
        return self._claim(oldest) if oldest else None

    def _answer(self, attempt: Attempt) -> None:
        self._try(self._start, attempt)
        attempt.ended.wait()
        self._withdraw(attempt)
        if self._database.run(self._commit, attempt):
            row = attempt.row
            if row.listener:
                broker().tell_listener(row.listener, [Ended(row.id)])
            tokens = sum(len(choice.token_ids) for choice in row.output or ())
            logger.info("%s %s: %d tokens in, %d out", row.id, attempt.status, row.prompt_tokens, tokens)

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
            self._end(attempt, Status.FAILED, error.failure)
        except Exception:
            logger.exception("%s couldn't be started.", attempt.row.id)
            self._end(attempt, Status.FAILED, INTERNAL)

    def _start(self, attempt: Attempt) -> None:
        row = attempt.row
        order = parse(row.body, chat=row.kind == Kind.CHAT)
        if not order.media:
            self._send(attempt, self._accept(attempt, order, self._prompts.inputs(row, order)))
            return
        self._prompts.check_media(row, order)
        media = AttemptMedia(attempt, order.media, self._database)
        pool, stage = (self._preparing, self._prepare) if media.complete else (self._fetching, self._fetch)
        pool.submit(self._try, stage, attempt, order, media)

    def _fetch(self, attempt: Attempt, order: Order, media: AttemptMedia) -> None:
        media.fetch()
        self._preparing.submit(self._try, self._prepare, attempt, order, media)

    def _prepare(self, attempt: Attempt, order: Order, media: AttemptMedia) -> None:
        """Keeps its thread until the engine has the pixels, so the worker holds those of only so many requests."""
        commands = self._accept(attempt, order, self._prompts.inputs(attempt.row, order, media.read))
        self._backlog.enter(attempt, sum(map(len, commands.values())))
        wait(self._send(attempt, commands))

    def _accept(self, attempt: Attempt, order: Order, inputs: list[Input]) -> dict[str, bytes]:
        """Record the inputs, and return the commands that give them to the engine, by request id."""
        row = attempt.row
        if not self._database.run(row.accept, inputs, self._prompts.checkpoint):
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
        self._backlog.leave(attempt)

    def _commit(self, attempt: Attempt) -> bool:
        committed = attempt.row.finish(attempt.status, attempt.error)
        del self._claimed[Stop(attempt.row.id, attempt.row.attempt)]
        return committed
