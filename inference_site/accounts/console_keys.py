"""Lets a page of the console call the API as any app does, with a short-lived token for its user's own key.

A token names the session that asked for it, and is good only while that session is logged in.
"""

import secrets
from datetime import timedelta
from typing import Any

from django.contrib.auth import get_user
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.core import signing
from django.http import HttpRequest

from inference_site.accounts.models import LIMITS, SEALED, ApiKey

PREFIX = "console."
LIFE = timedelta(minutes=15)  # a large upload is authenticated again at its end
SESSION_PREFIX_LENGTH = 12  # of 32. Scripts can read a token, so it holds enough to find the session but not to use it


def own_key(user: Any) -> ApiKey:
    """Returns the key that this user's work runs under. Raises `ApiError` if that key may run nothing."""
    key = _ensure_key(user)
    key.require_inference()
    return key


def sealed_key(user: Any) -> ApiKey:
    """Returns the key for a user's work on content that they may not read. Raises `ApiError` if it may run nothing.

    It has their own key's team and limits. But it has no owner, so no token stands for it, and no page trusts it.
    """
    own = own_key(user)
    same = {name: getattr(own, name) for name in ("team", "allowed_models", "store_no_content", "expires_at", *LIMITS)}
    defaults = {"name": f"{own.name[:90]} (trials)", **same}
    key = ApiKey.objects.update_or_create(digest=f"{SEALED}{own.pk}", defaults=defaults)[0]
    key.require_inference()
    return key


def may_call(user: Any) -> bool:
    """Tells whether this user may send requests or batches from the console."""
    return user.is_staff and (user.has_perm("jobs.add_request") or user.has_perm("batches.add_batch"))


def issue_token(request: HttpRequest) -> str:
    """Returns a signed token that stands for the logged-in user's key, for `LIFE` at most."""
    assert request.session.session_key
    claims = {"key": _ensure_key(request.user).pk, "session": request.session.session_key[:SESSION_PREFIX_LENGTH]}
    return PREFIX + signing.dumps(claims, salt=__name__)


def key_of(token: str) -> ApiKey | None:
    """Returns the key that a console token stands for, or None if the token, its session or its user isn't valid."""
    if not token.startswith(PREFIX):
        return None
    try:
        claims = signing.loads(token.removeprefix(PREFIX), salt=__name__, max_age=LIFE)
    except signing.BadSignature:
        return None
    user = _logged_in_user(claims["session"])
    return ApiKey.objects.usable().filter(pk=claims["key"], owner=user).first() if may_call(user) else None


def _ensure_key(user: Any) -> ApiKey:
    """Finds or creates the user's key. It has no secret, so only tokens stand for it."""
    defaults = {"name": f"Console: {user.username}"[:100], "digest": secrets.token_hex(32)}
    return ApiKey.objects.get_or_create(owner=user, defaults=defaults)[0]


def _logged_in_user(session_prefix: str) -> Any:
    """Returns the session's user, after Django's own checks of its expiry, the user and their password."""
    sessions = Session.objects.filter(session_key__startswith=session_prefix)
    request = HttpRequest()
    request.session = SessionStore(sessions.values_list("session_key", flat=True).first())
    return get_user(request)
