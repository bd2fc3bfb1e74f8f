"""Reads a body and takes its pictures and clips out: their bytes go to the media store, and references stay behind."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from django.conf import settings
from msgspec import structs

from engine.types import BadMedia, InvalidRequest
from engine.validation import MediaPart, as_invalid_request
from inference_site.files.models import File
from inference_site.jobs.dispatch import only_model_name
from inference_site.jobs.spec import sent_name
from inference_site.media import store
from inference_site.media.limits import MAX_PARTS, MAX_URL_LENGTH, MediaBudget
from inference_site.media.models import REFERENCE_PREFIX, Link, MediaFile
from inference_site.protocols.base import ApiProtocol, Json, ParsedRequest
from inference_site.protocols.history import History
from inference_site.protocols.reading.body import read_body, too_much_text
from inference_site.protocols.reading.data_urls import DataUrlReader

REFERENCE = re.compile(rf"{REFERENCE_PREFIX}([0-9a-f]{{64}})")
NO_URL = f'must have a URL that begins "https://", "http://", "{REFERENCE_PREFIX}" or, say, "data:image/jpeg;base64,".'


def parse_body(protocol: ApiProtocol, body: Json, key_id: int) -> ParsedRequest:
    """Parses a body for one key, whose stored requests it may name, and whose only model it may leave unnamed."""
    parsed = protocol.parse(body, History(key_id))
    return parsed if parsed.model_name else structs.replace(parsed, model_name=only_model_name(key_id))


class Intake:
    """Reads one body. Whoever made it must release the `links` that no stored request takes over."""

    def __init__(self, key_id: int, precheck: Callable[[str], object]) -> None:
        self.links: list[Link] = []
        self.abandoned = False
        self._key_id = key_id
        self._precheck = precheck
        self._allowance = MediaBudget()
        self._files: dict[str, File] = {}  # by the field of their part

    def read(self, raw: bytes, protocol: ApiProtocol) -> ParsedRequest:
        """Parses a body and stores its media. Before that, `precheck` gets the model's name, and may raise."""
        if (media := protocol.media) is None:
            if len(raw) > settings.MAX_TEXT_BYTES:
                raise too_much_text()
            return parse_body(protocol, read_body(raw), self._key_id)

        def parse(body: Json) -> ParsedRequest:
            media.replace(body, self._find_files(media.file_ids(body)))
            return parse_body(protocol, body, self._key_id)

        parsed = (reader := DataUrlReader(raw)).read(parse)
        if not (parts := parsed.spec.media):
            return parsed
        self._precheck(parsed.model_name)
        stored = []
        for found in takewhile(lambda _: not self.abandoned, parts):
            part = replace(found, field=sent_name(found.field, parsed.spec.field_names))
            with as_invalid_request(part):
                stored.append(replace(part, source=self._store(part, reader)))
        media.replace(parsed.body, stored)
        return parse_body(protocol, parsed.body, self._key_id)  # so that the spec has the references too

    def _find_files(self, file_ids: dict[str, Any]) -> Iterator[MediaPart]:
        """Yields the picture or clip that each of these parts names."""
        for count, (field, file_id) in enumerate(file_ids.items()):
            if count == MAX_PARTS:
                raise InvalidRequest(f"A request has at most {MAX_PARTS} pictures and clips.", field)
            file = File.objects.owned_by(self._key_id).named(file_id) if isinstance(file_id, str) else None
            if file is None:
                raise InvalidRequest(
                    f"The file_id of {field} must name a picture or clip that this key uploaded.", field
                )
            self._files[field] = file
            yield MediaPart(field, "image" if file.is_picture else "video", MediaFile(digest=file.digest).reference)

    def _store(self, part: MediaPart, reader: DataUrlReader) -> str:
        """Stores or links a part's media, and returns the URL to keep in its place."""
        url = part.source
        scheme = url[:8].lower()
        if scheme.startswith(("http://", "https://")):
            if len(url) > MAX_URL_LENGTH:
                raise BadMedia(f"has a URL of {len(url)} characters, and the limit is {MAX_URL_LENGTH}.")
            return url  # a worker fetches it
        if file := self._files.get(part.field):
            self._allowance.spend(file.size)
            self.links.append(link := Link.to_own(self._key_id, file.digest, url) or self._copy(file, part.modality))
        elif scheme.startswith("data:"):
            content = reader.content(url)
            self._allowance.spend(len(content))
            self.links.append(link := store.keep(content, part.modality, self._key_id))
        elif found := REFERENCE.fullmatch(url):
            if not (own := Link.to_own(self._key_id, found[1], url)):
                raise BadMedia("refers to media that no stored request of this key has. Send the bytes again.")
            self.links.append(link := own)
            self._allowance.spend(link.file.size)
        else:
            raise BadMedia(NO_URL)
        return link.file.reference

    def _copy(self, file: File, modality: str) -> Link:
        """Copies an uploaded file into the media store, so that the request doesn't depend on the file's life."""
        try:
            return store.keep(file.read(), modality, self._key_id)
        except BadMedia as error:
            raise BadMedia(f"names a file that can't be used as a picture or a clip: it {error}") from error
