"""Stored files, and the links that keep them. A key owns a file for as long as one of its requests links to it.

A file's row is made before its bytes are written and deleted after they are removed, so no crash leaves bytes that
nothing names. In between, it can be found by its digest only while it is whole and wanted. Linking and discarding
both lock the row, and no name is used twice, so a removal never takes the bytes of a new upload.
"""

import secrets
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

from django.db import IntegrityError, models, transaction
from django.db.models import Q
from django.utils import timezone

from inference_site.accounts.models import ApiKey, digest

HOLD = timedelta(minutes=10)  # for a link whose request isn't stored yet, should its process die
REFERENCE_PREFIX = "/v1/media/"


class MediaFileQuerySet(models.QuerySet["MediaFile"]):
    def owned_by(self, key_id: int) -> "MediaFileQuerySet":
        used = Link.objects.filter(file=models.OuterRef("pk"), key=key_id, request__isnull=False)
        return self.filter(models.Exists(used))

    def unlist(self) -> int:
        return self.update(digest=None)


class MediaFile(models.Model):
    name = models.CharField(max_length=100)  # in the storage
    digest = models.CharField(max_length=64, null=True, unique=True)  # SHA-256; None while it is written or removed
    mime_type = models.CharField(max_length=64)  # from its header, never from the client
    size = models.BigIntegerField()

    objects = MediaFileQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name

    @property
    def reference(self) -> str:
        return f"{REFERENCE_PREFIX}{self.digest}"

    @classmethod
    @transaction.atomic
    def discard_if_unused(cls, pk: int) -> "MediaFile | None":
        """Drop the file's loose links. If it has no others, return it instead: its bytes are now to be removed."""
        if (file := cls.objects.filter(pk=pk).select_for_update().first()) is None:
            return None
        links = Link.objects.filter(file=file)
        loose = links.filter(pk__in=list(links.loose().select_for_update().values_list("pk", flat=True)))
        if links.exclude(pk__in=loose).exists():
            loose.delete()
            return None
        cls.objects.filter(pk=pk).unlist()
        return file


class LinkQuerySet(models.QuerySet["Link"]):
    def held(self) -> "LinkQuerySet":
        return self.filter(request=None, held_until__gt=timezone.now())

    def loose(self) -> "LinkQuerySet":
        return self.filter(Q(held_until=None) | Q(held_until__lte=timezone.now()), request=None)

    def among(self, links: Collection["Link"]) -> "LinkQuerySet":
        return self.filter(pk__in=[link.pk for link in links])

    def attach(self, request_id: str) -> int:
        return self.held().update(request=request_id, held_until=None)

    def release(self) -> int:
        return self.update(request=None, held_until=None)

    def postpone(self) -> int:
        return self.update(held_until=timezone.now() + HOLD)

    def by_source(self) -> "dict[str, MediaFile]":
        return {link.source: link.file for link in self.select_related("file")}


class Link(models.Model):
    """Starts out held, is then attached to a request, and is loose once that lets go or the hold runs out."""

    file = models.ForeignKey(MediaFile, models.CASCADE, related_name="links", db_index=False)
    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="+", db_index=False)
    request = models.ForeignKey("jobs.Request", models.SET_NULL, null=True, related_name="+")
    source = models.CharField(max_length=64)  # a digest of the URL that the request's body gives for the file
    held_until = models.DateTimeField(null=True)

    objects = LinkQuerySet.as_manager()

    class Meta:
        indexes = [models.Index(name="link_by_owner", fields=["file", "key"])]

    def __str__(self) -> str:
        return f"Link {self.pk}"

    @classmethod
    @transaction.atomic
    def to_own(cls, key_id: int, file_digest: str, url: str) -> "Link | None":
        """Hold a file that the key already owns."""
        file = MediaFile.objects.owned_by(key_id).filter(digest=file_digest).select_for_update().first()
        return cls._hold(file, key_id, digest(url)) if file else None

    @classmethod
    @transaction.atomic
    def to_draft(cls, key_id: int, file_digest: str, url: str, mime_type: str, size: int) -> "Link":
        """Hold a new file, whose bytes are yet to be written."""
        name = f"media/{file_digest[:2]}/{file_digest}.{secrets.token_hex(8)}"
        return cls._hold(MediaFile.objects.create(name=name, mime_type=mime_type, size=size), key_id, digest(url))

    @transaction.atomic
    def lend(self, key_id: int) -> "Link | None":
        """Hold the same file for a copy of the request. None if the file is being removed."""
        file = MediaFile.objects.filter(pk=self.file_id, digest__isnull=False).select_for_update().first()
        return self._hold(file, key_id, self.source) if file else None

    def publish(self, file_digest: str) -> "Link | None":
        """List this written draft, or let it go for a twin that is listed already. None if the hold has run out."""
        while True:
            with suppress(IntegrityError), transaction.atomic():  # a twin may be listed at any moment
                draft = MediaFile.objects.filter(pk=self.file_id)
                row = Link.objects.filter(pk=self.pk)
                if not (draft.select_for_update().first() and row.held().exists()):
                    return None
                if twin := MediaFile.objects.filter(digest=file_digest).select_for_update().first():
                    row.release()
                    return self._hold(twin, self.key_id, self.source)
                draft.update(digest=file_digest)
                self.file.digest = file_digest
                return self

    @classmethod
    def _hold(cls, file: MediaFile, key_id: int, source: str) -> "Link":
        return cls.objects.create(file=file, key_id=key_id, source=source, held_until=timezone.now() + HOLD)
