"""Receives a worker's messages from Redis: requests from its model's Celery queue, and those about its attempts."""

import logging
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from celery.worker import WorkController
from celery.worker.consumer import Consumer as CeleryConsumer
from kombu.transport.virtual import QoS
from msgspec import msgpack

from inference_site.common.celery import GENERATE
from inference_site.jobs.messaging.broker import RECONNECT_SECONDS, broker, queue_name, replica_channel
from inference_site.jobs.values import AttemptId, Follow

logger = logging.getLogger(__name__)

LATE_IMPORTS = (
    *("celery.app.amqp", "celery.app.builtins", "celery.app.control", "celery.app.events", "celery.backends.base"),
    *("celery.concurrency.thread", "celery.loaders.app", "celery.worker.strategy", "kombu.transport.redis"),
)


class _Reconnecting(CeleryConsumer):
    def ensure_connected(self, connection: Any) -> Any:
        """Reconnects as soon as Redis is back. Celery's pauses grow to half a minute, and no setting shortens them."""
        while not broker().is_up():
            time.sleep(RECONNECT_SECONDS)
        return super().ensure_connected(connection)


def _untraced(task: Any, app: Any, consumer: Any) -> Callable[..., None]:
    """Returns a handler that runs the task on Celery's pool, and then acknowledges its message.

    It replaces Celery's default strategy, which spends most of its time on results, retries and events. We use none.
    """

    def run(request_id: str, passes: int) -> None:
        try:
            task.run(request_id, passes)
        except Exception:
            logger.exception("The task of %s failed.", request_id)

    def handle(message: Any, body: Any, acknowledge: Callable[..., None], *_: Any) -> None:
        arguments, _kwargs, _workflow = message.decode()
        consumer.pool.apply_async(run, arguments, callback=lambda _: acknowledge(logger, consumer.connection_errors))

    return handle


class Consumer:
    """Takes at most `concurrency` requests at once, each on a thread of Celery's pool."""

    def __init__(self, model_id: int, concurrency: int, generate: Callable[[str, int], None]) -> None:
        QoS.restore_at_shutdown = False  # putting messages back into a Redis that has died would end the worker
        app = broker().celery

        @app.task(name=GENERATE, shared=False, lazy=False, Strategy=staticmethod(_untraced))
        def task(request_id: str, passes: int) -> None:
            generate(request_id, passes)

        self.ready = threading.Event()
        self._queue = queue_name(model_id)
        self._controller = app.WorkController(
            pool_cls="threads",
            consumer_cls=_Reconnecting,
            concurrency=concurrency,
            queues=[self._queue],
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
            ready_callback=lambda _: self.ready.set(),
        )

    def run(self) -> None:
        self._controller.start()

    def stop_taking(self) -> None:
        consumer = self._controller.consumer
        consumer.call_soon(consumer.cancel_task_queue, self._queue)


def listen(replica_id: int, handle: Callable[[AttemptId | Follow], None]) -> None:
    """Calls `handle` with each message on the replica's channel, for ever."""
    broker().listen(replica_channel(replica_id), lambda data: handle(msgpack.decode(data, type=AttemptId | Follow)))


def preload() -> None:
    """Imports what Celery would only as a consumer starts, for a process from which workers are forked."""
    for name in (*CeleryConsumer.Blueprint.default_steps, *WorkController.Blueprint.default_steps, *LATE_IMPORTS):
        import_module(name.partition(":")[0])
