"""Adds the headers that every response of the API has: a request id, and those of CORS.

A key travels in a header and never in a cookie, so no origin is ever allowed credentials.
"""

import logging
import secrets
from typing import Any

from django.conf import settings

logger = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]

PREFLIGHT = [(b"access-control-allow-methods", b"GET, POST, DELETE"), (b"access-control-max-age", b"600")]


class HeaderInjector:
    """Wraps one request's ASGI `send`, and adds the CORS and request-id headers to its response."""

    def __init__(self, scope: Any, send: Any) -> None:
        self._scope = scope
        self._send = send
        self._request_headers = dict(scope["headers"]) if settings.CORS_ORIGINS else {}
        origin = self._request_headers.get(b"origin", b"")
        allowed = "*" in settings.CORS_ORIGINS or origin.decode("latin1") in settings.CORS_ORIGINS
        self._origin = origin if allowed else b""

    @property
    def is_preflight(self) -> bool:
        """Whether this is a CORS preflight from an allowed origin. A browser sends no key with one."""
        asks = b"access-control-request-method" in self._request_headers
        return bool(self._origin) and asks and self._scope["method"] == "OPTIONS"

    async def answer_preflight(self) -> None:
        """Answers a preflight, and allows whatever headers it asked for, since each SDK has its own."""
        wanted = (b"access-control-allow-headers", self._request_headers.get(b"access-control-request-headers", b""))
        await self({"type": "http.response.start", "status": 204, "headers": [*PREFLIGHT, wanted]})
        await self({"type": "http.response.body"})

    async def __call__(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *self._id(message), *self._cors()]
        await self._send(message)

    def _id(self, message: Any) -> Headers:
        """Returns a new X-Request-Id, unless the response has one. A generation's is its own id.

        Anthropic's SDKs read it from `request-id`, on any route.
        """
        if own := next((value for name, value in message["headers"] if name.lower() == b"x-request-id"), None):
            return [(b"request-id", own)]
        request_id = f"req_{secrets.token_hex(12)}"
        if message["status"] == 500:
            logger.error("%s was a 500: %s %a", request_id, self._scope["method"], self._scope["path"][:200])
        return [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]

    def _cors(self) -> Headers:
        allow = [(b"access-control-allow-origin", self._origin), (b"access-control-expose-headers", b"*")]
        return [(b"vary", b"Origin"), *(allow if self._origin else ())] if settings.CORS_ORIGINS else []
