"""Gives the space of deleted SQLite rows back to the disk, which also erases their text.

PostgreSQL looks after its own files.
"""

import logging
import os
import sqlite3
import struct
import time
from contextlib import closing, suppress
from pathlib import Path

from django.db import connection

logger = logging.getLogger(__name__)

INCREMENTAL = 2  # as `PRAGMA auto_vacuum` answers
SPARE_PAGES = 256  # free pages that are kept, since the next writes would take them again
STEP_PAGES = 512  # given back in one transaction, which needs as much room in the WAL
SHRINK_SECONDS = 1
WAIT_SECONDS = 0.1  # for other connections to finish with the WAL; no one can write meanwhile
# From SQLite's file format. A frame of the WAL is one page, after a header.
WAL_HEADER = struct.Struct(">8xI4x8s8x")  # the page size, and the salt of the frames that count
FRAME_HEADER = struct.Struct(">4xI8s8x")  # a number that is 0 unless the frame ends a commit, and its salt


def sqlite_file() -> Path | None:
    """Returns the database's file, or None for PostgreSQL and for a database in memory."""
    if connection.vendor != "sqlite" or connection.is_in_memory_db():  # type: ignore[attr-defined]
        return None
    return Path(connection.settings_dict["NAME"]).resolve()


def wal_of(database: Path) -> Path:
    """Returns the path of a SQLite database's write-ahead log."""
    return database.with_name(f"{database.name}-wal")


def connect(database: Path, wait_seconds: float = 20) -> closing[sqlite3.Connection]:
    """Opens an existing SQLite file, on a connection that Django doesn't manage."""
    return closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", wait_seconds, isolation_level=None, uri=True))


def make_shrinkable() -> None:
    """Rewrites a database whose file can't shrink yet. That also drops any deleted text that it still held."""
    if (file := sqlite_file()) is None:
        return
    with connect(file) as database:
        if _pragma(database, "auto_vacuum") == INCREMENTAL:
            return
        if (megabytes := file.stat().st_size // 10**6) >= 100:
            logger.info("Rewriting the database (%d MB), once, so that it can give disk space back.", megabytes)
        try:
            database.executescript("PRAGMA auto_vacuum=INCREMENTAL; VACUUM")
        except sqlite3.OperationalError as error:
            logger.warning("The database can't shrink until it is rewritten, which the next start tries: %s", error)
        _empty_wal(database)


def shrink() -> None:
    """Empties the WAL, which holds old versions of rows, and cuts free pages off the file.

    What isn't done within `SHRINK_SECONDS` is left for the next call.
    """
    if (file := sqlite_file()) is None:
        return
    deadline = time.monotonic() + SHRINK_SECONDS
    try:
        with connect(file, WAIT_SECONDS) as database:
            database.executescript("PRAGMA secure_delete=ON; PRAGMA synchronous=NORMAL")
            while _empty_wal(database) and _has_pages_to_free(database) and time.monotonic() < deadline:
                database.executescript(f"PRAGMA incremental_vacuum({STEP_PAGES})")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            logger.warning("The database can't be shrunk: %s", error)
            drop_failed_writes(file)


def drop_failed_writes(file: Path) -> None:
    """Cuts the WAL off after its last commit, if no one is writing.

    A write that didn't fit leaves its pages there, and with them all the disk's free space. SQLite would drop them only
    after a checkpoint, which needs some of that space.
    """
    with suppress(sqlite3.OperationalError, OSError), connect(file, WAIT_SECONDS) as database:
        database.execute("BEGIN IMMEDIATE")  # keeps writers out until the connection is closed
        with wal_of(file).open("r+b", buffering=0) as wal:
            if (size := wal.seek(0, os.SEEK_END)) <= WAL_HEADER.size:
                return
            page_size, salt = WAL_HEADER.unpack(os.pread(wal.fileno(), WAL_HEADER.size, 0))
            frame_size, end = FRAME_HEADER.size + page_size, WAL_HEADER.size
            for start in reversed(range(WAL_HEADER.size, size - frame_size + 1, frame_size)):
                commit, frame_salt = FRAME_HEADER.unpack(os.pread(wal.fileno(), FRAME_HEADER.size, start))
                if commit and frame_salt == salt:
                    end = start + frame_size
                    break
            wal.truncate(end)


def _empty_wal(database: sqlite3.Connection) -> bool:
    """Checkpoints and truncates the WAL. Returns False if a reader, such as a backup, still needs it."""
    _pragma(database, "wal_checkpoint(PASSIVE)")  # does the copying while others can still write
    return not _pragma(database, "wal_checkpoint(TRUNCATE)")


def _has_pages_to_free(database: sqlite3.Connection) -> bool:
    return _pragma(database, "auto_vacuum") == INCREMENTAL and _pragma(database, "freelist_count") > SPARE_PAGES


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return database.execute(f"PRAGMA {name}").fetchall()[0][0]
