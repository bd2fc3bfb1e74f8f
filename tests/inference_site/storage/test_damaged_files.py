"""Stored files that are cut short, altered, missing or out of reach, in a folder and in a bucket."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
from django.core.files.storage import FileSystemStorage, default_storage
from django.utils import timezone

from inference_site.batches import loading
from inference_site.batches.models import Batch
from inference_site.batches.processor import BatchProcessor
from inference_site.batches.retry import retry
from inference_site.common.errors import ApiError
from inference_site.media import store as media
from inference_site.media.models import MediaFile
from tests.batch_files import jsonl
from tests.e2e.service import s3_variables
from tests.inference_site.batches.test_batches import PNG, ROW, settled
from tests.inference_site.conftest import upload
from tests.inference_site.console.conftest import streamed

ROWS = jsonl([ROW] * 4)
DAMAGE = {
    "a line short": lambda content: content[: content.rindex(b"\n", 0, -1) + 1],
    "cut in a line": lambda content: content[:-9],
    "emptied": lambda content: b"",
    "a line longer": lambda content: content + jsonl([ROW]).replace(b"row-0", b"extra"),
    "altered": lambda content: content[:-5] + b"b" + content[-4:],
}
each_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


def corrupt(name, damage):
    path = Path(default_storage.path(name))
    path.write_bytes(damage(path.read_bytes()))


def why_it_failed(batch):
    batch = settled(batch)
    assert (batch.status, batch.completed) == ("failed", 0)
    (problem,) = batch.errors
    assert batch.input_file_id in problem.message
    return problem.code


@each_damage
def test_a_damaged_file_fails_its_batch_by_name(new_batch, damage):
    batch = new_batch(ROWS, loaded=False)
    corrupt(batch.source.name, damage)
    assert why_it_failed(batch) == "file_lost" and not batch.requests.exists()


@pytest.mark.parametrize("when", ["checked", "stored"])
@pytest.mark.parametrize("damage", ["a line short", "altered"])
def test_a_file_that_is_damaged_while_its_lines_are_read_fails_its_batch(new_batch, monkeypatch, damage, when):
    monkeypatch.setattr(loading, "STEP_ROWS", 1)
    batch, processor = (
        new_batch(jsonl([ROW | {"user": "u" * 200_000, "prompt": "a"}] * 4), loaded=False),
        BatchProcessor(),
    )
    while processor.work() and when == "stored" and not batch.requests.exists():
        pass
    corrupt(batch.source.name, DAMAGE[damage])
    while processor.work():
        pass
    assert why_it_failed(batch) == "file_lost" and not batch.requests.unfinished().exists()


@each_damage
def test_a_damaged_file_is_neither_downloaded_nor_retried(new_batch, damage):
    (batch := new_batch(ROWS)).cancel()
    file = (batch := settled(batch)).key.files.get(pk=batch.input_file_id)
    assert streamed(file.download()) == ROWS
    corrupt(file.name, damage)
    for use in (lambda: file.download(), lambda: retry(batch)):
        with pytest.raises(ApiError, match=file.id):
            use()
    assert Batch.objects.count() == 1


def test_a_download_breaks_off_if_its_file_is_altered_meanwhile(app_key, files):
    response = (file := upload(ROWS, app_key)).download()
    corrupt(file.name, DAMAGE["altered"])
    with pytest.raises(ApiError, match=file.id):
        streamed(response)


def test_an_altered_picture_is_never_used_and_is_repaired_by_sending_it_again(app_key, files):
    file = media.keep(PNG, "image", app_key.pk).file
    corrupt(file.name, DAMAGE["altered"])
    for use in (MediaFile.read, MediaFile.download):
        with pytest.raises(ApiError, match="damaged"):
            use(file)
    assert media.keep(PNG, "image", app_key.pk).file.read() == PNG


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), RuntimeError()], ids=repr)
@pytest.mark.parametrize("end", ["expires_at", "cancel"])
def test_a_batch_that_cannot_be_read_waits_only_until_it_ends(new_batch, monkeypatch, error, end):
    batch = new_batch(ROWS, loaded=False)
    monkeypatch.setattr(FileSystemStorage, "open", Mock(side_effect=error))
    assert settled(batch).status == "validating"
    batch.cancel() if end == "cancel" else Batch.objects.update(expires_at=timezone.now())
    assert why_it_failed(batch) == "file_unreadable"


class UnlistedBucket(BaseHTTPRequestHandler):
    """Answers as S3 does to someone who lacks ListBucket: with 403 for an object that isn't there."""

    protocol_version = "HTTP/1.1"

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_GET(self):
        content = self.server.objects.get(self.path) if self.server.readable else None
        self.reply(403) if content is None else self.reply(200, content)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200)

    def do_DELETE(self):
        self.server.objects.pop(self.path, None)
        self.reply(204)


@pytest.fixture
def bucket(settings, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), UnlistedBucket) as server:
        server.objects, server.readable = {}, True
        for name, value in s3_variables(f"http://127.0.0.1:{server.server_port}").items():
            monkeypatch.setenv(name, value)
        default = {"BACKEND": "inference_site.storage.s3.Bucket", "OPTIONS": {"bucket_name": "bucket"}}
        settings.STORAGES = settings.STORAGES | {"default": default}
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


def test_without_list_bucket_a_missing_file_is_told_from_one_that_may_not_be_read(new_batch, bucket):
    kept, lost = new_batch(ROWS, loaded=False), new_batch(ROWS, loaded=False)
    del bucket.objects[f"/bucket/{lost.source.name}"]
    bucket.readable = False
    assert [settled(batch).status for batch in (kept, lost)] == ["validating"] * 2
    bucket.readable = True
    assert (settled(kept).total, why_it_failed(lost)) == (4, "file_lost")
    assert list(bucket.objects) == [f"/bucket/files/{kept.input_file_id}"]
