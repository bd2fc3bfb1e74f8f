"""Runs a periodic task on a thread of its own. A run that fails is logged, and the task goes on."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django import db

logger = logging.getLogger(__name__)

RETRY_SECONDS = 2


@contextmanager
def periodic_task(name: str, task: Callable[[], bool | None], seconds: float) -> Iterator[None]:
    """Calls `task` in the background, `seconds` apart, for as long as the context lasts.

    A run that returns True has more to do, and is followed by the next at once.
    """
    stopped = threading.Event()

    def run() -> None:
        pause = seconds
        while not stopped.wait(pause):
            pause = max(seconds, RETRY_SECONDS)
            try:
                db.close_old_connections()
                pause = 0 if task() else seconds
            except db.Error as error:
                logger.warning("The %s can't use the database: %s", name, error)
            except Exception:
                logger.exception("The %s failed, and will try again.", name)

    threading.Thread(target=run, name=name, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
