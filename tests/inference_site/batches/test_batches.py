"""Batch processing when processors die, race or find the storage failing; its ends; and the removal of old things."""

import errno
import json
from datetime import timedelta
from unittest.mock import Mock

import pytest
from botocore.exceptions import EndpointConnectionError
from django.core.files.storage import FileSystemStorage, default_storage
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.batches import loading
from inference_site.batches.models import Batch
from inference_site.batches.processor import STANDBY, BatchProcessor
from inference_site.batches.results import write_results
from inference_site.files import store
from inference_site.files.models import File
from inference_site.jobs import dispatch
from inference_site.jobs.messaging.broker import broker, queue_name
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput
from inference_site.media import store as media
from inference_site.media.models import Link
from inference_site.monitoring import retention
from inference_site.monitoring.reaper import Reaper
from tests.batch_files import CHAT, jsonl, line
from tests.inference_site.conftest import process_batches, upload
from tests.inference_site.console.conftest import REQUESTS
from tests.media import data_url, encoded, picture

ROW = {"model": "m", "prompt": "a"}
PNG = encoded(picture(20, 10))
LONG_AGO = timezone.now() - timedelta(days=31)


def answer(batch, replica, count=1000):
    for row in batch.requests.order_by("-line").claim(replica, count):
        row.output = [ChoiceOutput([1, 2], f"line {row.line}", finish_reason="stop")]
        assert row.finish(Status.COMPLETED)


def settled(batch):
    Batch.objects.update(due_at=LONG_AGO)  # any lease has run out
    process_batches()
    return Batch.objects.get(pk=batch.pk)


def read(file_id):
    with File.objects.get(pk=file_id, listed=True).open() as stream:
        return [json.loads(text) for text in stream]


def chat(*parts):
    return {"model": "m", "messages": [{"role": "user", "content": list(parts)}]}


def test_a_processor_carries_on_after_a_frozen_one_which_then_adds_nothing(new_batch, monkeypatch):
    monkeypatch.setattr(loading, "STEP_ROWS", 3)
    batch, sleeper = new_batch(jsonl([ROW] * 10), loaded=False), BatchProcessor()
    while not batch.requests.exists():
        assert sleeper.work()
    assert not BatchProcessor().work() and not Batch.objects.waiting_for(batch.requests[0].model_id)
    assert settled(batch).status == "in_progress"
    while sleeper.work():
        pass
    assert sorted(batch.requests.values_list("line", flat=True)) == list(range(1, 11))
    assert settled(batch).total == 10


def test_two_processors_that_write_the_results_end_the_batch_once(new_batch, replica, files):
    answer(batch := new_batch(jsonl([ROW] * 3)), replica)
    batch.finalize()
    next(sleeper := write_results(Batch.objects.get(pk=batch.pk)))
    first = settled(batch)
    list(sleeper)
    assert (settled(batch).output_file_id, first.completion_tokens) == (first.output_file_id, 6)
    assert [result["response"]["body"]["choices"][0]["text"] for result in read(first.output_file_id)] == [
        f"line {n}" for n in (1, 2, 3)
    ]
    store.sweep()
    assert len(files()) == 2


def test_a_web_process_processes_a_batch_only_when_no_node_has(new_batch):
    new_batch(jsonl([ROW]), loaded=False)
    assert not BatchProcessor(after=STANDBY).work()
    Batch.objects.update(due_at=timezone.now() - STANDBY)
    assert BatchProcessor(after=STANDBY).work()


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), EndpointConnectionError(endpoint_url="s3")])
def test_results_wait_for_a_storage_that_is_failing(new_batch, replica, monkeypatch, error):
    answer(batch := new_batch(jsonl([ROW])), replica)
    with monkeypatch.context() as outage:
        outage.setattr(FileSystemStorage, "save", Mock(side_effect=error))
        assert settled(batch).status == "finalizing"
    assert len(read(settled(batch).output_file_id)) == 1


def test_a_file_that_the_storage_lost_fails_its_batch(new_batch):
    batch = new_batch(jsonl([ROW]), loaded=False)
    default_storage.delete(batch.source.name)
    assert (settled(batch).status, settled(batch).errors[0].code) == ("failed", "file_lost")


def test_a_deleted_input_is_kept_until_it_has_been_read(new_batch, files):
    batch = new_batch(jsonl([ROW]), loaded=False)
    File.objects.discard()
    store.sweep()
    assert settled(batch).total == 1
    store.sweep()
    assert files() == []


def test_expiry_keeps_finished_rows_and_accounts_for_the_rest(new_batch, replica):
    answer(batch := new_batch(jsonl([ROW] * 3)), replica, 1)
    (running,) = batch.requests.claim(replica)
    Batch.objects.update(expires_at=timezone.now())
    assert settled(batch).status == "finalizing"
    assert Request.objects.get(pk=running.pk).cancel_requested and running.finish(Status.CANCELLED)
    batch = settled(batch)
    assert (batch.status, batch.completed, batch.cancelled) == ("expired", 1, 2)
    assert [result["custom_id"] for result in read(batch.output_file_id)] == ["row-2"]
    assert [(r["response"], r["error"]["code"]) for r in read(batch.error_file_id)] == [(None, "batch_expired")] * 2


def test_a_batch_cancelled_while_validating_still_names_every_row(new_batch):
    (batch := new_batch(jsonl([ROW] * 2), loaded=False)).cancel()
    assert [result["error"]["code"] for result in read(settled(batch).error_file_id)] == ["batch_cancelled"] * 2


