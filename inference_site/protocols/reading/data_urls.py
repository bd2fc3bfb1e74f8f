"""Reads a body without parsing its data URLs, or the bare base64 that Anthropic's clients send in a field `data`.

The JSON parser holds the GIL for as long as it runs, and can make thirty bytes of objects from each byte that it
reads. So long data URLs are cut out first, and it never sees more than the limit on a body's text.
"""

import binascii
import json
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

from django.conf import settings

from engine.validation import read_url
from inference_site.protocols.base import Json, ParsedRequest
from inference_site.protocols.reading.body import malformed, read_body, too_much_text

SHORTEST = 256  # bytes; a shorter one is parsed with the rest
# An escaped quote is inside a string. The group is the beginning of bare base64.
OPENING = re.compile(rb'"data(?<!\\"data)(?::[^"]{%d}|"\s{0,8}:\s{0,8}"([\w+/\\-]{%d}))' % (SHORTEST, SHORTEST))
PLAIN_HEAD = re.compile(rb"data:(?!(?i:video/jpeg))[\w/+.-]{0,100};base64,|(?!data:)")  # a list of frames isn't plain
BARE_HEAD = "data:;base64,"
CHUNK = 2**18  # characters of base64


class DataUrlReader:
    """Reads one body, in which a short placeholder stands for each long data URL."""

    def __init__(self, raw: bytes) -> None:
        self._raw = raw
        stem = f"data:{secrets.token_hex(8)}"
        self._cuts = {f"{stem}{number}": span for number, span in enumerate(self._find())}  # by placeholder

    def read(self, parse: Callable[[Json], ParsedRequest]) -> ParsedRequest:
        """Parses the body. A media part's URL may be a placeholder, and everything else is as it was sent."""
        parsed = parse(read_body(self._text()))
        used = {part.source for part in parsed.spec.media}
        if self._cuts.keys() <= used:
            return parsed
        self._cuts = {name: span for name, span in self._cuts.items() if name in used}  # the others are just text
        return self.read(parse)

    def content(self, given: str) -> bytes:
        """Returns a data URL's bytes. The usual kind is decoded in chunks, so that other threads keep running."""
        if given not in self._cuts:
            return read_url(given)
        start, end = self._cuts[given]
        if (head := PLAIN_HEAD.match(self._raw, start, end)) and self._raw.find(b"=", start, end - 2) < 0:
            digits = memoryview(self._raw)[head.end() : end]
            chunks = (digits[at : at + CHUNK] for at in range(0, len(digits), CHUNK))
            with suppress(binascii.Error):
                return b"".join(binascii.a2b_base64(chunk, strict_mode=True) for chunk in chunks)
        return read_url(self.url(given))

    def url(self, given: str) -> str:
        """Returns the URL that `given` stands for, or `given` itself if it is no placeholder."""
        if given not in self._cuts:
            return given
        start, end = self._cuts[given]
        try:
            if self._raw.find(b"\\", start, end) < 0:
                text = str(memoryview(self._raw)[start:end], "utf-8")
            else:
                text = json.loads(self._raw[start - 1 : end + 1])
        except ValueError:
            raise malformed("The body isn't valid JSON: a data URL is not a well-formed string.") from None
        return text if text.startswith("data:") else BARE_HEAD + text

    def _find(self) -> Iterable[tuple[int, int]]:
        """Yields the span of each long data URL. It stops where the text between them has passed its limit."""
        position = cut = 0
        while found := OPENING.search(self._raw, position, cut + settings.MAX_TEXT_BYTES + 2 * SHORTEST):
            if (end := self._raw.find(b'"', found.end())) < 0:
                return
            if not self._raw.endswith(b"\\", 0, end):
                start = found.start(1) if found[1] else found.start() + 1
                yield start, end
                cut += end - start + 1 - SHORTEST  # so that their number is bounded too
            position = end + 1

    def _text(self) -> bytes:
        """Returns the body with placeholders for its data URLs."""
        if len(self._raw) - sum(end - start for start, end in self._cuts.values()) > settings.MAX_TEXT_BYTES:
            raise too_much_text()
        chunks, position = [], 0
        for name, (start, end) in self._cuts.items():
            chunks += [self._raw[position:start], name.encode()]
            position = end
        return b"".join([*chunks, self._raw[position:]])
