"""The task that answers a request: claim the row, build the prompts, hand them to the engine, wait, commit.

Tasks wait in threads of their own and share the engine's one running batch. Tokens never wake them: the thread that
reads the engine passes each step on as one message for each web process.
"""

import logging
import threading
import time
from collections import defaultdict

from engine import InvalidRequest
from engine.info import ModelInfo
from engine.inputs.prompts import PromptBuilder
from engine.messages import Delta, Prompt
from inference_site.api.parsing import Conversation, Order, RawText, Source, parse
from inference_site.errors import INTERNAL, ApiError, Failure
from inference_site.jobs.broker import broker
from inference_site.jobs.models import Kind, Request, Status
from inference_site.jobs.values import Ended, Input, Stop, Update
from inference_site.registry.models import Replica
from workers.attempt import Attempt
from workers.database import Database
from workers.engine_host import EngineHost
from workers.protocol import Abort, Add, Refused

logger = logging.getLogger(__name__)

REPLACED = Failure(503, "model_replaced", "The model was replaced in the middle of this answer.", "model")


class Tasks:
    def __init__(self, replica: Replica, info: ModelInfo, engine: EngineHost, database: Database) -> None:
        self.accepting = True
        self._replica = replica
        self._info = info
        self._checkpoint = replica.config.model + (f"@{info.revision}" if info.revision else "")
        self._prompts = PromptBuilder(info, replica.config.chat_template)
        self._engine = engine
        self._database = database
        self._lock = threading.Lock()  # over the two tables, and every change to an attempt in them
        self._claimed: dict[Stop, Attempt] = {}  # changed only on the database thread, in step with the rows
        self._in_engine: dict[str, Attempt] = {}
        self._busy_since = 0.0

    @property
    def idle(self) -> bool:
        return not self._claimed

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has had work and said nothing."""
        return time.monotonic() - max(self._busy_since, self._engine.heard_at) if self._in_engine else 0

    def generate(self, request_id: str) -> None:
        if (attempt := self._database.run(self._claim, request_id)) is None:
            return
        try:
            self._start(attempt)
        except InvalidRequest as error:
            self._end(attempt, Status.FAILED, Failure.of(error))
        except ApiError as error:
            self._end(attempt, Status.FAILED, error.failure)
        except Exception:
            logger.exception("%s couldn't be started.", request_id)
            self._end(attempt, Status.FAILED, INTERNAL)
        attempt.ended.wait()
        self._withdraw(attempt)
        if self._database.run(self._commit, attempt):
            row = attempt.row
            if row.listener:
                broker().tell_listener(row.listener, [Ended(row.id)])
            tokens = sum(len(choice.token_ids) for choice in row.output or ())
            logger.info("%s %s: %d tokens in, %d out", row.id, attempt.status, row.prompt_tokens, tokens)

    def on_step(self, deltas: list[Delta]) -> None:
        updates = defaultdict(list)
        with self._lock:
            for delta in deltas:
                attempt = self._in_engine.get(delta.request_id)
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
        if not self.accepting or (row := Request.claim(request_id, self._replica)) is None:
            return None
        attempt = self._claimed[Stop(row.id, row.attempt)] = Attempt(row)
        return attempt

    def _start(self, attempt: Attempt) -> None:
        row = attempt.row
        order = parse(row.body, chat=row.kind == Kind.CHAT)
        if not self._database.run(row.accept, self._inputs(row, order), self._checkpoint):
            self._end(attempt, Status.CANCELLED)
            return
        if row.stream and row.listener:
            broker().tell_listener(row.listener, [Update(row.id, row.attempt, row.prompt_tokens)])
        with self._lock:
            if attempt.ended.is_set():
                return
            if not self._in_engine:
                self._busy_since = time.monotonic()
            for request in attempt.begin(cache_salt=f"{row.key_id}:{order.cache_salt}"):
                self._in_engine[request.id] = attempt
                self._engine.send(Add(request))

    def _inputs(self, row: Request, order: Order) -> list[Input]:
        if row.inputs and row.checkpoint == self._checkpoint:
            return row.inputs
        if any(choice.token_ids for choice in row.output or ()):
            raise ApiError(REPLACED)
        field = "messages" if row.kind == Kind.CHAT else "prompt"
        prompts = map(self._prompt, order.sources)
        return [Input(prompt, self._info.admit(prompt, order.params, field)) for prompt in prompts]

    def _prompt(self, source: Source) -> Prompt:
        match source:
            case Conversation(messages, add_generation_prompt, variables):
                return self._prompts.from_chat(
                    messages, add_generation_prompt=add_generation_prompt, chat_template_kwargs=variables
                )
            case RawText(text, add_special_tokens):
                return self._prompts.from_text(text, add_special_tokens=add_special_tokens)
            case _:
                return self._prompts.from_ids(source)

    def _end(self, attempt: Attempt, status: Status, error: Failure | None = None) -> None:
        with self._lock:
            attempt.end(status, error)

    def _withdraw(self, attempt: Attempt) -> None:
        with self._lock:
            for request_id in attempt.first_choice:
                if self._in_engine.pop(request_id, None) and attempt.status != Status.COMPLETED:
                    self._engine.send(Abort(request_id))

    def _commit(self, attempt: Attempt) -> bool:
        committed = attempt.row.finish(attempt.status, attempt.error)
        del self._claimed[Stop(attempt.row.id, attempt.row.attempt)]
        return committed
