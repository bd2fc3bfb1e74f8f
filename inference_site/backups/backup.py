"""Takes a backup while the service runs: the database as it was at one moment, and the files that it named then."""

import logging
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from django.conf import settings
from django.utils import timezone

from inference_site.backups.manifest import BackupError, Manifest, check_integrity, live_database
from inference_site.backups.withheld import remove_withheld
from inference_site.common.datadir import DATABASE, SECRET_KEY, STORAGE
from inference_site.common.disk import copy, digest_of, sync
from inference_site.db.maintenance import connect
from inference_site.storage.folder import removals_paused

logger = logging.getLogger(__name__)

# Each file's name, and its digest unless it is being written or removed. Plain SQL also reads a database that is yet to
# be migrated, as it is just before an upgrade.
STORED_FILES = """
    SELECT 'files/' || id, CASE WHEN listed THEN digest END FROM files_file
    UNION ALL SELECT name, digest FROM media_mediafile
"""


def back_up(backup: Path) -> Manifest:
    """Writes a backup to a new or empty folder, and returns its manifest.

    Leaves nothing in the folder if that fails. Raises `BackupError` and `OSError`.
    """
    database, is_new = live_database(), not backup.exists()
    if not is_new and (not backup.is_dir() or any(backup.iterdir())):
        raise BackupError(f"{backup} already exists. Name a new folder, or an empty one.")
    backup.mkdir(parents=True, exist_ok=not is_new)
    backup.chmod(0o700)
    try:
        return _fill(backup, database)
    except BaseException:
        shutil.rmtree(backup / STORAGE, ignore_errors=True)
        for file in backup.iterdir():
            file.unlink()
        if is_new:
            backup.rmdir()
        raise


def _fill(backup: Path, database: Path) -> Manifest:
    """Copies the database, the files that it names and the secret key, and then writes the manifest."""
    digests: dict[str, str] = {}
    has_storage = not settings.STORAGE_URL
    with ExitStack() as stack:
        if has_storage and settings.MEDIA_ROOT.exists():
            stack.enter_context(removals_paused(settings.MEDIA_ROOT))
        taken_at = timezone.now()
        (backup / DATABASE).touch(mode=0o600)
        with connect(database) as live:  # one read transaction, which writers neither wait for nor restart
            live.execute("VACUUM INTO ?", [str(backup / DATABASE)])
        remove_withheld(backup / DATABASE)
        if has_storage:
            digests |= _copy_stored_files(backup)
    check_integrity(backup / DATABASE, "The database")
    sync(backup / DATABASE)
    digests[DATABASE] = digest_of(backup / DATABASE)
    with suppress(FileNotFoundError):  # with INFERENCE_SECRET_KEY set, there may be no such file
        digests[SECRET_KEY] = copy(settings.DATA_DIR.path / SECRET_KEY, backup / SECRET_KEY)
    manifest = Manifest(taken_at=taken_at, digests=digests, has_storage=has_storage)
    manifest.write(backup)
    return manifest


def _copy_stored_files(backup: Path) -> dict[str, str]:
    """Copies the files that the backup's database names, and returns their digests. A damaged one is only logged."""
    digests = {}
    with connect(backup / DATABASE) as snapshot:
        for name, expected in snapshot.execute(STORED_FILES):
            with suppress(FileNotFoundError):
                digests[f"{STORAGE}/{name}"] = copy(settings.MEDIA_ROOT / name, backup / STORAGE / name)
            if expected and digests.get(f"{STORAGE}/{name}") != expected:
                logger.warning("%s is missing or damaged, and so it is in the backup.", settings.MEDIA_ROOT / name)
    return digests
