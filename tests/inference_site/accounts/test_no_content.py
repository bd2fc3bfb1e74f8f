"""A key that stores no content leaves none, and shows none while its work is under way."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from django.utils import timezone

from inference_site.backups.backup import back_up
from inference_site.batches.models import Batch
from inference_site.files.models import File
from inference_site.jobs.models import Request
from inference_site.jobs.queries import CONTENT
from inference_site.media import store as media
from inference_site.media.models import Link
from inference_site.monitoring import retention
from tests.batch_files import jsonl
from tests.inference_site.accounts.conftest import new_key
from tests.inference_site.conftest import answered, claim, process_batches, upload
from tests.inference_site.console.conftest import REQUESTS, exported, streamed
from tests.media import encoded, picture
from tests.on_disk import data_dir  # noqa: F401

# ruff: noqa: F811 (the fixture is imported)

PRIVATE = "a private matter"
ROWS = jsonl([{"model": "m", "prompt": PRIVATE, "store": True}, {"model": "m", "prompt": "a", "top_p": PRIVATE}])


@pytest.fixture(params=["key", "installation"])
def key(request, db, settings):
    settings.STORE_NO_CONTENT = request.param == "installation"
    return new_key(store_no_content=request.param == "key")


def held_in(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and PRIVATE.encode() in path.read_bytes()]


def test_what_needs_the_answer_kept_is_refused(key, ask, model):
    assert ask(key=key, background=True) == ask(key=key, idempotency_key="once") == "unsupported_parameter"
    assert not Request.objects.get(pk=ask(key=key, store=True).pk).store


def test_a_batch_leaves_only_its_results_until_they_are_downloaded(data_dir, replica, new_batch, settings, monkeypatch):
    settings.MEDIA_ROOT = data_dir.storage
    batch = new_batch(ROWS, key=new_key(store_no_content=True))
    answered(batch.requests.claim(replica)[0], PRIVATE, prompt=PRIVATE)
    process_batches()
    batch.refresh_from_db()

    def left_after(**delay):
        later = timezone.now() + timedelta(**delay)
        monkeypatch.setattr(timezone, "now", lambda: later)
        retention.sweep()
        return sorted(held_in(data_dir.path))

    results = sorted([batch.output_file_id, batch.error_file_id])
    assert left_after(seconds=0) == left_after(days=1) == results
    assert set(batch.requests.values_list(*CONTENT)) == {(None,) * len(CONTENT)}
    assert all(PRIVATE.encode() in streamed(batch.kept_file(pk).download()) for pk in results)
    assert (left_after(seconds=30), left_after(seconds=31)) == (results, [])


def test_an_input_goes_with_its_last_batch_and_any_other_upload_within_an_hour(key, new_batch):
    first = new_batch(b"not JSON\n", key=key, loaded=False)
    (second := Batch(key=key, endpoint=first.endpoint, input_file_id=first.input_file_id)).submit(timedelta(days=1))
    first.reject([])
    assert second.kept_file(second.input_file_id)
    process_batches()
    assert not second.kept_file(second.input_file_id)
    assert File.objects.get(pk=upload(b"a", key, "user_data").pk).kept_until <= timezone.now() + timedelta(hours=1)


def test_the_console_shows_searches_and_exports_nothing_of_work_under_way(key, ask, replica, new_batch, admin_client):
    batch, request = new_batch(ROWS, key=key), ask(key=key, prompt=PRIVATE)
    answered(claim(request.pk, replica), PRIVATE, prompt=PRIVATE)
    paths = [REQUESTS, f"/admin/playground/?request={request.pk}"]
    paths += [f"{REQUESTS}{row.pk}/{view}/" for row in Request.objects.all() for view in ("change", "curl")]
    paths += [f"/admin/batches/batch/{batch.pk}/{view}" for view in ("change/", "input.jsonl")]
    for path in paths:
        assert PRIVATE not in admin_client.get(path).text, path
    assert len(lines := exported(admin_client)) == 3 and PRIVATE not in str(lines)
    assert exported(admin_client, q="private") == []


def test_a_backup_has_none_of_it_and_all_else(data_dir, ask, model, new_batch, settings, tmp_path):
    settings.MEDIA_ROOT = data_dir.storage
    key, kept = new_key(store_no_content=True), new_batch(jsonl([{"model": "m", "prompt": "public"}]))
    request = ask(key=key, prompt=PRIVATE, has_media=True)
    Link.attach([media.keep(encoded(picture(20, 10)) + PRIVATE.encode(), "image", key.pk)], request.pk)
    batches = [new_batch(ROWS, key=key, loaded=loaded) for loaded in (True, False)]
    back_up(backup := tmp_path / "backup")
    assert held_in(data_dir.path) and not held_in(backup)
    with closing(sqlite3.connect(backup / "db.sqlite3")) as database:
        assert not database.execute("PRAGMA foreign_key_check").fetchall()
        states = dict(database.execute("SELECT id, status FROM batches_batch"))
        columns = ", ".join(CONTENT)
        left = database.execute(f"SELECT key_id, status FROM jobs_request WHERE COALESCE({columns}) IS NOT NULL")
        assert left.fetchall() == [(kept.key_id, "queued")]
    assert [states[batch.pk] for batch in (kept, *batches)] == ["in_progress", "failed", "failed"]
