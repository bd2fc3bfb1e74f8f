"""Backups that are bad, restores that are interrupted, and files that are deleted in the middle."""

import errno
import itertools
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from inference_site.backups import backup as backing_up
from inference_site.backups.backup import back_up
from inference_site.backups.manifest import BackupError
from inference_site.backups.restore import restore
from inference_site.common.datadir import DataDir
from inference_site.db.maintenance import wal_of
from inference_site.files import store
from inference_site.files.models import File
from inference_site.media import store as media
from tests.inference_site.conftest import upload
from tests.media import encoded, picture
from tests.on_disk import data_dir, synced  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)

PNG = encoded(picture(20, 10))


def contents(data):
    """Returns the bytes of each file that a data folder's database lists. The database must be sound."""
    with closing(sqlite3.connect(data.database)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        names = "SELECT 'files/' || id FROM files_file WHERE listed UNION SELECT name FROM media_mediafile"
        return {(data.storage / name).read_bytes() for (name,) in database.execute(names)}


def use(data, settings):
    connection.close()
    connection.settings_dict["NAME"] = str(data.database)
    settings.DATA_DIR, settings.MEDIA_ROOT = data, data.storage
    return data


@pytest.fixture
def backup(data_dir, app_key, tmp_path):
    """Returns a backup that holds `THEN`, of an installation that has gone on to hold `NOW`."""
    upload(b"kept", app_key)
    media.keep(PNG, "image", app_key.pk)
    deleted = upload(b"deleted", app_key)
    back_up(tmp_path / "backup")
    File.objects.filter(pk=deleted.pk).discard()
    store.sweep()
    upload(b"later", app_key)
    return tmp_path / "backup"


THEN, NOW = {PNG, b"kept", b"deleted"}, {PNG, b"kept", b"later"}


@pytest.fixture
def killed(backup, data_dir, tmp_path, settings):
    """Returns a function that copies the installation as a kill would leave it: its last writes are in the WAL."""
    shutil.copytree(data_dir.path, image := tmp_path / "image")
    assert wal_of(DataDir(image).database).stat().st_size
    numbers = itertools.count()
    return lambda: use(DataDir(shutil.copytree(image, tmp_path / f"killed {next(numbers)}")), settings)


def test_a_restore_ignores_the_old_wal_and_keeps_what_it_replaced(backup, killed):
    data = killed()
    _, aside = restore(backup)
    assert (contents(data), contents(DataDir(aside))) == (THEN, NOW)
    assert {path.read_bytes() for path in data.storage.rglob("*") if path.is_file()} == THEN


def test_a_restore_replaces_a_database_that_cannot_be_opened(backup, killed):
    (data := killed()).database.write_bytes(b"not a database" * 1000)
    restore(backup)
    assert contents(data) == THEN


def test_a_backup_is_synced_and_makes_a_new_installation_with_the_same_secret(synced, backup, tmp_path, settings):
    assert [path for path in [backup, *backup.rglob("*")] if not synced(path)] == []
    secret = settings.DATA_DIR.secret_key
    (new := use(DataDir(tmp_path / "another machine"), settings)).prepare()
    assert restore(backup)[1] is None
    assert (contents(new), new.secret_key) == (THEN, secret)


def test_wherever_a_restore_dies_one_installation_is_whole_and_it_can_be_run_again(
    backup, killed, monkeypatch, settings
):
    """Every step that changes anything is followed by a sync, so the folder is looked at as it is at each."""
    data, moments = killed(), []
    with monkeypatch.context() as patch:
        copies = (data.path.with_name(f"moment {number}") for number in itertools.count())
        patch.setattr(os, "fsync", lambda _: moments.append(DataDir(shutil.copytree(data.path, next(copies)))))
        restore(backup)
    found = [contents(moment) for moment in moments]
    assert found == [NOW] * found.count(NOW) + [THEN] * found.count(THEN) and NOW in found and THEN in found
    for moment in moments[found.count(NOW) - 2 : found.count(NOW) + 1]:
        use(moment, settings)
        restore(backup)
        assert contents(moment) == THEN


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("corrupt", [halve, Path.unlink])
@pytest.mark.parametrize("name", ["db.sqlite3", "backup.json", "secret-key", "storage/files/*"])
def test_a_bad_backup_is_refused_by_name_and_changes_nothing(backup, killed, corrupt, name):
    data = killed()
    before = {path: path.read_bytes() for path in data.path.rglob("*") if path.is_file()}
    corrupt(path := next(backup.glob(name)))
    with pytest.raises(BackupError, match=path.name):
        restore(backup)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_backup_of_a_newer_version_is_refused(data_dir, tmp_path):
    MigrationRecorder(connection).record_applied("jobs", "9999_future")
    back_up(tmp_path / "backup")
    connection.close()
    with pytest.raises(BackupError, match="newer version"):
        restore(tmp_path / "backup")


def test_a_file_that_is_deleted_during_a_backup_is_in_it(data_dir, app_key, tmp_path, monkeypatch):
    file, copy = upload(b"deleted meanwhile", app_key), backing_up.copy

    def delete_first(*paths):
        File.objects.discard()
        store.sweep()
        return copy(*paths)

    monkeypatch.setattr(backing_up, "copy", delete_first)
    back_up(tmp_path / "backup")
    assert contents(DataDir(tmp_path / "backup")) == {b"deleted meanwhile"}
    File.objects.discard()
    store.sweep()
    assert not (data_dir.storage / file.name).exists()


def test_a_backup_overwrites_nothing_and_leaves_nothing_if_it_fails(backup, tmp_path, monkeypatch):
    with pytest.raises(BackupError, match="already exists"):
        back_up(backup)
    assert contents(DataDir(backup)) == THEN

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        back_up(tmp_path / "another")
    assert not (tmp_path / "another").exists()


def test_with_a_bucket_a_backup_has_the_database_and_says_that_it_has_no_files(backup, tmp_path, settings):
    settings.STORAGE_URL = "s3://bucket"
    manifest = back_up(tmp_path / "another")
    assert (manifest.has_storage, set(manifest.digests)) == (False, {"db.sqlite3", "secret-key"})
    with pytest.raises(BackupError, match="to the bucket"):
        restore(backup)
