"""Reads a batch's file a line at a time, and checks the fields around each body.

A fault in those fields fails the whole batch. A fault in a body is found later, and fails only its row.
"""

import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from django.conf import settings
from msgspec import Raw, Struct
from msgspec import json as fast_json

MAX_CUSTOM_ID = 512  # characters
SAMPLED_LINES = 200
ENVELOPE = 2**16  # characters that a line may have beside its body
PADDING = " \t\n\ufeff"  # files that were joined end to end have a byte-order mark where each begins
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
VERSION = re.compile(r"^/?(v1/|v2/(?=rerank))?")
ONE_A_LINE = "Each line must be one whole JSON object, with custom_id, method, url and body."


class Problem(Struct, frozen=True):
    """A fault in a batch's file, as the batch's `errors` list it."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Line(Struct, frozen=True):
    """A valid line of a batch's file, with its body still unparsed."""

    number: int  # as an editor counts
    custom_id: str
    url: str
    body: bytes


class _Envelope(Struct):
    """The fields of a line, as unparsed JSON, since a body may be huge."""

    custom_id: Raw = Raw()
    method: Raw = Raw()
    url: Raw = Raw()
    body: Raw = Raw()


class _Refused(Exception):
    """Raised for a bad line. Its arguments are a code, what is wrong with the line, and perhaps a field."""


def read_lines(stream: IO[bytes], endpoints: tuple[str, ...]) -> Iterator[Line | Problem]:
    """Yields each line, or the problem with it. Blank lines are numbered and skipped.

    Reading ends at a problem that would spoil every later line too.
    """
    text = io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape")
    longest = settings.MAX_BODY_BYTES + ENVELOPE
    seen: dict[bytes, int] = {}
    rows = 0
    for number, given in enumerate(iter(lambda: text.readline(longest + 1), ""), start=1):
        if len(given) > longest:
            yield Problem(
                "line_too_long", f"Line {number} is over the limit of {settings.MAX_BODY_BYTES} bytes.", number
            )
            return
        if not (given := given.strip(PADDING)):
            continue
        if (rows := rows + 1) > settings.MAX_BATCH_ROWS:
            message = f"Line {number} is past the limit of {settings.MAX_BATCH_ROWS} requests. Split the file."
            yield Problem("too_many_requests", message, number)
            return
        if NOT_TEXT.search(given):
            yield Problem(
                "invalid_encoding", f"Line {number} isn't UTF-8 text. Save the file as UTF-8, uncompressed.", number
            )
            return
        try:
            line = _read(given, number, endpoints)
            first = seen.setdefault(hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest(), number)
            if first != number:
                raise _Refused("duplicate_custom_id", f"repeats the custom_id of line {first}.", "custom_id")
        except _Refused as refusal:
            code, complaint, *param = refusal.args
            yield Problem(code, f"Line {number} {complaint}", number, *param)
        else:
            yield line
    if not rows:
        yield Problem("empty_file", f"The file has no requests. {ONE_A_LINE}")


def main_endpoint(stream: IO[bytes], endpoints: tuple[str, ...]) -> str | None:
    """Returns the endpoint that most of a file's first lines name, so that a bad line gets no other line blamed."""
    items = islice(read_lines(stream, endpoints), SAMPLED_LINES)
    urls = Counter(item.url for item in items if isinstance(item, Line))
    return max(urls, key=urls.__getitem__, default=None)


def find_endpoint(url: str, endpoints: Iterable[str]) -> str | None:
    """Returns the endpoint that a URL names. Azure's clients leave out the version, and Cohere's have another."""
    name = VERSION.sub("", url)
    return next((path for path in endpoints if VERSION.sub("", path) == name), None)


def _read(given: str, number: int, endpoints: tuple[str, ...]) -> Line:
    fields = _split(given)
    for name in _Envelope.__struct_fields__:
        if fields.get(name, b"") in (b"", b"null"):
            raise _Refused("missing_required_parameter", f"has no {name}. {ONE_A_LINE}", name)
    custom_id, method, url = (_text(fields[name]) for name in ("custom_id", "method", "url"))
    if not 0 < len(custom_id) <= MAX_CUSTOM_ID:
        complaint = f"must have a custom_id that is a string, in quotes, of 1 to {MAX_CUSTOM_ID} characters."
        raise _Refused("invalid_custom_id", complaint, "custom_id")
    if method.upper() != "POST":
        raise _Refused("invalid_method", 'must have the method "POST".', "method")
    if (endpoint := find_endpoint(url, endpoints)) is None:
        raise _Refused("mismatched_url", f"must have the url {' or '.join(endpoints)}, not {url[:100]!a}.", "url")
    return Line(number, custom_id, endpoint, fields["body"])


def _split(given: str) -> dict[str, bytes]:
    """Returns the JSON of each of a line's fields, or raises `_Refused`."""
    if given.startswith("["):
        raise _Refused("invalid_json_line", f"begins a JSON array, and the file must be JSON Lines. {ONE_A_LINE}")
    with suppress(ValueError, RecursionError):
        envelope = fast_json.decode(given, type=_Envelope)
        return {name: bytes(getattr(envelope, name)) for name in _Envelope.__struct_fields__}
    # Python and JavaScript write NaN and halves of surrogate pairs, which in a body must cost only that row.
    try:
        if len(given) <= settings.MAX_TEXT_BYTES and isinstance(fields := json.loads(given), dict):
            return {name: json.dumps(value).encode() for name, value in fields.items()}
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise _Refused("invalid_json_line", f"isn't valid JSON: {cause}. {ONE_A_LINE}") from None
    except (ValueError, RecursionError):
        raise _Refused("invalid_json_line", "is nested too deep, or has a number that is too long.") from None
    raise _Refused("invalid_json_line", f"isn't a JSON object. {ONE_A_LINE}")


def _text(field: Any) -> str:
    """Returns the string that this JSON holds, or an empty one if it holds anything else."""
    with suppress(ValueError):
        return fast_json.decode(field, type=str)
    return ""
