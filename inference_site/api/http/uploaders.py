"""Tells from a request's headers who is sending its body, before any of it is read."""

from dataclasses import dataclass

from django.conf import settings
from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.backends.db import SessionStore
from django.http import parse_cookie

from inference_site.api.http.auth import find_key


@dataclass(frozen=True)
class Uploader:
    """Whoever sends a body: a key, a user of the console, or an address with no login."""

    name: str  # the bodies of one uploader are counted together
    anonymous: bool = False


def api_uploader(authorization: str, x_api_key: str) -> Uploader:
    """Returns the uploader that an API key stands for. Raises `ApiError` unless the key is valid."""
    return Uploader(f"key {find_key(authorization, x_api_key).pk}")


def console_uploader(cookies: str, address: str) -> Uploader:
    """Returns the logged-in user, or else an anonymous uploader, such as one who sends the login form."""
    user_id = SessionStore(parse_cookie(cookies).get(settings.SESSION_COOKIE_NAME)).get(SESSION_KEY)
    return Uploader(f"user {user_id}") if user_id else Uploader(f"address {address}", anonymous=True)
