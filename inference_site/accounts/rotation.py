"""Gives a key a new secret, made here or imported. The key's row stays, and with it its work, limits and usage."""

import re
from datetime import timedelta

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from inference_site.accounts import console_keys
from inference_site.accounts.models import ApiKey, RetiredSecret, digest
from inference_site.common.changes import in_words

MAX_OVERLAP = timedelta(days=90)
SHORTEST, LONGEST = 8, 512
SECRET = re.compile(rf"[!-~]{{{SHORTEST},{LONGEST}}}")  # what fits in a header as it is


def check_import(secret: str, key: ApiKey | None = None) -> None:
    """Raises `ValidationError` unless a new key, or this one, may take the secret. The message never quotes it."""
    if not SECRET.fullmatch(secret):
        raise ValidationError(f"A secret has {SHORTEST} to {LONGEST} characters of ASCII, and no spaces.")
    if secret.startswith(console_keys.PREFIX):
        raise ValidationError(f"A secret can't begin with “{console_keys.PREFIX}”, as the console's tokens do.")
    if ApiKey.objects.filter(digest=digest(secret)).exists():
        raise ValidationError("A key already has this secret.")
    if RetiredSecret.objects.filter(digest=digest(secret)).exclude(key=key.pk if key else None).exists():
        raise ValidationError("Another key had this secret until it was rotated.")


def describe_rotation(overlap: timedelta) -> str:
    """Returns the history's words for a rotation that has just been made."""
    fate = f"works until {in_words(timezone.now() + overlap)}" if overlap else "stopped at once"
    return f"Rotated its secret, and the old one {fate}"


@transaction.atomic
def rotate(key: ApiKey, overlap: timedelta = timedelta(), secret: str | None = None) -> str:
    """Gives the key this secret or a new one, and returns it. Raises `ValidationError`.

    The present secret works for `overlap` longer, and no earlier one outlasts it.
    """
    key.refresh_from_db(from_queryset=ApiKey.objects.select_for_update(no_key=True))
    if not key.has_secret:
        raise ValidationError("A console user's key has no secret, so it can't be rotated.")
    if secret:
        check_import(secret, key)
        key.retired_secrets.filter(digest=digest(secret)).delete()
    until = timezone.now() + overlap
    key.retired_secrets.filter(works_until__gt=until).update(works_until=until)
    key.retired_secrets.create(digest=key.digest, works_until=until)
    return key.issue(secret)
