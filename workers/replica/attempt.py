"""One attempt at one request, from its claim until it ends, which it does once."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django.utils import timezone
from msgspec import structs

from engine.types import ALL_LOGPROBS, Delta, EngineRequest, InvalidRequest, Logprob, TokenLogprobs
from inference_site.common.errors import Failure
from inference_site.jobs.delivery.steps import step_of
from inference_site.jobs.models import QUARANTINE_AT, Request, Status
from inference_site.jobs.spec import as_sent
from inference_site.jobs.values import Candidate, ChoiceDelta, ChoiceOutput, Echo, EchoedPrompt, Input, Position, Times
from workers.ipc.messages import HOLD_SECONDS
from workers.replica.adapters import UNLOADABLE

QUARANTINE_SECONDS = 2 * HOLD_SECONDS  # well past what an engine may have generated and not yet reported
QUARANTINE_GROWTH, QUARANTINE_STEPS = 4, 3  # with each further death, for a fault that takes its time


class AttemptOver(Exception):
    """Raised when an attempt was cancelled, or lost its claim, before it reached the engine."""


class Attempt:
    """Makes a claimed request's engine requests, and gathers their deltas into its row's `output`."""

    def __init__(self, row: Request) -> None:
        self.row = row
        self.low_priority = row.batch_id is not None
        self.may_have_budget = True  # False if its claim has found that its key has none, which saves a query
        self.released = False  # from quarantine
        self.held_at_engine_death = 0  # how many attempts its engine held, if that died under it
        self.ended = threading.Event()
        self.status = Status.RUNNING
        self.error: Failure | None = None
        self.adapter_problem = ""  # why the engine couldn't load its adapter
        self.choice_offsets: dict[str, int] = {}  # for each of its engine requests, where its choices start
        self._echoes: dict[str, Echo] = {}  # for those of them that have one
        self._open = 0
        self._unheard: set[int] = set()  # the open choices that this attempt has added nothing to
        self._all_heard_at = float("inf")

    def raise_if_ended(self) -> None:
        """Raises `AttemptOver` if the attempt has ended."""
        if self.ended.is_set():
            raise AttemptOver

    def begin(self, inputs: Sequence[Input], cache_salt: str) -> list[EngineRequest]:
        """Returns one engine request for each prompt that has a choice left to finish."""
        row, requests = self.row, []
        n = inputs[0].params.n
        row.output = row.output or [ChoiceOutput() for _ in range(len(inputs) * n)]
        self._unheard = {index for index, choice in enumerate(row.output) if choice.finish_reason is None}
        self._open = len(self._unheard)
        sharing: dict[str, Any] = {"group": row.id, "low_priority": self.low_priority, "owner": str(row.owner)}
        sharing |= {"priority": row.priority, "lora": row.lora}
        for position, item in enumerate(inputs):
            choices = row.output[position * n : position * n + n]
            for choice in choices:
                choice.is_capped = item.is_capped
            resume = tuple(None if choice.finish_reason else tuple(choice.token_ids) for choice in choices)
            if any(ids is not None for ids in resume):
                request_id = f"{row.id}/{row.attempt}/{position}"
                self.choice_offsets[request_id] = position * n
                if item.echo:
                    self._echoes[request_id] = item.echo
                prompt = replace(item.prompt, text=None)
                requests.append(EngineRequest(request_id, prompt, item.params, cache_salt, resume, **sharing))
        return requests

    def add_delta(self, delta: Delta) -> ChoiceDelta | None:
        """Adds an engine's delta to the answer, and returns what may be streamed.

        The request's last delta may not be: the web process reads it from the committed row.
        """
        if delta.finish_reason == "error":
            self.end(Status.FAILED, self._failure(delta))
            return None
        index = self.choice_offsets[delta.request_id] + delta.index
        added = ChoiceOutput(
            list(delta.token_ids),
            delta.text,
            _positions(delta.logprobs),
            delta.finish_reason,
            delta.stop_reason,
            delta.cached_tokens,
            delta.reasoning,
            delta.reasoning_tokens,
            list(delta.calls),
            cacheable_tokens=delta.cacheable_tokens,
        )
        if delta.offset == 0 and (echo := self._echoes.get(delta.request_id)):
            added.echoed = _echoed_prompt(echo, delta.prompt_logprobs)
            if index == 0 or not self.row.spec.conversation:  # a chat gives these once, and not with each choice
                added.echoed = structs.replace(added.echoed, token_ids=echo.token_ids, prompt_text=echo.prompt_text)
        if self.row.spec.keeps_steps:
            added.steps = [step_of(added)]
        self.row.output[index].extend(added)
        self._record_times(added)
        self._open -= delta.finish_reason is not None
        if self._open == 0:
            self.end(Status.COMPLETED)
            return None
        if self.row.quarantined:
            self._consider_release(index)
        return ChoiceDelta(index, delta.offset, added)

    def end(self, status: Status, error: Failure | None = None) -> None:
        """Ends the attempt, unless it has ended. `Status.QUEUED` leaves the request for a later one to resume."""
        if self.ended.is_set():
            return
        self.status, self.error = status, error
        if status != Status.QUEUED:
            for choice in self.row.output or ():
                choice.finish_reason = choice.finish_reason or ("error" if error else "abort")
        self.ended.set()

    def _record_times(self, added: ChoiceOutput) -> None:
        row = self.row
        if row.first_token_at and not row.spec.records_times:
            return
        now = timezone.now()
        row.first_token_at = row.first_token_at or now
        if row.spec.records_times and len(row.output) == 1:
            times = row.output[0].times or Times(row.scheduled_at or row.started_at or now, None, now)
            first_content = times.first_content or (now if added.text or added.calls else None)
            row.output[0].times = Times(times.scheduled, first_content, now)

    def _failure(self, delta: Delta) -> Failure:
        if delta.error and delta.error_param == "lora_request":
            self.adapter_problem = delta.error
            return UNLOADABLE
        if delta.error and delta.error_param:
            return Failure.of(as_sent(InvalidRequest(delta.error, delta.error_param), self.row.spec.field_names))
        return Failure(500, "generation_failed", f"The engine failed: {delta.error}")

    def _consider_release(self, index: int) -> None:
        """Ends a quarantine once every choice is clearly past the point at which the engine died."""
        self._unheard.discard(index)
        if not self._unheard:
            self._all_heard_at = min(self._all_heard_at, now := time.monotonic())
            growth = QUARANTINE_GROWTH ** min(self.row.engine_deaths - QUARANTINE_AT, QUARANTINE_STEPS)
            if now - self._all_heard_at >= QUARANTINE_SECONDS * growth:
                self.released = True
                self.end(Status.QUEUED)


def _echoed_prompt(echo: Echo, scored: Sequence[TokenLogprobs]) -> EchoedPrompt:
    inline, apart = ([] if top is None else _positions(scored, top) for top in (echo.logprobs, echo.prompt_logprobs))
    return EchoedPrompt(echo.text, inline if echo.span is None else inline[echo.span.start : echo.span.stop], apart)


def _positions(scored: Sequence[TokenLogprobs], top: int = ALL_LOGPROBS) -> list[Position]:
    end = None if top == ALL_LOGPROBS else top
    return [Position(_candidate(one.chosen), tuple(map(_candidate, one.top[:end]))) for one in scored]


def _candidate(given: Logprob) -> Candidate:
    return Candidate(given.token_bytes, given.logprob, given.token_id, given.rank)
