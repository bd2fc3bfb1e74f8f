"""Quick calls that need a model's files and not its engine. They have a list of their own, which no generation is in.

Nothing about them is stored. Any of the model's workers takes one, and a lost one is a 503 that is safe to repeat.
"""

import asyncio
import secrets
from contextlib import suppress
from typing import Any, Literal

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from inference_site.common.errors import ApiError, Failure
from inference_site.common.redis_url import REDIS_TIMEOUT_SECONDS, client_options
from inference_site.jobs.broker import broker

WAIT_SECONDS = 20
MAX_WAITING = 128  # in one web process, where each holds a connection
MAX_WAITING_BYTES = 2**26
BUSY = Failure(429, "queue_full", "Too many calls are already waiting for a tokenizer. Try again shortly.")
UNANSWERED = Failure(503, "model_unavailable", "No worker of this model answered. Try again shortly.", "model")

Topic = Literal["tokenize", "detokenize"]


class Question(msgspec.Struct, frozen=True):
    id: str
    topic: Topic
    body: bytes  # as it was sent


class Answer(msgspec.Struct, frozen=True):
    content: bytes = b""  # JSON
    failure: Failure | None = None


class Asker:
    """A web process's side. It belongs to the event loop."""

    def __init__(self) -> None:
        options = client_options(WAIT_SECONDS + REDIS_TIMEOUT_SECONDS)
        self._redis: Any = Redis(**options, max_connections=MAX_WAITING)
        self._waiting: dict[str, int] = {}  # the size of each

    async def ask(self, model_id: int, topic: Topic, body: bytes) -> bytes:
        if len(self._waiting) >= MAX_WAITING or sum(self._waiting.values()) > MAX_WAITING_BYTES:
            raise ApiError(BUSY)
        question, queue = Question(secrets.token_hex(12), topic, body), _queue(model_id)
        message, found = msgspec.msgpack.encode(question), None
        self._waiting[question.id] = len(message)
        try:
            with suppress(RedisError, OSError):
                await self._redis.pipeline(False).rpush(queue, message).expire(queue, WAIT_SECONDS).execute()
                found = await self._redis.blpop([_slot(question.id)], WAIT_SECONDS)
        finally:
            if found is None:
                with suppress(RedisError, OSError):
                    await asyncio.wait_for(self._redis.lrem(queue, 1, message), REDIS_TIMEOUT_SECONDS)
            del self._waiting[question.id]
        answer = msgspec.msgpack.decode(found[1], type=Answer) if found else Answer(failure=UNANSWERED)
        if answer.failure:
            raise ApiError(answer.failure)
        return answer.content


def next_question(model_id: int) -> Question | None:
    """Waits a little. Raises `RedisError`."""
    found: Any = broker().redis.blpop([_queue(model_id)], REDIS_TIMEOUT_SECONDS - 1)
    return msgspec.msgpack.decode(found[1], type=Question) if found else None


def send_answer(question: Question, answer: Answer) -> None:
    """Raises `RedisError`."""
    slot = _slot(question.id)
    with broker().redis.pipeline() as pipeline:
        pipeline.rpush(slot, msgspec.msgpack.encode(answer))
        pipeline.expire(slot, WAIT_SECONDS)
        pipeline.execute()


def _queue(model_id: int) -> str:
    return f"questions:{model_id}"


def _slot(question_id: str) -> str:
    return f"answer:{question_id}"
