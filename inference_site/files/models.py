"""A key's files. A row is made before its bytes are written and deleted after they are removed, so no crash leaves
bytes that nothing names. In between, its key sees it only while it is listed.
"""

import secrets
from datetime import datetime, timedelta

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone

from inference_site.accounts.models import ApiKey


class Purpose(models.TextChoices):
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
    def owned_by(self, key_id: int) -> "FileQuerySet":
        return self.filter(key=key_id, listed=True).exclude(_expired())

    def named(self, file_id: str) -> "File | None":
        return self.filter(pk=file_id).first() if file_id.isprintable() else None

    def expired(self) -> "FileQuerySet":
        return self.filter(_expired())

    def discard(self) -> int:
        return self.update(listed=False, expires_at=timezone.now())


class File(models.Model):
    id = models.CharField(primary_key=True, max_length=48, default=new_file_id)
    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="files", db_index=False)
    purpose = models.CharField(max_length=16, choices=Purpose)
    filename = models.CharField(max_length=255)  # the client's; never a part of a path
    size = models.BigIntegerField()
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

    def __str__(self) -> str:
        return self.id

    @property
    def name(self) -> str:
        """In the storage."""
        return f"files/{self.id}"

    @property
    def kept_until(self) -> datetime:
        return self.expires_at or self.created_at + settings.RETENTION

    def publish(self, life_seconds: int | None) -> bool:
        """List this written draft. False if it took so long that it is being removed."""
        now = self.created_at = timezone.now()
        self.expires_at = now + timedelta(seconds=life_seconds) if life_seconds else None
        draft = File.objects.filter(pk=self.pk, listed=False, expires_at__gt=now).exclude(digest="")
        return bool(draft.update(listed=True, created_at=now, expires_at=self.expires_at))
