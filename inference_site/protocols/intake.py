"""Reads a body and takes its pictures and clips out: their bytes go to the media store, and references stay behind."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from django.conf import settings

from engine.types import BadMedia, InvalidRequest
from engine.validation import MODALITIES, MediaPart, blaming
from inference_site.files import store as files
from inference_site.files.models import File
from inference_site.jobs.models import Kind
from inference_site.media import store
from inference_site.media.limits import MAX_PARTS, MAX_URL_LENGTH, Allowance
from inference_site.media.models import REFERENCE_PREFIX, Link, MediaFile
from inference_site.protocols.body import read_body, too_much_text
from inference_site.protocols.data_urls import ChatBody
from inference_site.protocols.parsing import Order, parse
from inference_site.storage.blobs import storing

REFERENCE = re.compile(rf"{REFERENCE_PREFIX}([0-9a-f]{{64}})")
NO_URL = f'must have a URL that begins "https://", "http://", "{REFERENCE_PREFIX}" or, say, "data:image/jpeg;base64,".'


def file_parts(body: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The parts that name an uploaded file, each with its field. The body hasn't been checked yet."""
    messages = body.get("messages")
    for position, message in enumerate(messages if isinstance(messages, list) else ()):
        content = message.get("content") if isinstance(message, dict) else None
        for place, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(part, dict) and part.get("type") == "file":
                yield f"messages[{position}].content[{place}]", part


class Intake:
    """For one body. Whoever made it lets go of the `links` that no stored request takes over."""

    def __init__(self, key_id: int) -> None:
        self.links: list[Link] = []
        self.abandoned = False
        self._key_id = key_id
        self._allowance = Allowance()
        self._files: dict[str, File] = {}  # by the field of their part

    def read(
        self, raw: bytes, kind: Kind, precheck: Callable[[Order], object] = lambda _: None
    ) -> tuple[dict[str, Any], Order]:
        """Returns the body to store, and what it asks for. `precheck` may refuse it before any media is touched."""
        if kind == Kind.COMPLETION:
            if len(raw) > settings.MAX_TEXT_BYTES:
                raise too_much_text()
            return (body := read_body(raw)), parse(body, chat=False)
        chat = ChatBody(raw)
        body, order = chat.read(self._find_files)
        if not order.media:
            return body, order
        precheck(order)
        contents = (message["content"] for message in body["messages"] if isinstance(message.get("content"), list))
        entries = [entry for content in contents for entry in content if entry["type"] in MODALITIES]
        for part, entry in zip(order.media, entries, strict=True):
            if self.abandoned:
                break
            with blaming(part):
                url = self._take(part, chat)
            given = entry[entry["type"]]
            entry[entry["type"]] = {**given, "url": url} if isinstance(given, dict) else url
        return body, parse(body, chat=True)

    def _find_files(self, body: dict[str, Any]) -> None:
        """Make each file part the picture or clip that it names."""
        for count, (field, part) in enumerate(file_parts(body)):
            if count == MAX_PARTS:
                raise InvalidRequest(f"A request has at most {MAX_PARTS} pictures and clips.", field)
            file_id = part["file"].get("file_id") if isinstance(part.get("file"), dict) else None
            file = File.objects.owned_by(self._key_id).named(file_id) if isinstance(file_id, str) else None
            if file is None:
                raise InvalidRequest(f"{field}.file.file_id must name a picture or clip that this key uploaded.", field)
            self._files[field] = file
            part.clear()
            kind = "image_url" if file.is_picture else "video_url"
            part.update({"type": kind, kind: {"url": MediaFile(digest=file.digest).reference}})

    def _take(self, part: MediaPart, chat: ChatBody) -> str:
        """Returns the URL to store."""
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
            content = chat.content(url)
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
        """Into the media store, so that the request doesn't depend on the file's life."""
        try:
            with storing(), files.open_file(file) as stream:
                return store.keep(stream.read(), modality, self._key_id)
        except BadMedia as error:
            raise BadMedia(f"names a file that can't be used as a picture or a clip: it {error}") from error
