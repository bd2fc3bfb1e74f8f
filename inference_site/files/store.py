"""Moves files into and out of the storage, in step with their rows, and never holds one whole in memory."""

import hashlib
from datetime import timedelta
from typing import IO, Any

from django.core import files
from django.core.files.storage import default_storage as storage
from django.http import StreamingHttpResponse
from django.utils import timezone

from engine.validation import picture_type
from inference_site.common.errors import ApiError, Failure
from inference_site.files.models import File, Purpose
from inference_site.storage.blobs import download, open_verified, remove_stored, storing

HOLD = timedelta(hours=1)  # for a draft, should its process die
RETRY = timedelta(minutes=10)
SWEEP_FILES = 64  # in one go
HEADER_BYTES = 4096
LOST = "file_lost"


def draft(content: Any, key_id: int, purpose: str, filename: str) -> File:
    """Store a binary file. It is removed again unless it is published in time. Raises `ApiError`."""
    file = File(key_id=key_id, purpose=purpose, filename=filename, expires_at=timezone.now() + HOLD)
    with storing():
        content.seek(0)
        file.is_picture = picture_type(content.read(HEADER_BYTES)) is not None
        source, digest = files.File(content), hashlib.sha256()
        for chunk in source.chunks():
            digest.update(chunk)
        file.digest, file.size = digest.hexdigest(), content.tell()
    file.save(force_insert=True)
    try:
        with storing():
            storage.save(file.name, source)
    except ApiError:
        File.objects.filter(pk=file.pk).discard()
        raise
    return file


def open_file(file: File) -> IO[bytes]:
    """Gives only the bytes that were stored. Raises `ApiError`, perhaps while they are being read."""
    return open_verified(file.name, file.size, file.digest, lost(file))


def lost(file: File) -> Failure:
    advice = "" if file.purpose == Purpose.BATCH_OUTPUT else " Upload it again."
    return Failure(500, LOST, f"The file {file.id} is missing from the storage, or is damaged there.{advice}")


def file_response(file: File) -> StreamingHttpResponse:
    return download(open_file(file), file.size, "application/octet-stream")


def sweep() -> None:
    """Remove the files that have expired or were deleted, once no batch is still reading them."""
    for file in File.objects.expired().filter(readers=None)[:SWEEP_FILES]:
        row = File.objects.filter(pk=file.pk)
        row.discard()  # after which it gets no new reader
        if not row.filter(readers=None).exists():
            continue
        if not remove_stored(file.name):
            row.update(expires_at=timezone.now() + RETRY)
            return
        if file.digest:  # the row stays a little longer, for a client that has it as its place in a list
            row.update(digest="", filename="", expires_at=timezone.now() + RETRY)
        else:
            row.delete()
