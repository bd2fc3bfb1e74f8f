"""Django's SQLite backend, which also refuses a large write that the disk has no room to complete.

A row that fits in the WAL, but not a second time in the database's file, would stop every checkpoint and leave the disk
full. Then nothing could be written, not even the row's deletion.
"""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from django.db import OperationalError
from django.db.backends.sqlite3 import base

from inference_site.common.disk import check_room
from inference_site.db.maintenance import wal_of

SMALL = 256  # characters: ids, names and dates, which are always let through
COPIES = 6  # an UPDATE holds the old row and the new, in the file and in the WAL, and a row grows as it is answered


class DatabaseWrapper(base.DatabaseWrapper):
    """A SQLite connection that checks the disk's free space before each large INSERT or UPDATE."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.execute_wrappers.append(self._execute_if_there_is_room)

    def _execute_if_there_is_room(
        self, execute: Callable[..., Any], sql: str, params: Any, many: bool, *rest: Any
    ) -> Any:
        if params and not many and sql.startswith(("INSERT", "UPDATE")):
            sizes = (len(value) for value in params if isinstance(value, str | bytes | memoryview))
            if size := sum(size for size in sizes if size > SMALL):
                try:
                    _check_room(str(self.settings_dict["NAME"]), COPIES * size)
                except OSError as error:
                    raise OperationalError(error.strerror) from error
        return execute(sql, params, many, *rest)


def _check_room(database: str, size: int) -> None:
    folder, wal = _locate(database)
    try:
        check_room(folder, size)
    except OSError:  # only then is the WAL's size worth a system call
        check_room(folder, size, reusable=wal.stat().st_size if wal.exists() else 0)


@lru_cache(1)
def _locate(database: str) -> tuple[Path, Path]:
    """Returns the folder that really holds the database, and its WAL."""
    wal = wal_of(Path(database).resolve())
    return wal.parent, wal
