"""Fetches and reads one attempt's pictures and clips. They come from the storage, so all attempts see the same."""

import time

from django.conf import settings

from engine.types import BadMedia
from engine.validation import FetchRule, MediaPart, as_invalid_request, most_bytes, read_url
from inference_site.accounts.models import digest
from inference_site.common.errors import ApiError
from inference_site.media import store
from inference_site.media.limits import FETCH_SECONDS, MediaBudget
from inference_site.media.models import REFERENCE_PREFIX, MediaFile
from workers.replica.attempt import Attempt, AttemptOver
from workers.replica.database import Database


class AttemptMedia:
    """The stored files of one attempt's media parts."""

    def __init__(self, attempt: Attempt, parts: list[MediaPart], database: Database) -> None:
        self._attempt = attempt
        self._parts = parts
        self._database = database
        self._files = database.run(attempt.row.links.by_source)

    @property
    def complete(self) -> bool:
        return all(digest(part.source) in self._files for part in self._parts)

    def fetch(self) -> None:
        """Downloads and stores each URL that no attempt has yet."""
        allowance, deadline = MediaBudget(), time.monotonic() + FETCH_SECONDS
        for part in self._parts:
            self._attempt.raise_if_ended()
            with as_invalid_request(part):
                if file := self._files.get(digest(part.source)):
                    allowance.spend(file.size)
                else:
                    self._fetch(part, allowance, deadline - time.monotonic())

    def read(self, part: MediaPart) -> bytes:
        self._attempt.raise_if_ended()
        return self._files[digest(part.source)].read()

    def _fetch(self, part: MediaPart, allowance: MediaBudget, seconds: float) -> None:
        if part.source.startswith(REFERENCE_PREFIX):  # linked with the row, so the row has been erased or deleted
            raise ApiError(MediaFile.lost)
        if seconds <= 0:
            raise BadMedia(f"wasn't fetched: this request's URLs have {FETCH_SECONDS} seconds together.")
        most = min(most_bytes(part.modality), settings.MAX_MEDIA_BYTES)
        rule = FetchRule(settings.MEDIA_NETWORKS, most, min(FetchRule.seconds, round(seconds, 1)))
        content = read_url(part.source, rule)
        allowance.spend(len(content))
        self._attempt.raise_if_ended()
        row, run = self._attempt.row, self._database.run
        link = store.keep(content, part.modality, row.key_id, part.source, run)
        if not run(row.attach, link):
            raise AttemptOver
        self._files[link.source] = link.file
