"""The files of the Files API. A key sees one of its files only while it is listed and hasn't expired."""

import secrets
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.http import StreamingHttpResponse
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import NO_STORAGE, ApiError, Failure
from inference_site.common.threads import on_database_thread
from inference_site.storage.blobs import RETRY, Blob

# For a key that stores no content:
UPLOAD_SECONDS = 3600  # the life of an upload, unless a batch ends it sooner
AFTER_DELIVERY = timedelta(minutes=1)  # of a result, in which a download that broke at its very end can be repeated


class Purpose(models.TextChoices):
    """What a file is for, in OpenAI's words."""

    BATCH = "batch"
    VISION = "vision"
    USER_DATA = "user_data"
    BATCH_OUTPUT = "batch_output"


def new_file_id() -> str:
    return f"file-{secrets.token_hex(16)}"


def _expired() -> Q:
    now = timezone.now()
    return Q(expires_at__lte=now) | Q(expires_at=None, created_at__lte=now - settings.RETENTION)


class FileQuerySet(models.QuerySet["File"]):
    """Finds files by owner, id or age, and deletes them."""

    def owned_by(self, key_id: int) -> "FileQuerySet":
        """Returns the files that this key can see."""
        return self.filter(key=key_id, listed=True).exclude(_expired())

    def named(self, file_id: str) -> "File | None":
        """Returns the file with an id that a client gave, which may hold characters that the database refuses."""
        return self.filter(pk=file_id).first() if file_id.isprintable() else None

    def expired(self) -> "FileQuerySet":
        return self.filter(_expired())

    def discard(self) -> int:
        """Unlists these files, and leaves their bytes to the next sweep. Returns how many there were."""
        return self.update(listed=False, expires_at=timezone.now())


class File(Blob):
    """A file that a key has uploaded, or that one of its batches has written."""

    LOST_CODE = "file_lost"
    mime_type = "application/octet-stream"

    id = models.CharField(primary_key=True, max_length=48, default=new_file_id)
    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="files", db_index=False)
    purpose = models.CharField(max_length=16, choices=Purpose)
    filename = models.CharField(max_length=255)  # the client's; never a part of a path
    digest = models.CharField(max_length=64)  # SHA-256; empty once the bytes have been removed
    is_picture = models.BooleanField(default=False)  # by its header
    listed = models.BooleanField(default=False)
    store = models.BooleanField(default=True)  # False if it is held only until it has been used
    created_at = models.DateTimeField("created", default=timezone.now)
    expires_at = models.DateTimeField(null=True)  # None follows the installation's retention

    objects = FileQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(name="file_by_key", fields=["key", "created_at"]),
            models.Index(name="file_by_expiry", fields=["expires_at", "created_at"]),
        ]

    @property
    def name(self) -> str:
        return f"files/{self.id}"

    @property
    def sha256(self) -> str:
        return self.digest

    @property
    def lost(self) -> Failure:
        advice = "" if self.purpose == Purpose.BATCH_OUTPUT else " Upload it again."
        message = f"The file {self.id} is missing from the storage, or is damaged there.{advice}"
        return Failure(500, self.LOST_CODE, message)

    @property
    def kept_until(self) -> datetime:
        return self.expires_at or self.created_at + settings.RETENTION

    def publish(self, life_seconds: int | None) -> None:
        """Lists this written draft. Raises `ApiError` if it took so long to write that it is being removed."""
        now = self.created_at = timezone.now()
        if not self.store and self.purpose != Purpose.BATCH_OUTPUT:
            life_seconds = UPLOAD_SECONDS
        self.expires_at = now + timedelta(seconds=life_seconds) if life_seconds else None
        draft = File.objects.filter(pk=self.pk, listed=False, expires_at__gt=now).exclude(digest="")
        if not draft.update(listed=True, store=self.store, created_at=now, expires_at=self.expires_at):
            raise ApiError(NO_STORAGE)

    def download(self) -> StreamingHttpResponse:
        """Streams it. A result that isn't to be stored expires soon after all of it has been sent."""
        response: Any = super().download()
        if not self.store and self.purpose == Purpose.BATCH_OUTPUT:
            response.streaming_content = self._deliver(response.streaming_content)
        return response

    async def _deliver(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        left = self.size
        async for chunk in chunks:
            if (left := left - len(chunk)) <= 0:  # before the last chunk, since a client that has it may hang up
                soon = min(self.kept_until, timezone.now() + AFTER_DELIVERY)
                await on_database_thread(File.objects.filter(pk=self.pk, listed=True).update, expires_at=soon)
            yield chunk

    def unlist_if_unused(self) -> bool:
        """Unlists the file, so that no new batch can take it, and tells whether no batch is still reading it."""
        row = File.objects.filter(pk=self.pk)
        row.discard()
        return row.filter(readers=None).exists()

    def sweep_after(self, delay: timedelta) -> None:
        File.objects.filter(pk=self.pk).update(expires_at=timezone.now() + delay)

    def forget(self) -> None:
        """Blanks the row, and deletes it in a later sweep: a client may be using its id as the cursor of a list."""
        if self.digest:
            File.objects.filter(pk=self.pk).update(digest="", filename="", expires_at=timezone.now() + RETRY)
        else:
            self.delete()
