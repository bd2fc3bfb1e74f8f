"""Everything that is sent through Redis. Any message may be lost: the rows say what is true, and messages hurry it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import msgspec
from django.conf import settings
from kombu.exceptions import OperationalError
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from inference_site.celery import GENERATE, REDIS_TIMEOUT_SECONDS, make_celery
from inference_site.jobs.values import Ended, Stop, Update

logger = logging.getLogger(__name__)


def queue_name(model_id: int) -> str:
    return f"model:{model_id}"


def listener_channel(listener: str) -> str:
    return f"web:{listener}"


def replica_channel(replica_id: int) -> str:
    return f"replica:{replica_id}"


class Broker:
    def __init__(self) -> None:
        self.celery = make_celery()
        self.redis = Redis.from_url(
            settings.REDIS_URL,
            socket_timeout=REDIS_TIMEOUT_SECONDS,
            socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            max_connections=2048,  # one for each of a worker's threads, should they all finish together
            protocol=2,
        )

    def is_up(self) -> bool:
        with suppress(RedisError):
            return bool(self.redis.ping())
        return False

    def enqueue(self, request_id: str, model_id: int, passes: int = 0) -> None:
        """`passes` counts the workers that have passed it on to a freer one."""
        try:
            queue = queue_name(model_id)
            self.celery.send_task(GENERATE, [request_id, passes], task_id=request_id, queue=queue, ignore_result=True)
        except (OperationalError, RedisError) as error:
            logger.warning("%s will be queued when Redis is back: %s", request_id, error)

    def enqueued(self, model_id: int) -> set[str]:
        """The ids in a model's queue. Raises `RedisError`."""
        messages = self.redis.lrange(queue_name(model_id), 0, -1)
        return {msgspec.json.decode(message)["headers"]["id"] for message in messages}

    def tell_listener(self, listener: str, messages: Sequence[Update | Ended]) -> None:
        self._publish(listener_channel(listener), messages)

    def tell_replica(self, replica_id: int, message: Stop) -> None:
        self._publish(replica_channel(replica_id), message)

    def _publish(self, channel: str, message: object) -> None:
        with suppress(RedisError):
            self.redis.publish(channel, msgspec.msgpack.encode(message))


@cache
def broker() -> Broker:
    """The process's one set of connections."""
    return Broker()
