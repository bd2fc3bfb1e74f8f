"""Tells from a request's headers who is sending its body, before any of it is read."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from django.conf import settings
from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.backends.db import SessionStore
from django.http import parse_cookie

from inference_site.accounts.models import digest
from inference_site.api.http.auth import find_key

RECENT_SECONDS = 10
MAX_RECENT = 4096


@dataclass(frozen=True)
class Uploader:
    """Whoever sends a body: a key, a user of the console, or an address with no login."""

    name: str  # the bodies of one uploader are counted together
    anonymous: bool = False


class RecentUploaders:
    """Remembers for a few seconds whose credentials these are, so that a small body costs one lookup and not two.

    It only says whose turn a body takes. The view looks the key up, and refuses one that has just been revoked.
    """

    def __init__(self) -> None:
        self._uploaders: dict[str, Uploader] = {}  # by a digest of the credentials
        self._forget_at = 0.0

    def get(self, credentials: Sequence[str]) -> Uploader | None:
        return self._uploaders.get(digest(repr(credentials))) if time.monotonic() < self._forget_at else None

    def add(self, credentials: Sequence[str], uploader: Uploader) -> None:
        if time.monotonic() >= self._forget_at or len(self._uploaders) >= MAX_RECENT:
            self._uploaders, self._forget_at = {}, time.monotonic() + RECENT_SECONDS
        self._uploaders[digest(repr(credentials))] = uploader


def api_uploader(authorization: str, x_api_key: str) -> Uploader:
    """Returns the uploader that an API key stands for. Raises `ApiError` unless the key is valid."""
    return Uploader(f"key {find_key(authorization, x_api_key).pk}")


def console_uploader(cookies: str, address: str) -> Uploader:
    """Returns the logged-in user, or else an anonymous uploader, such as one who sends the login form."""
    user_id = SessionStore(parse_cookie(cookies).get(settings.SESSION_COOKIE_NAME)).get(SESSION_KEY)
    return Uploader(f"user {user_id}") if user_id else Uploader(f"address {address}", anonymous=True)
