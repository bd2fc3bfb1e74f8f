"""Separates a SQLite commit from the wait for the disk, so that other work can go on between them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.db import OperationalError, connection

from inference_site.common.disk import sync
from inference_site.db.maintenance import sqlite_file, wal_of


def sync_commits(database: Path) -> None:
    """Waits until every commit so far is on the disk. Raises `OSError`.

    A commit is in the WAL, or else a checkpoint has moved it to the database's file and synced that.
    """
    with suppress(FileNotFoundError):
        sync(wal_of(database))


@contextmanager
def deferred_sync() -> Iterator[None]:
    """Lets the block's commits return at once, and waits for the disk when the block ends without an error.

    Other connections see those commits before they are on the disk. On PostgreSQL it changes nothing.
    """
    if connection.in_atomic_block or (file := sqlite_file()) is None:
        yield
        return
    _set_synchronous("NORMAL")
    try:
        yield
    finally:
        _set_synchronous("FULL")
    try:
        sync_commits(file)
    except OSError as error:
        raise OperationalError(error.strerror) from error


def _set_synchronous(level: str) -> None:
    connection.ensure_connection()
    with connection.wrap_database_errors:
        connection.connection.execute(f"PRAGMA synchronous={level}")
