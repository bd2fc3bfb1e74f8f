"""What reaches the disk, and what leaves it: syncs, free space and deleted text, with SQLite and a folder."""

import random
import shutil
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection, transaction
from django.utils import timezone

from inference_site.common.datadir import DataDir
from inference_site.common.errors import NO_STORAGE, ApiError
from inference_site.db import maintenance
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceOutput
from inference_site.media import store as media
from inference_site.monitoring import retention
from tests.inference_site.conftest import answered, claim, upload
from tests.media import encoded, picture
from tests.on_disk import data_dir, database_bytes, synced  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)

MEGABYTE = 2**20


def pragma(name):
    return connection.cursor().execute(f"PRAGMA {name}").fetchone()[0]


def test_sqlite_syncs_every_commit_and_overwrites_what_is_deleted(data_dir):
    assert (pragma("journal_mode"), pragma("synchronous"), pragma("secure_delete")) == ("wal", 2, 1)


def test_a_new_data_folder_and_its_secret_key_are_synced(tmp_path, synced):
    (data := DataDir(tmp_path / "new" / "data")).prepare()
    assert all(map(synced, [data.path / "secret-key", data.path / "node-name", data.path, *data.path.parents[:2]]))


def test_files_and_media_are_synced_with_the_folders_that_name_them(data_dir, app_key, synced):
    upload(b"rows", app_key)
    media.keep(encoded(picture(20, 10)), "image", app_key.pk)
    paths = [data_dir.path, data_dir.storage, *data_dir.storage.rglob("*")]
    assert sum(path.is_file() for path in paths) == 2
    assert [path for path in paths if not synced(path)] == []


@pytest.mark.parametrize("written_before_the_upgrade", [False, True])
def test_deleted_requests_give_their_space_back(data_dir, new_request, written_before_the_upgrade):
    if not written_before_the_upgrade:
        maintenance.make_shrinkable()
    *rows, kept = [new_request(status="completed", body={"prompt": "a" * 4 * MEGABYTE}) for _ in range(4)]
    maintenance.make_shrinkable()
    for row in rows:
        dispatch.delete(row)
    for _ in range(20):  # each sweep has only so much time
        retention.sweep()
    assert 4 * MEGABYTE < len(database_bytes(data_dir)) < 6 * MEGABYTE
    assert (Request.objects.get().body, pragma("integrity_check")) == (kept.body, "ok")


def test_on_a_nearly_full_disk_large_writes_are_refused_and_small_ones_are_not(
    data_dir, new_request, app_key, monkeypatch
):
    old = new_request(status="completed", body={"prompt": "a" * MEGABYTE})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * MEGABYTE))
    with pytest.raises(OperationalError, match="The disk is too full"):
        new_request(body=old.body)
    with pytest.raises(ApiError) as refusal:
        upload(b"a" * MEGABYTE, app_key)
    assert refusal.value.failure == NO_STORAGE
    small = new_request(body={"prompt": "a" * 2000})
    upload(b"a" * 2000, app_key)
    dispatch.delete(old)
    assert list(Request.objects.all()) == [small]


def test_retention_deletes_more_than_the_disk_has_room_to_delete_at_once(data_dir, new_request):
    def with_little_room(execute, sql, params, *rest):
        if sql.startswith('DELETE FROM "jobs_request"') and len(params) > 2:
            raise OperationalError("database or disk is full")
        return execute(sql, params, *rest)

    long_ago = timezone.now() - timedelta(days=31)
    for _ in range(9):
        new_request(status="completed", created_at=long_ago, finished_at=long_ago)
    with connection.execute_wrapper(with_little_room):
        retention.sweep()
    assert not Request.objects.exists()


def test_a_deleted_requests_text_leaves_the_file_and_the_wal(data_dir, new_request, replica):
    row = new_request(body={"prompt": "a secret prompt " * 1000})
    answered(claim(row.pk, replica), "a secret answer", prompt=row.body["prompt"])
    assert b"secret" in database_bytes(data_dir)
    dispatch.delete(row)
    retention.sweep()
    assert b"a secret" not in database_bytes(data_dir)


def test_no_trace_stays_of_requests_that_were_not_to_be_stored_however_they_overlapped(data_dir, new_request):
    """Rows that grow side by side are moved between pages, and SQLite leaves old copies in a page's unused part."""
    chance = random.Random(1)
    with transaction.atomic():
        texts = ("secret " * chance.randrange(10, 60) for _ in range(300))
        rows = [new_request(store=False, body={"prompt": text}) for text in texts]
        for row in chance.sample(rows * 2, 2 * len(rows)):
            Request.objects.filter(pk=row.pk).update(output=[ChoiceOutput([1], "a" * chance.randrange(1500))])
        specs = [spec for (spec,) in connection.cursor().execute("SELECT spec FROM jobs_request")]
        Request.objects.all().erase()
    retention.sweep()
    left = database_bytes(data_dir)
    assert len(specs) == len(rows) and not any(spec[:40] in left for spec in specs)
    assert database_bytes(data_dir).count(b"secret secret") == 0
