"""A real data folder for tests that run Django in their own process, whose database is otherwise in memory."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.db import connections

from inference_site.common.datadir import DataDir


@pytest.fixture
def data_dir(transactional_db, settings, tmp_path):
    """Its database's file can't shrink yet. Name it before other fixtures."""
    in_memory = connections["default"]
    if in_memory.vendor != "sqlite":
        pytest.skip("it is about SQLite")
    settings.DATA_DIR = data = DataDir(tmp_path / "data")
    settings.MEDIA_ROOT = data.storage
    data.prepare()
    in_memory.ensure_connection()
    with closing(sqlite3.connect(data.database)) as file:
        in_memory.connection.backup(file)
    on_disk = {"NAME": str(data.database), "OPTIONS": {**in_memory.settings_dict["OPTIONS"]}}
    connections.settings["default"] = in_memory.settings_dict | on_disk
    del connections["default"]
    yield data
    connections["default"].close()
    connections.settings["default"], connections["default"] = in_memory.settings_dict, in_memory


@pytest.fixture
def synced(monkeypatch):
    """Gives whether a file or a folder has been synced, by this process's Python, since it last changed."""
    seen, fsync = set(), os.fsync

    def version(status):
        return status.st_ino, status.st_size, status.st_mtime_ns

    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.add(version(os.fstat(descriptor))) or fsync(descriptor))
    return lambda path: version(Path(path).stat()) in seen


def database_bytes(data):
    """What the database's file and its WAL hold."""
    return b"".join(file.read_bytes() for file in data.path.glob("db.sqlite3*"))
