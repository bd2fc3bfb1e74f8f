"""Fetches an http(s) URL. It connects only to addresses that a `FetchRule` permits, and one deadline ends all waits.

Errors repeat nothing that a server sent but its status, and no address that a name resolved to.
"""

import base64
import io
import socket
import ssl
import string
import threading
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from engine.media.fetch_rule import FetchRule
from engine.media.limits import check_bytes
from engine.types.errors import BadMedia

PORTS = {"http": 80, "https": 443}
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": "inference-site/0.1 (media fetcher)", "Accept": "*/*", "Connection": "close"}
CHUNK_BYTES = 2**16
CUT_SHORT = "can't be fetched: the answer was cut short."


def download(url: str, rule: FetchRule) -> bytes:
    """Returns the body at a URL, following redirects. Raises `BadMedia`."""
    deadline = time.monotonic() + rule.seconds
    try:
        for _ in range(rule.redirects + 1):
            with _get(urlsplit(url), rule, deadline) as response:
                location = response.getheader("Location")
                if response.status not in REDIRECTS or not location:
                    return _body(response, rule.max_bytes)
                url = urljoin(url, quote(location, string.punctuation, "latin-1"))
    except BadMedia:
        raise
    except TimeoutError as error:
        raise BadMedia(f"can't be fetched within the limit of {rule.seconds:g} seconds.") from error
    except socket.gaierror as error:
        raise BadMedia("can't be fetched: its host name isn't known.") from error
    except ssl.SSLCertVerificationError as error:
        raise BadMedia("can't be fetched: its server's certificate isn't valid for it.") from error
    except OSError as error:
        raise BadMedia("can't be fetched: the connection failed.") from error
    except (HTTPException, zlib.error) as error:
        raise BadMedia("can't be fetched: the answer is broken.") from error
    except ValueError as error:
        raise BadMedia("isn't a valid URL, or redirects to one that isn't.") from error
    raise BadMedia(f"can't be fetched: it redirects more than {rule.redirects} times.")


@contextmanager
def _get(url: SplitResult, rule: FetchRule, deadline: float) -> Iterator[HTTPResponse]:
    """Sends one GET request, and yields the response once its headers have come."""
    if url.scheme not in PORTS:
        raise BadMedia("redirects to a URL that isn't http:// or https://.")
    host = (url.hostname or "").encode("idna").decode()
    if not host or not host.isprintable() or " " in host:
        raise ValueError("no usable host")
    connection = _connect(host, PORTS[url.scheme] if url.port is None else url.port, rule, deadline)
    try:
        connection.settimeout(_seconds_left(deadline))
        if url.scheme == "https":
            connection = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
            connection.settimeout(_seconds_left(deadline))
        _send_request(connection, url, host)
        reader: Any = _DeadlineReader(connection, deadline)
        with HTTPResponse(reader, method="GET") as response:
            response.begin()
            while response.status in (102, 103):  # hints that come before the answer
                response.headers = None  # type: ignore[assignment]
                response.begin()
            yield response
    finally:
        connection.close()


def _send_request(connection: socket.socket, url: SplitResult, host: str) -> None:
    client, headers = HTTPConnection(host, url.port or PORTS[url.scheme]), dict(HEADERS)
    client.sock, client.default_port = connection, PORTS[url.scheme]  # given a socket, it opens none of its own
    if url.username is not None:
        credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
    target = quote((url.path or "/") + ("?" + url.query if url.query else ""), string.punctuation)
    client.request("GET", target, headers=headers)


def _connect(host: str, port: int, rule: FetchRule, deadline: float) -> socket.socket:
    """Connects to the first of the host's permitted addresses that answers.

    The name is resolved once, so it can't stand for one address when checked and another when used.
    """
    found = [(family, address) for family, *_, address in _resolve(host, port, deadline) if rule.permits(address[0])]
    if not found:
        raise BadMedia("leads to an address that isn't public. Send it as a data URL, or ask the operator to allow it.")
    for tried, (family, address) in enumerate(found):
        connection = None
        try:
            connection = socket.socket(family, socket.SOCK_STREAM)
            # Each address gets a share of the time, so that a dead one leaves time for the others.
            connection.settimeout(_seconds_left(deadline) / min(len(found) - tried, 4))
            connection.connect(address)
            return connection
        except OSError as error:
            failure = error
            if connection:
                connection.close()
    raise failure


def _resolve(host: str, port: int, deadline: float) -> list[Any]:
    """Looks a host up before the deadline. That takes a thread, since the resolver has no timeout."""
    answer: Future[list[Any]] = Future()

    def ask() -> None:
        try:
            answer.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="resolve", daemon=True).start()
    return answer.result(_seconds_left(deadline))


def _body(response: HTTPResponse, max_bytes: int) -> bytes:
    if response.status not in (200, 203):
        raise BadMedia(f"can't be fetched: its server answered with status {response.status}.")
    check_bytes(response.length or 0, max_bytes)
    body = io.BytesIO()
    while chunk := response.read1(CHUNK_BYTES):
        body.write(chunk)
        check_bytes(body.tell(), max_bytes)
    if response.length:
        raise BadMedia(CUT_SHORT)
    # An object store sends what was uploaded compressed, whatever we accept.
    if response.getheader("Content-Encoding", "").lower() in ("gzip", "x-gzip", "deflate"):
        return _inflated(body.getvalue(), max_bytes)
    return body.getvalue()


def _inflated(body: bytes, max_bytes: int) -> bytes:
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # under either header
    content = inflater.decompress(body, max_bytes + 1)
    check_bytes(len(content), max_bytes)
    if not inflater.eof:
        raise BadMedia(CUT_SHORT)
    return content


def _seconds_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


class _DeadlineReader(io.RawIOBase):
    """A socket for `HTTPResponse` to read, with a deadline. A plain timeout would restart with every byte."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection = connection
        self._deadline = deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, CHUNK_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._connection.settimeout(_seconds_left(self._deadline))
        return self._connection.recv_into(buffer)
