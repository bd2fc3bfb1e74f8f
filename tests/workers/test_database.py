"""A worker's database connection, on a real file: what is synced when, and what a write that keeps failing holds up."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections

from inference_site.db.maintenance import wal_of
from inference_site.jobs.models import Request
from tests.e2e.service import PATIENCE, wait_for
from tests.inference_site.conftest import app_key, model, new_request, replica  # noqa: F401
from tests.on_disk import data_dir, synced  # noqa: F401
from workers.replica.database import Database


@pytest.fixture
def database(data_dir, monkeypatch):
    monkeypatch.setattr("workers.replica.database.RETRY_SECONDS", 0.01)
    yield (database := Database())
    database.run(connections.close_all)


def test_a_write_is_on_the_disk_when_it_returns_unless_it_need_not_be(database, data_dir, replica, new_request, synced):
    wal = wal_of(data_dir.database)
    database.run_unsynced(replica.beat)
    database.run(Request.objects.count)
    assert not synced(wal)
    database.run(new_request)
    assert synced(wal)


def test_writes_share_a_slow_sync_and_the_heartbeat_does_not_wait_for_it(database, replica, new_request, monkeypatch):
    syncs, disk = [], threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append(descriptor) or disk.wait(PATIENCE))
    with ThreadPoolExecutor(10) as threads:
        writes = [threads.submit(database.run, new_request) for _ in range(10)]
        wait_for(lambda: database.run(Request.objects.count) == 10)
        assert database.run_unsynced(replica.beat) == "ready"
        assert not any(write.done() for write in writes)
        disk.set()
    assert 1 <= len(syncs) <= 2


def test_the_heartbeat_goes_before_a_burst_of_calls(database):
    made, gate, burst = [], threading.Event(), 40

    def slow_call():
        gate.wait(PATIENCE)
        made.append(time.sleep(0.01))

    with ThreadPoolExecutor(burst) as threads:
        calls = [threads.submit(database.run_unsynced, slow_call) for _ in range(burst)]
        wait_for(lambda: all(call.running() for call in calls))
        threading.Timer(0.2, gate.set).start()
        assert database.run_unsynced(len, made) < burst // 2


def test_a_row_that_does_not_fit_waits_alone_and_takes_no_space(database, data_dir, replica, new_request, caplog):
    connection.cursor().execute("VACUUM")  # earlier tests may have left free pages that the row would fit in
    (pages,) = connection.cursor().execute("PRAGMA page_count").fetchone()
    options = connection.settings_dict["OPTIONS"]
    roomy = options["init_command"]
    options["init_command"] += f"; PRAGMA max_page_count={pages + 1500}"
    with ThreadPoolExecutor(3) as threads:
        try:
            large = threads.submit(database.run, new_request, body={"prompt": "a" * 2**23})
            wait_for(lambda: "waiting for the database: database or disk is full" in caplog.text)
            assert threads.submit(database.run, replica.beat).result(PATIENCE) == "ready"
            small = threads.submit(database.run, new_request).result(PATIENCE)
            assert list(Request.objects.all()) == [small]
            assert database.run(wal_of(data_dir.database).stat).st_size < 2**20
        finally:
            options["init_command"] = roomy
    assert set(Request.objects.all()) == {small, large.result()}
    assert connection.cursor().execute("PRAGMA integrity_check").fetchall() == [("ok",)]
