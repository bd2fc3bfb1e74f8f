"""Takes the pictures and clips out of a chat: their bytes go to the file storage, and references take their place.

It runs on the upload threads, so only as many large bodies are in memory as there are of those. The rest wait on disk.
"""

import asyncio
import re
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import IO, Any

from django.db import DatabaseError, InterfaceError, close_old_connections

from engine.errors import BadMedia
from engine.inputs.parts import MODALITIES, MediaPart
from inference_site.api.data_urls import ChatBody
from inference_site.api.parsing import Order, parse
from inference_site.jobs.threads import on_database_thread
from inference_site.media import store
from inference_site.media.limits import MAX_URL_LENGTH, Allowance, blaming
from inference_site.media.models import REFERENCE_PREFIX, Link

REFERENCE = re.compile(rf"{REFERENCE_PREFIX}([0-9a-f]{{64}})")
NO_URL = f'must have a URL that begins "https://", "http://", "{REFERENCE_PREFIX}" or, say, "data:image/jpeg;base64,".'


class Intake:
    """On leaving it, the links that no stored request has taken over are let go."""

    def __init__(self, key_id: int, threads: Executor) -> None:
        self.links: list[Link] = []
        self._key_id = key_id
        self._threads = threads
        self._allowance = Allowance()
        self._work: Future[tuple[dict[str, Any], Order]] | None = None
        self._abandoned = False

    async def __aenter__(self) -> "Intake":
        return self

    async def __aexit__(self, *_: object) -> None:
        self._abandoned = True
        if self._work and not self._work.done():  # the client hung up
            await asyncio.gather(asyncio.wrap_future(self._work), return_exceptions=True)
        if self.links:
            with suppress(DatabaseError, InterfaceError):  # the holds run out by themselves
                await on_database_thread(Link.objects.among(self.links).held().release)

    async def read(self, file: IO[bytes]) -> tuple[dict[str, Any], Order]:
        self._work = self._threads.submit(self._read, file)
        return await asyncio.wrap_future(self._work)

    def _read(self, file: IO[bytes]) -> tuple[dict[str, Any], Order]:
        close_old_connections()
        file.seek(0)
        chat = ChatBody(file.read())
        body, order = chat.read()
        contents = (message["content"] for message in body["messages"] if isinstance(message.get("content"), list))
        entries = [entry for content in contents for entry in content if entry["type"] in MODALITIES]
        for part, entry in zip(order.media, entries, strict=True):
            if self._abandoned:
                break
            with blaming(part):
                url = self._take(part, chat)
            given = entry[entry["type"]]
            entry[entry["type"]] = {**given, "url": url} if isinstance(given, dict) else url
        return body, parse(body, chat=True)

    def _take(self, part: MediaPart, chat: ChatBody) -> str:
        """Returns the URL to store."""
        url = part.source
        scheme = url[:8].lower()
        if scheme.startswith(("http://", "https://")):
            if len(url) > MAX_URL_LENGTH:
                raise BadMedia(f"has a URL of {len(url)} characters, and the limit is {MAX_URL_LENGTH}.")
            return url  # a worker fetches it
        if scheme.startswith("data:"):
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
