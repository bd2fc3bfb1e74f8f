"""When a new request reaches the disk, and when its worker hears of it."""

import errno
import os

import pytest
from django.db import OperationalError, connection

from inference_site.common.errors import ApiError
from inference_site.db.maintenance import wal_of
from inference_site.jobs import dispatch
from inference_site.jobs.messaging.broker import Broker
from inference_site.jobs.models import Request
from tests.on_disk import data_dir, synced  # noqa: F401

# ruff: noqa: F811

NORMAL, FULL = 1, 2


def synchronous():
    return connection.cursor().execute("PRAGMA synchronous").fetchone()[0]


@pytest.fixture
def enqueued(data_dir, synced, monkeypatch):
    """For each request that was queued: how its commit was made, and whether we had synced it by then."""
    seen = []
    monkeypatch.setattr(Broker, "enqueue", lambda *_: seen.append((synchronous(), synced(wal_of(data_dir.database)))))
    return seen


@pytest.fixture
def submit(enqueued, model, app_key):
    return lambda name="a", **fields: dispatch.submit(Request(id=name, key=app_key, model_name="m", **fields))


def test_a_worker_starts_during_the_sync_and_submit_returns_after_it(submit, enqueued, data_dir, synced):
    submit()
    assert enqueued == [(NORMAL, False)]
    assert synced(wal_of(data_dir.database)) and synchronous() == FULL


@pytest.mark.parametrize("fields", [{"background": True}, {"idempotency_key": "once"}])
def test_a_request_that_outlives_its_connection_is_synced_by_its_commit(submit, enqueued, fields):
    submit(**fields)
    assert [level for level, _ in enqueued] == [FULL]


def test_a_refusal_and_a_failed_sync_are_raised_and_leave_later_commits_synced(submit, app_key, monkeypatch):
    def broken(_):
        raise OSError(errno.EIO, "The disk failed")

    monkeypatch.setattr(os, "fsync", broken)
    app_key.concurrent_requests = 1
    with pytest.raises(OperationalError, match="The disk failed"):
        submit()
    with pytest.raises(ApiError, match="at once"):
        submit("b")
    assert synchronous() == FULL
