"""Puts a backup in place of an installation, which is kept aside.

One rename changes the database. Until then the storage is only added to, and no stored file's name is ever used for
other bytes, so wherever this is interrupted the old installation is whole, or the restored one is.
"""

import fcntl
import os
import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from django.conf import settings
from django.db.migrations.loader import MigrationLoader
from django.utils import timezone

from inference_site.backups.manifest import BackupError, Manifest, check_integrity, live_database
from inference_site.common.datadir import DATABASE, SECRET_KEY, STORAGE
from inference_site.common.disk import copy, digest_of, sync
from inference_site.db.maintenance import connect, wal_of

STORAGE_FOLDERS = ("files", "media")  # anything else there isn't ours


def restore(backup: Path) -> tuple[Manifest, Path | None]:
    """Replaces the installation with a backup, having checked all of the backup first.

    Returns the manifest, and the folder that has what was replaced, if there was anything. Raises `BackupError` and
    `OSError`.
    """
    database, manifest = live_database(), Manifest.read(backup)
    if manifest.stored_files and settings.STORAGE_URL:
        raise BackupError(f"Unset INFERENCE_STORAGE_URL, restore, and then copy {backup / STORAGE} to the bucket.")
    if backup == settings.DATA_DIR.path:
        raise BackupError(f"{backup} is both the backup and the data folder. Choose another --data-dir.")
    with ExitStack() as stack:
        try:
            stack.enter_context(settings.DATA_DIR.sole_use())
            _check_unused(database)
        except BlockingIOError:
            raise BackupError(f"{database} is in use. Stop the service, and all else that has it open.") from None
        for name, digest in manifest.digests.items():
            if not digest or digest_of(backup / name) != digest:
                raise BackupError(f"{backup / name} is missing or damaged, so nothing was restored.")
        temporary = _temporary_name(database)
        stack.callback(temporary.unlink, missing_ok=True)
        copy(backup / DATABASE, temporary)
        check_integrity(temporary, "The backup's database")
        _check_version(temporary)

        with ExitStack() as undo:
            aside = _keep_aside(database, undo)
            _add_stored_files(backup, manifest, undo)
            undo.pop_all()
        _replace_database(temporary, database)
        if SECRET_KEY in manifest.digests:
            _put(backup / SECRET_KEY, settings.DATA_DIR.path / SECRET_KEY)
        if manifest.has_storage and aside:
            for name in _stored_names() - manifest.stored_files.keys():
                (settings.MEDIA_ROOT / name).unlink()
    return manifest, aside


def _check_unused(database: Path) -> None:
    """Raises `BlockingIOError` if a process has the database open. Every connection in WAL mode locks the file."""
    with suppress(FileNotFoundError), database.open("r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _check_version(temporary: Path) -> None:
    """Raises `BackupError` if this database has a migration that this version doesn't know."""
    ours = MigrationLoader(None)
    with connect(temporary) as database:
        applied = set(database.execute("SELECT app, name FROM django_migrations"))
    if any(app in ours.migrated_apps for app, _ in applied - ours.disk_migrations.keys()):
        raise BackupError("The backup was taken by a newer version. Upgrade, and then restore it.")


def _keep_aside(database: Path, undo: ExitStack) -> Path | None:
    """Saves the present installation as a new data folder, by hard links where it can.

    Returns that folder, or None if there is nothing to save.
    """
    has_database, names = database.exists() and database.stat().st_size > 0, _stored_names()
    if not has_database and not names:
        return None
    if has_database:
        with suppress(sqlite3.DatabaseError), connect(database) as old:  # so that it is whole without its WAL
            old.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    aside = Path(tempfile.mkdtemp(prefix=f"replaced-{timezone.now():%Y-%m-%d}-", dir=database.parent))
    undo.callback(shutil.rmtree, aside)
    sources = {
        aside / DATABASE: database,
        wal_of(aside / DATABASE): wal_of(database),
        aside / SECRET_KEY: settings.DATA_DIR.path / SECRET_KEY,
        **{aside / STORAGE / name: settings.MEDIA_ROOT / name for name in names},
    }
    for target, source in sources.items():
        if source.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, target)
            except OSError:  # a hard link can't cross file systems
                copy(source, target)
    sync(*(folder for folder in aside.rglob("*") if folder.is_dir()), aside, aside.parent)
    return aside


def _add_stored_files(backup: Path, manifest: Manifest, undo: ExitStack) -> None:
    """Copies in those of the backup's files that the storage lacks, or has with other bytes."""
    root = settings.MEDIA_ROOT
    for name, digest in manifest.stored_files.items():
        if not (found := digest_of(root / name)):
            undo.callback((root / name).unlink, missing_ok=True)
        if found != digest:
            _put(backup / STORAGE / name, root / name)
    sync(*{root / folder for name in manifest.stored_files for folder in Path(name).parents})


def _replace_database(temporary: Path, database: Path) -> None:
    """Renames a file over the database. The old WAL goes first, as SQLite would apply it to any file of that name."""
    for suffix in ("-wal", "-shm", "-journal"):
        database.with_name(database.name + suffix).unlink(missing_ok=True)
    sync(database.parent)
    temporary.replace(database)
    sync(database.parent)


def _put(source: Path, target: Path) -> None:
    """Copies a file so that the target appears whole or not at all."""
    temporary = _temporary_name(target)
    try:
        copy(source, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    sync(target.parent)


def _temporary_name(file: Path) -> Path:
    return file.with_name(f"{file.name}.restoring")


def _stored_names() -> set[str]:
    """Returns the names of all our files in the storage folder."""
    root = settings.MEDIA_ROOT
    paths = (path for folder in STORAGE_FOLDERS for path in (root / folder).rglob("*"))
    return {str(path.relative_to(root)) for path in paths if path.is_file()}
