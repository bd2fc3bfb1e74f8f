"""A worker's one database thread, so that its many task threads share one connection."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from django.db import InterfaceError, OperationalError, connection

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1

P = ParamSpec("P")
T = TypeVar("T")


class Database:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "database")

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Waits out a database that is down or full, since an answer that was computed shouldn't be lost."""

        def persist() -> T:
            while True:
                try:
                    return function(*args, **kwargs)
                except (OperationalError, InterfaceError) as error:
                    logger.warning("A worker is waiting for the database: %s", error)
                    connection.close()
                    time.sleep(RETRY_SECONDS)

        return self._thread.submit(persist).result()
