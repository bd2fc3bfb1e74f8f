"""Serves a model's RPCs, on a thread that no generation ever holds."""

import logging
import time
from collections.abc import Callable
from functools import partial

import msgspec
from redis import RedisError

from engine.types import InvalidRequest
from inference_site.common.errors import INTERNAL, Failure
from inference_site.jobs.messaging.broker import RECONNECT_SECONDS
from inference_site.jobs.messaging.rpc import Call, RpcReply, serve_one
from workers.replica.inputs.prompts import Prompts

logger = logging.getLogger(__name__)


def serve_rpcs(model_id: int, prompts: Prompts, on_use: Callable[[], None]) -> None:
    """Replies to the model's RPCs for ever, and reconnects whenever Redis fails."""
    while True:
        try:
            serve_one(model_id, partial(_handle, prompts, on_use))
        except RedisError:
            time.sleep(RECONNECT_SECONDS)


def _handle(prompts: Prompts, on_use: Callable[[], None], call: Call) -> RpcReply:
    on_use()
    try:
        return RpcReply(msgspec.json.encode(prompts.answer(call)))
    except InvalidRequest as error:
        return RpcReply(failure=Failure.of(error))
    except Exception:
        logger.exception("An RPC failed.")
        return RpcReply(failure=INTERNAL)
