"""A backup's manifest, and the checks that `backup` and `restore` share.

A backup is laid out as a data folder. Its manifest is written last, so a folder that has one is complete.
"""

import sqlite3
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
from django.core.management import CommandError
from msgspec import Meta, Struct

from inference_site.common.datadir import DATABASE, STORAGE
from inference_site.common.disk import sync
from inference_site.db.maintenance import connect, sqlite_file

MANIFEST = "backup.json"
ON_POSTGRESQL = (
    'This installation uses PostgreSQL. Back it up with pg_dump --format=custom "$DATABASE_URL", and then copy the '
    "bucket or the storage folder. To restore, stop every process, run pg_restore, and put the files back."
)

Name = Annotated[str, Meta(pattern=r"^(db\.sqlite3|secret-key|storage/(files|media)(/[\w-][\w.-]*)+)$")]


class BackupError(CommandError):
    """A backup or a restore can't go ahead. The message tells the operator why."""


class Manifest(Struct, frozen=True, kw_only=True):
    """The list of a backup's files, by their paths in it."""

    taken_at: datetime
    digests: dict[Name, str]  # the SHA-256 of each file
    has_storage: bool  # False if the files are in a bucket

    @property
    def stored_files(self) -> dict[str, str]:
        """The digests of the storage's files, by their names there."""
        prefix = f"{STORAGE}/"
        return {name.removeprefix(prefix): digest for name, digest in self.digests.items() if name.startswith(prefix)}

    @classmethod
    def read(cls, backup: Path) -> "Manifest":
        """Reads a backup's manifest. Raises `BackupError` if it is missing or damaged."""
        try:
            manifest = msgspec.json.decode((backup / MANIFEST).read_bytes(), type=cls)
        except (FileNotFoundError, NotADirectoryError):
            raise BackupError(f"{backup} isn't a backup, or one that was finished: it has no {MANIFEST}.") from None
        except ValueError as error:
            raise BackupError(f"{backup / MANIFEST} is damaged: {error}.") from None
        if DATABASE not in manifest.digests:
            raise BackupError(f"{backup / MANIFEST} is damaged: it names no database.")
        return manifest

    def write(self, backup: Path) -> None:
        """Syncs the backup's folders, and then writes the manifest, which marks the backup as complete."""
        sync(*{backup / folder for name in self.digests for folder in Path(name).parents})
        (backup / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        sync(backup / MANIFEST, backup, backup.parent)


def live_database() -> Path:
    """Returns the installation's SQLite file. On PostgreSQL, raises `BackupError` with what to do instead."""
    if (file := sqlite_file()) is None:
        raise BackupError(ON_POSTGRESQL)
    return file


def check_integrity(file: Path, what: str) -> None:
    """Raises `BackupError` if SQLite finds this database damaged. The message calls it `what`."""
    try:
        with connect(file) as database:
            (result,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        result = str(error)
    if result != "ok":
        raise BackupError(f"{what} is damaged: {' '.join(result.split())}.")
