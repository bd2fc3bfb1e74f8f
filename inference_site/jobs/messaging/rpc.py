"""Remote procedure calls from a web process to any worker of a model, for work that needs only its tokenizer.

They have a Redis list of their own, so they never wait behind a generation. Nothing about them is stored, and a lost
one is a 503 that is safe to repeat.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from inference_site.common.errors import ApiError, Failure
from inference_site.common.redis_url import REDIS_TIMEOUT_SECONDS, client_options
from inference_site.jobs.messaging.broker import broker
from inference_site.jobs.spec import Source

WAIT_SECONDS = 20
MAX_WAITING = 128  # in one web process, where each holds a connection
MAX_WAITING_BYTES = 2**26
BUSY = Failure(429, "queue_full", "Too many calls are already waiting for a tokenizer. Try again shortly.")
UNANSWERED = Failure(503, "model_unavailable", "No worker of this model answered. Try again shortly.", "model")


class Tokenize(msgspec.Struct, frozen=True, tag=True):
    """Asks for the token ids of text or of a chat."""

    source: Source
    return_token_strs: bool


class Detokenize(msgspec.Struct, frozen=True, tag=True):
    """Asks for the text of token ids."""

    tokens: list[int]


class DescribeTokenizer(msgspec.Struct, frozen=True, tag=True):
    """Asks for the tokenizer's configuration."""


Call = Tokenize | Detokenize | DescribeTokenizer


class TokenizerInfo(msgspec.Struct):
    """The fields of the model's tokenizer_config.json, with the chat template that is in use."""

    tokenizer_class: str
    chat_template: str | None


class TokenizeResponse(msgspec.Struct, forbid_unknown_fields=True):
    """A prompt's token ids, and their spellings if those were asked for."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeResponse(msgspec.Struct, forbid_unknown_fields=True):
    """The text that the token ids spell."""

    prompt: str


class RpcRequest(msgspec.Struct, frozen=True):
    """A call, with the id under which its reply is awaited."""

    id: str
    call: Call


class RpcReply(msgspec.Struct, frozen=True):
    """A call's response, or why it failed."""

    content: bytes = b""  # the response's JSON, which the web process passes on unparsed
    failure: Failure | None = None


class RpcClient:
    """A web process's side of the calls. It belongs to the event loop."""

    def __init__(self) -> None:
        options = client_options(WAIT_SECONDS + REDIS_TIMEOUT_SECONDS)
        self._redis: Any = Redis(**options, max_connections=MAX_WAITING)
        self._waiting: dict[str, int] = {}  # the size of each

    async def call(self, model_id: int, call: Call) -> bytes:
        """Returns the response as JSON. Raises `ApiError`."""
        if len(self._waiting) >= MAX_WAITING or sum(self._waiting.values()) > MAX_WAITING_BYTES:
            raise ApiError(BUSY)
        request, queue = RpcRequest(secrets.token_hex(12), call), _queue(model_id)
        message, found = msgspec.json.encode(request), None  # MessagePack can't hold a client's very large integers
        self._waiting[request.id] = len(message)
        try:
            with suppress(RedisError, OSError):
                await self._redis.pipeline(False).rpush(queue, message).expire(queue, WAIT_SECONDS).execute()
                found = await self._redis.blpop([_reply_key(request)], WAIT_SECONDS)
        finally:
            if found is None:
                with suppress(RedisError, OSError):
                    await asyncio.wait_for(self._redis.lrem(queue, 1, message), REDIS_TIMEOUT_SECONDS)
            del self._waiting[request.id]
        reply = msgspec.msgpack.decode(found[1], type=RpcReply) if found else RpcReply(failure=UNANSWERED)
        if reply.failure:
            raise ApiError(reply.failure)
        return reply.content


def serve_one(model_id: int, handle: Callable[[Call], RpcReply]) -> None:
    """Waits a few seconds for a call, and sends its reply if one came. Raises `RedisError`."""
    redis: Any = broker().redis
    if found := redis.blpop([_queue(model_id)], REDIS_TIMEOUT_SECONDS - 1):
        request = msgspec.json.decode(found[1], type=RpcRequest)
        key, reply = _reply_key(request), msgspec.msgpack.encode(handle(request.call))
        redis.pipeline().rpush(key, reply).expire(key, WAIT_SECONDS).execute()


def _queue(model_id: int) -> str:
    return f"rpc:{model_id}"


def _reply_key(request: RpcRequest) -> str:
    return f"rpc-reply:{request.id}"
