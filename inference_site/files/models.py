"""The files of the Files API. A key sees one of its files only while it is listed and hasn't expired."""

import secrets
from datetime import datetime, timedelta

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import NO_STORAGE, ApiError, Failure
from inference_site.storage.blobs import RETRY, Blob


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
        self.expires_at = now + timedelta(seconds=life_seconds) if life_seconds else None
        draft = File.objects.filter(pk=self.pk, listed=False, expires_at__gt=now).exclude(digest="")
        if not draft.update(listed=True, created_at=now, expires_at=self.expires_at):
            raise ApiError(NO_STORAGE)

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
