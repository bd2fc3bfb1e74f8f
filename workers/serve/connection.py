"""Puts deadlines and a size limit on clients' connections."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Longer than proxies keep an idle connection, so that we never close one as it is reused. Caddy keeps it for 2 minutes.
KEEP_ALIVE_SECONDS = 620
HEAD_SECONDS = 30  # for a request's line and headers, and for the rest of a body that has been refused
MAX_HEAD_BYTES = 2**16
UNREAD_SECONDS = 600  # for a client to read on, once the buffers towards it are full


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a deadline whenever it waits for the client outside a request's body."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # for "reading" and for "writing"
        self._head_bytes: int | None = None  # of a request's line and headers, while they are arriving

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline("reading", KEEP_ALIVE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._set_deadline("reading", None)
        self._set_deadline("writing", None)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's line and headers pass the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        if self.cycle is None or self.cycle.response_complete:
            self._set_deadline("reading", HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._set_deadline("reading", None)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.cycle.response_complete:
            self._set_deadline("reading", KEEP_ALIVE_SECONDS)

    def on_response_complete(self) -> None:
        """Starts the wait for the next request, or for the rest of a body that has been refused.

        Such a body is read and discarded for a while, since closing at once could keep the refusal from its sender.
        """
        super().on_response_complete()
        if self.cycle.response_complete:
            self._set_deadline("reading", HEAD_SECONDS if self.cycle.more_body else KEEP_ALIVE_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_deadline("writing", UNREAD_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._set_deadline("writing", None)

    def _set_deadline(self, what: str, seconds: float | None) -> None:
        """Replaces a deadline, or lifts it if `seconds` is None. The connection is dropped when one passes."""
        if earlier := self._deadlines.pop(what, None):
            earlier.cancel()
        if seconds is not None:
            self._deadlines[what] = self.loop.call_later(seconds, self.transport.abort)
