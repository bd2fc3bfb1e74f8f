"""Stored pictures and clips, and their links. A key owns a file for as long as one of its requests links to it.

A file can be found by its digest only while it is written and wanted. Linking and unlisting both lock its row, so a
file that is being removed gets no new link.
"""

import secrets
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from pathlib import PurePath

from django.db import IntegrityError, models, transaction
from django.db.models import Q
from django.utils import timezone

from inference_site.accounts.models import ApiKey, digest
from inference_site.common.errors import NO_STORAGE, ApiError, Failure
from inference_site.storage.blobs import Blob

HOLD = timedelta(minutes=10)  # how long a link waits for its request to be stored, should its process die
REFERENCE_PREFIX = "/v1/media/"


class MediaFileQuerySet(models.QuerySet["MediaFile"]):
    """Finds media by its owner, and links to it."""

    def owned_by(self, key_id: int) -> "MediaFileQuerySet":
        """Returns the files that a stored request of this key links to."""
        used = Link.objects.filter(file=models.OuterRef("pk"), key=key_id, request__isnull=False)
        return self.filter(models.Exists(used))

    @transaction.atomic(savepoint=False)
    def hold(self, key_id: int, source: str) -> "Link | None":
        """Locks the first of these files, and returns a new held link to it. Returns None if there is no file."""
        if (file := self.select_for_update().first()) is None:
            return None
        return Link.objects.create(file=file, key_id=key_id, source=source, held_until=timezone.now() + HOLD)


class MediaFile(Blob):
    """One picture or clip, shared by all the requests that have the same bytes."""

    lost = Failure(500, "media_lost", "A stored picture or clip is missing or damaged. Send its bytes again.")

    name = models.CharField(max_length=100)  # in the storage
    digest = models.CharField(max_length=64, null=True, unique=True)  # SHA-256; None while it is written or removed
    mime_type = models.CharField(max_length=64)  # from its header, never from the client

    objects = MediaFileQuerySet.as_manager()

    @property
    def sha256(self) -> str:
        """The digest, read from the name, since an unlisted file's column is empty."""
        return PurePath(self.name).stem

    @property
    def reference(self) -> str:
        """The URL that stands for this file in a request's body."""
        return f"{REFERENCE_PREFIX}{self.digest}"

    def unlist(self) -> None:
        """Stops the file from being found by its digest, so that the same bytes can be stored under a new name."""
        MediaFile.objects.filter(pk=self.pk).update(digest=None)

    @transaction.atomic
    def unlist_if_unused(self) -> bool:
        """Unlists the file if all its links are loose, and otherwise deletes the loose ones.

        An unlisted file keeps its links, since they are how a sweep finds it if this process dies.
        """
        if not MediaFile.objects.filter(pk=self.pk).select_for_update().first():
            return False
        loose = list(self.links.loose().select_for_update().values_list("pk", flat=True))
        if self.links.exclude(pk__in=loose).exists():
            self.links.filter(pk__in=loose).delete()
            return False
        self.unlist()
        return True

    def sweep_after(self, delay: timedelta) -> None:
        self.links.update(held_until=timezone.now() + delay)


class LinkQuerySet(models.QuerySet["Link"]):
    """Finds links by their state, and changes it."""

    def held(self, links: Collection["Link"]) -> "LinkQuerySet":
        """Selects those of these links that are still waiting for their request to be stored."""
        return self.filter(pk__in=[link.pk for link in links], request=None, held_until__gt=timezone.now())

    def loose(self) -> "LinkQuerySet":
        """Returns the links that keep their file no longer: they have no request, and no hold."""
        return self.filter(Q(held_until=None) | Q(held_until__lte=timezone.now()), request=None)

    def release(self) -> int:
        """Makes these links loose, which leaves their files to the next sweep."""
        return self.update(request=None, held_until=None)

    def by_source(self) -> "dict[str, MediaFile]":
        """Returns the linked files, each under the digest of the URL that the body gives for it."""
        return {link.source: link.file for link in self.select_related("file")}


class Link(models.Model):
    """Ties a file to a key and a request, which keeps the file and gives the key access to it.

    A link starts out held, and is then attached to a request. It is loose once it is released or its hold runs out.
    """

    file = models.ForeignKey(MediaFile, models.CASCADE, related_name="links", db_index=False)
    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="+", db_index=False)
    request = models.ForeignKey("jobs.Request", models.SET_NULL, null=True, related_name="+")
    source = models.CharField(max_length=64)  # a digest of the URL that the request's body gives for the file
    held_until = models.DateTimeField(null=True)

    objects = LinkQuerySet.as_manager()

    class Meta:
        indexes = [models.Index(name="link_by_owner", fields=["file", "key"])]

    @staticmethod
    def to_own(key_id: int, file_digest: str, url: str) -> "Link | None":
        """Returns a held link to the file with this digest, or None unless the key already owns it."""
        return MediaFile.objects.owned_by(key_id).filter(digest=file_digest).hold(key_id, digest(url))

    @staticmethod
    @transaction.atomic
    def to_draft(key_id: int, file_digest: str, url: str, mime_type: str, size: int) -> "Link":
        """Returns a held link to a new file, whose bytes are yet to be written."""
        name = f"media/{file_digest[:2]}/{file_digest}.{secrets.token_hex(8)}"
        file = MediaFile.objects.create(name=name, mime_type=mime_type, size=size)
        return file.links.create(key_id=key_id, source=digest(url), held_until=timezone.now() + HOLD)

    @staticmethod
    def attach(links: Collection["Link"], request_id: str) -> None:
        """Gives held links to a request. Raises `ApiError` if storing them took so long that a hold ran out."""
        if links and Link.objects.held(links).update(request=request_id, held_until=None) < len(links):
            raise ApiError(NO_STORAGE)

    def lend(self, key_id: int) -> "Link | None":
        """Returns a held link to the same file, for a copy of the request, or None if the file is being removed."""
        return MediaFile.objects.filter(pk=self.file_id, digest__isnull=False).hold(key_id, self.source)

    def publish(self) -> "Link | None":
        """Lists this link's written draft, and returns the link to use, or None if the hold has run out.

        If a file with the same bytes is listed already, the draft is released, and the link is a new one to that file.
        """
        while True:
            with suppress(IntegrityError), transaction.atomic():  # a duplicate may be listed at any moment
                draft = MediaFile.objects.filter(pk=self.file_id)
                if not (draft.select_for_update().first() and Link.objects.held([self]).exists()):
                    return None
                if link := MediaFile.objects.filter(digest=self.file.sha256).hold(self.key_id, self.source):
                    Link.objects.filter(pk=self.pk).release()
                    return link
                draft.update(digest=self.file.sha256)
                self.file.digest = self.file.sha256
                return self
