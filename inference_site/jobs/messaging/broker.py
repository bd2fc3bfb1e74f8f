"""Sends messages through Redis. Any may be lost: the rows say what is true, and messages only make things quicker."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import msgspec
from redis import Redis, RedisError, exceptions

from inference_site.common.celery import GENERATE, make_celery
from inference_site.common.redis_url import REDIS_TIMEOUT_SECONDS, client_options
from inference_site.jobs.messaging.outbox import Outbox
from inference_site.jobs.values import AttemptId, Ended, Follow, Update

MESSAGE_BYTES = 256  # what one takes in the outbox, beside its payload
NOBODY = 0  # the id of no model and no replica, under which Redis is probed
NODES_CHANNEL = "nodes"
RECONNECT_SECONDS = 0.2
OTHER_KEYS = ("_kombu.binding.0", "rpc:0", "rpc-reply:0")  # one of each kind that an ACL must allow


class Task(NamedTuple):
    """A request's id, for its model's Celery queue."""

    queue: str
    request_id: str
    passes: int


class Publication(NamedTuple):
    """An encoded message for a Redis channel."""

    channel: str
    payload: bytes


def queue_name(model_id: int) -> str:
    return f"model:{model_id}"


def listener_channel(listener: str) -> str:
    return f"web:{listener}"


def replica_channel(replica_id: int) -> str:
    return f"replica:{replica_id}"


class Broker:
    """A process's connections to Redis.

    `enqueue` and the `tell` methods return at once and never raise. What they send leaves in order.
    """

    def __init__(self) -> None:
        self.celery = make_celery()
        self.redis = Redis(**client_options())
        self._producer = self.celery.amqp.Producer(self.celery.connection_for_write(), auto_declare=False)
        self._outbox: Outbox[Task | Publication] = Outbox(self._send)

    def is_up(self) -> bool:
        """Returns whether Redis's queues work."""
        with suppress(RedisError):
            self._probe_queues()
            return True
        return False

    def problem(self) -> str | None:
        """Returns why Redis can't do all that we need of it, or None. The text names no host, user or password."""
        try:
            self._probe_queues()
            self._probe_channels()
        except exceptions.OutOfMemoryError:
            return "Redis has reached its maxmemory, and refuses writes."
        except exceptions.ReadOnlyError:
            return "Redis is a read-only replica."
        except exceptions.NoPermissionError as error:
            what = next((word for word in ("channel", "command") if word in str(error)), "key")
            return f"Redis's ACL gives our user no permission for a {what} that we need."
        except exceptions.AuthenticationError:
            return "Redis refuses the user name or the password in REDIS_URL."
        except exceptions.TimeoutError:
            return f"Redis didn't answer within {REDIS_TIMEOUT_SECONDS} seconds."
        except exceptions.ResponseError as error:
            return f"Redis refuses a command: {error}"
        except RedisError:
            return "The service can't reach Redis."
        return None

    def enqueue(self, request_id: str, model_id: int, passes: int = 0) -> None:
        """Offers a request to its model's workers. `passes` counts those that have passed it on to a freer one."""
        self._outbox.put(Task(queue_name(model_id), request_id, passes), MESSAGE_BYTES)

    def tell_listener(self, listener: str, messages: Sequence[Update | Ended]) -> None:
        self._publish(listener_channel(listener), messages)

    def tell_replica(self, replica_id: int, message: AttemptId | Follow) -> None:
        self._publish(replica_channel(replica_id), message)

    def tell_nodes(self) -> None:
        """Has every node look at the database now, and not only at its next pass."""
        self._publish(NODES_CHANNEL, None)

    def listen(self, channel: str, handle: Callable[[bytes], None]) -> NoReturn:
        """Calls `handle` with each message on a channel, and reconnects whenever Redis fails."""
        while True:
            with suppress(RedisError), self.redis.pubsub(ignore_subscribe_messages=True) as subscription:
                subscription.subscribe(channel)
                while True:
                    if message := subscription.get_message(timeout=60):
                        handle(message["data"])
            time.sleep(RECONNECT_SECONDS)

    def flush(self, seconds: float = REDIS_TIMEOUT_SECONDS) -> None:
        """Waits for the messages that haven't left yet, as a process should before it exits."""
        self._outbox.flush(seconds)

    def _publish(self, channel: str, message: object) -> None:
        payload = msgspec.msgpack.encode(message)
        self._outbox.put(Publication(channel, payload), MESSAGE_BYTES + len(payload))

    def _send(self, messages: list[Any]) -> None:
        """Sends messages that are all of one type. Publications share a round trip."""
        if isinstance(messages[0], Task):
            for queue, pk, passes in messages:
                # The least that Celery's message protocol asks for. `send_task` takes twice as long.
                self._producer.publish([[pk, passes], {}, None], queue, headers={"task": GENERATE, "id": pk})
        elif len(messages) == 1:
            self.redis.publish(*messages[0])
        else:
            with self.redis.pipeline(transaction=False) as pipeline:
                for channel, payload in messages:
                    pipeline.publish(channel, payload)
                pipeline.execute()

    def _probe_queues(self) -> None:
        self.redis.lpush(queue := queue_name(NOBODY), "probe")
        self.redis.brpop([queue, *OTHER_KEYS], 1)

    def _probe_channels(self) -> None:
        channels = listener_channel(str(NOBODY)), replica_channel(NOBODY)
        for channel in channels:
            self.redis.publish(channel, "probe")
        with self.redis.pubsub() as subscription:
            subscription.subscribe(*channels)
            subscription.get_message(timeout=REDIS_TIMEOUT_SECONDS)


@cache
def broker() -> Broker:
    """Returns the process's one `Broker`."""
    return Broker()