def test_rows_wait_for_a_disabled_model_outside_its_queue_and_fail_if_it_is_removed(
    new_batch, new_request, model, redis, settings
):
    settings.MAX_QUEUE, settings.REPLICA_WAIT_SECONDS = 1, 0
    batch = new_batch(jsonl([ROW] * 2))
    single = dispatch.submit(Request(id="single", key=batch.key, model_name="m", background=True))
    Request.objects.update(queued_at=LONG_AGO)
    Reaper().reap()
    broker().flush(60)  # sending is on a thread of its own
    assert [single.id.encode() in message for message in redis.lrange(queue_name(model.pk), 0, -1)] == [True]
    type(model).objects.update(enabled=False)
    Reaper().reap()
    assert batch.requests.queued().count() == 2
    model.delete()
    assert [result["response"]["status_code"] for result in read(settled(batch).error_file_id)] == [404, 404]


def test_two_batches_may_share_any_custom_id(new_batch):
    batches = [new_batch(line("a\0", "not an object").encode()) for _ in range(2)]
    assert [read(settled(batch).error_file_id)[0]["custom_id"] for batch in batches] == ["a\0"] * 2


def test_a_row_that_is_not_to_be_stored_is_erased_once_it_is_in_the_file(new_batch, replica, redis):
    batch = new_batch(jsonl([ROW | {"store": False}, ROW]))
    answer(batch, replica)
    Reaper().reap()
    assert read(settled(batch).output_file_id)[0]["response"]["body"]["choices"][0]["text"] == "line 1"
    kept = batch.requests.order_by("line").values_list("body", "completion_tokens")
    assert list(kept) == [(None, 2), (ROW, 2)]


def test_rows_share_one_copy_of_a_picture_that_outlives_its_upload(new_batch, app_key, files):
    good, text = upload(PNG, app_key, "vision"), upload(b"words", app_key, "user_data")
    parts = [{"type": "file", "file": {"file_id": pk}} for pk in (good.id, good.id, text.id, "file-absent", None)]
    inline = {"type": "image_url", "image_url": {"url": data_url(PNG)}}
    batch = new_batch(jsonl([chat(inline), *map(chat, parts), chat(inline) | {"stream": True}], CHAT), CHAT)
    File.objects.discard()
    retention.sweep()
    rows = list(batch.requests.order_by("line"))
    assert [row.error and row.error.param for row in rows] == [None] * 3 + ["messages[0].content[0]"] * 3 + ["stream"]
    assert [file.read() for row in rows for file in row.links.by_source().values()] == [PNG] * 3
    assert (files(), rows[0].body) == ([PNG], rows[1].body)


def test_old_requests_batches_media_and_files_are_removed_and_unfinished_work_is_not(
    new_batch, new_request, app_key, replica, files
):
    old_batch, slow_batch = new_batch(jsonl([ROW] * 2)), new_batch(jsonl([ROW] * 2))
    answer(old_batch, replica), answer(slow_batch, replica, 1)
    settled(old_batch)
    old, waiting = new_request(status="completed", finished_at=timezone.now()), new_request()
    Link.attach([media.keep(PNG, "image", app_key.pk)], old.pk)
    for rows in (Request.objects, Batch.objects):
        rows.update(created_at=LONG_AGO)
        rows.exclude(finished_at=None).update(finished_at=LONG_AGO)
    File.objects.update(created_at=LONG_AGO)
    assert not File.objects.owned_by(app_key.pk)
    recent = new_request(status="completed", finished_at=timezone.now())
    upload(b"recent", app_key)
    retention.sweep()
    assert set(Request.objects.all()) == {waiting, recent, *slow_batch.requests} and slow_batch.requests.count() == 2
    assert (list(Batch.objects.all()), files()) == ([slow_batch], [b"recent"])
    File.objects.filter(listed=False).update(expires_at=LONG_AGO)
    retention.sweep()
    assert File.objects.count() == 1


def test_the_admin_shows_a_batch_as_text_and_cancels_it(new_batch, admin_client):
    bad, running = new_batch(line("a", {}, "<script>").encode()), new_batch(jsonl([ROW, "refused"]))
    page = admin_client.get(f"/admin/batches/batch/{bad.pk}/change/").text
    assert "&lt;script&gt;" in page and "'<script>'" not in page
    assert "0 answered and 1 failed, of 2" in admin_client.get("/admin/batches/batch/").text
    assert (
        "Refused at line 2" in admin_client.get(f"/admin/jobs/request/{running.requests.get(line=2).pk}/change/").text
    )
    admin_client.post(f"/admin/batches/batch/{running.pk}/cancel/")
    assert settled(running).status == "cancelled"


def test_the_delete_dialog_names_the_files_in_which_a_rows_text_stays(new_batch, replica, admin_client):
    answer(batch := new_batch(jsonl([ROW, {"model": "m"}])), replica)
    batch = settled(batch)
    ids = [batch.input_file_id, batch.output_file_id, batch.error_file_id]

    def named(line):
        dialog = admin_client.get(f"{REQUESTS}{batch.requests.get(line=line).pk}/delete/").text
        assert 'name="post"' in dialog
        return [file_id in dialog for file_id in ids]

    assert (named(1), named(2)) == ([True, True, False], [True, False, True])
    batch.key.files.filter(pk=batch.input_file_id).discard()
    assert named(1) == [False, True, False]


def test_one_keys_many_batches_do_not_keep_another_keys_batch_validating(new_batch, monkeypatch):
    monkeypatch.setattr(loading, "STEP_ROWS", 1)
    for _ in range(20):
        new_batch(jsonl([ROW] * 3), loaded=False)
    (other := ApiKey(name="another app")).issue()
    last, processor = new_batch(jsonl([ROW] * 3), loaded=False), BatchProcessor()
    Batch.objects.filter(pk=last.pk).update(key=other)
    while not Batch.objects.in_progress().exists():
        processor.work()
    assert list(Batch.objects.in_progress()) == [last] == list(Batch.objects.filter(total__gt=0))
