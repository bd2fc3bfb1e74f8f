"""Stores a key's files, and removes them when they expire. No file is ever held whole in memory."""

import hashlib
from datetime import timedelta
from typing import Any

from django.core import files
from django.utils import timezone

from engine.validation import picture_type
from inference_site.accounts.models import ApiKey
from inference_site.files.models import File
from inference_site.storage import blobs

HOLD = timedelta(hours=1)  # how long a draft is kept, should its process die
SWEEP_FILES = 64  # at most, in one sweep
HEADER_BYTES = 4096


def draft(content: Any, key_id: int, purpose: str, filename: str) -> File:
    """Stores a binary file as a draft, which is removed again unless it is published in time. Raises `ApiError`."""
    file = File(key_id=key_id, purpose=purpose, filename=filename, expires_at=timezone.now() + HOLD)
    file.store = ApiKey.objects.get(pk=key_id).stores_content
    with blobs.storage_errors():
        content.seek(0)
        file.is_picture = picture_type(content.read(HEADER_BYTES)) is not None
        source = files.File(content)
        source.seek(0)
        file.digest, file.size = hashlib.file_digest(source, "sha256").hexdigest(), source.tell()
    file.save(force_insert=True)
    file.write(source)
    return file


def sweep() -> None:
    """Removes the files that have expired or were deleted, once no batch is still reading them."""
    blobs.sweep(File.objects.expired().filter(readers=None)[:SWEEP_FILES])
