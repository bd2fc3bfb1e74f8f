"""Messages on their way to Redis. One thread sends them, in order, so that no other thread ever waits for Redis."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import groupby
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

MAX_BYTES = 2**26
WARNING_SECONDS = 30  # between two

T = TypeVar("T")


class Outbox(Generic[T]):
    """A bounded queue whose thread gives `send` each run of waiting messages of one type.

    Those that it fails on are dropped, as are those that come while `MAX_BYTES` are waiting.
    """

    def __init__(self, send: Callable[[list[T]], None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._waiting: list[T] = []
        self._bytes = 0  # of those, and of the ones that are being sent
        self._next_warning = 0.0
        threading.Thread(target=self._run, name="outbox", daemon=True).start()

    def put(self, message: T, size: int) -> None:
        with self._changed:
            if self._bytes < MAX_BYTES:
                self._waiting.append(message)
                self._bytes += size
                self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Waits until every message has been sent or dropped, for at most that long."""
        with self._changed:
            self._changed.wait_for(lambda: not self._bytes, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                messages, size, self._waiting = self._waiting, self._bytes, []
            for _, run in groupby(messages, type):
                self._try(list(run))
            with self._changed:
                self._bytes -= size
                self._changed.notify_all()

    def _try(self, messages: list[T]) -> None:
        try:
            self._send(messages)
        except Exception as error:
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + WARNING_SECONDS
                logger.warning("Redis isn't taking messages, so requests will be slower: %s", error)
