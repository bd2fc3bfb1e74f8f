"""A worker's one database connection, with which its many task threads take turns.

A turn is one try at one call. The waiting, for the next try and for the disk, is done between turns, so no call
holds up the others or the heartbeat. Each call is a transaction of its own, and those that end together share a sync.
The thread that made the `Database` sends the heartbeats, and its calls go before those that are waiting.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import ParamSpec, TypeVar

from django.db import DEFAULT_DB_ALIAS, InterfaceError, InternalError, OperationalError, connections

from inference_site.db.maintenance import drop_failed_writes, sqlite_file
from inference_site.db.syncing import sync_commits

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1
WARNING_SECONDS = 5
UNAVAILABLE = (OperationalError, InterfaceError, InternalError)  # the last is how a read-only server refuses

P = ParamSpec("P")
T = TypeVar("T")


class Database:
    """Runs a worker's queries one call at a time, and tries each again until the database takes it."""

    def __init__(self) -> None:
        self._shared = connections.create_connection(DEFAULT_DB_ALIAS)
        self._shared.inc_thread_sharing()
        self._turn = threading.Lock()
        self._beating = threading.current_thread()
        self._queue = threading.Lock()  # the others wait here, so a heartbeat has only one of them to wait for
        self._file = sqlite_file()
        self._connection: object = None  # the one that has been told to leave syncing to us
        self._writes = 0  # calls that have written to SQLite
        self._synced = 0  # how many of them are on the disk
        self._syncing = threading.Lock()
        self._next_warning = 0.0

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls the function in its turn, and returns once what it wrote is on the disk.

        It waits out a database that is down or full, since an answer that was computed shouldn't be lost.
        """
        result, write = self._persist(partial(function, *args, **kwargs))
        while write > self._synced:
            try:
                self._sync(write)
            except OSError as error:
                self._pause(error)
        return result

    def run_unsynced(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Does as `run` does without waiting for the disk, for a write that promises nothing to anyone."""
        return self._persist(partial(function, *args, **kwargs))[0]

    def _persist(self, call: Callable[[], T]) -> tuple[T, int]:
        queue = nullcontext() if threading.current_thread() is self._beating else self._queue
        while True:
            try:
                with queue, self._turn:
                    return self._try(call)
            except UNAVAILABLE as error:
                self._pause(error)

    def _try(self, call: Callable[[], T]) -> tuple[T, int]:
        """Returns the result, and the number of the call's write, or 0 if it has left nothing to sync."""
        connection, own = self._shared, connections[DEFAULT_DB_ALIAS]
        connections[DEFAULT_DB_ALIAS] = connection
        try:
            if self._file is None:
                return call(), 0
            connection.ensure_connection()
            if (sqlite := connection.connection) is not self._connection:
                with connection.wrap_database_errors:
                    sqlite.execute("PRAGMA synchronous=NORMAL")
                self._connection = sqlite
            before, result = sqlite.total_changes, call()
            if connection.connection is sqlite and sqlite.total_changes == before:
                return result, 0
            self._writes += 1
            return result, self._writes
        except UNAVAILABLE:
            connection.close()
            if self._file:
                drop_failed_writes(self._file)
            raise
        finally:
            connections[DEFAULT_DB_ALIAS] = own

    def _sync(self, write: int) -> None:
        """Syncs the WAL, unless this write is on the disk already."""
        assert self._file
        with self._syncing:
            if write > self._synced:
                writes = self._writes
                sync_commits(self._file)
                self._synced = writes

    def _pause(self, error: Exception) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + WARNING_SECONDS
            logger.warning("A worker is waiting for the database: %s", error)
        time.sleep(RETRY_SECONDS)
