"""Lets a page of the console call the API as any app does, with a short-lived token for its user's own key."""

import secrets
from datetime import timedelta
from typing import Any

from django.core import signing

from inference_site.accounts.models import ApiKey

PREFIX = "console."
LIFE = timedelta(minutes=15)  # a large upload is authenticated again at its end


def own_key(user: Any) -> ApiKey:
    """It has no secret, so only tokens stand for it."""
    defaults = {"name": f"Console: {user.username}"[:100], "digest": secrets.token_hex(32)}
    return ApiKey.objects.get_or_create(owner=user, defaults=defaults)[0]


def may_call(user: Any) -> bool:
    return user.is_staff and (user.has_perm("jobs.add_request") or user.has_perm("batches.add_batch"))


def issue_token(user: Any) -> str:
    return PREFIX + signing.dumps(own_key(user).pk, salt=PREFIX)


def key_of(token: str) -> ApiKey | None:
    if not token.startswith(PREFIX):
        return None
    try:
        pk = signing.loads(token.removeprefix(PREFIX), salt=PREFIX, max_age=LIFE)
    except signing.BadSignature:
        return None
    key = ApiKey.objects.usable().filter(pk=pk).first()
    return key if key and key.owner and may_call(key.owner) else None
