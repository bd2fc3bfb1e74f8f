"""Sets up the first API key and the admin's password.

A secret that is given is applied whenever its value changes. One that isn't given is generated, only once.
"""

import logging
import secrets
from collections.abc import Sequence

from django.contrib.auth.hashers import check_password, make_password
from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from inference_site.accounts.models import ApiKey, AppliedPassword

logger = logging.getLogger(__name__)

ADMIN = "admin"


def ensure_first_key(given: str | None) -> str | None:
    """Creates the first key, or gives it a new secret. Returns the secret if it had to be generated."""
    key = ApiKey.objects.filter(first=True).first() or ApiKey(name="First key", first=True)
    if not given:
        return None if key.pk else key.issue()
    if not ApiKey.objects.given(given).exists():  # so a restart undoes neither a revocation nor a rotation
        key.revoked, key.listed = False, None
        if key.state == "expired":
            key.expires_at = None
        key.issue(given)
        key.retired_secrets.update(works_until=timezone.now())
    return None


@transaction.atomic
def ensure_listed_keys(given: Sequence[str]) -> None:
    """Makes these secrets work, and revokes the keys that an earlier list had and this one doesn't.

    A key that comes back to the list is restored, unless it was an operator who revoked it.
    """
    listed = ApiKey.objects.given(*given)
    if not listed.filter(first=True).exists():
        ensure_first_key(given[0])
    for number, secret in enumerate(given, 1):
        if not ApiKey.objects.given(secret).exists():
            ApiKey(name=f"Key {number} of --api-key", listed=True).issue(secret)
    listed.filter(listed=False).update(listed=True, revoked=False)
    listed.filter(first=True).update(listed=True)
    ApiKey.objects.filter(listed=True, revoked=False).exclude(pk__in=listed).update(listed=False, revoked=True)


def ensure_admin(given: str | None) -> str | None:
    """Creates the admin, or applies a password that has changed. Returns the password if it had to be generated."""
    admin, applied = User.objects.filter(username=ADMIN).first(), AppliedPassword.objects.first()
    if admin is None and not User.objects.filter(is_superuser=True).exists():
        encoded = make_password(password := given or secrets.token_hex(12))
        _apply(encoded, remember=bool(given))
        return None if given else password
    if given and applied and applied.encoded and check_password(given, applied.encoded):
        return None
    if given and admin and admin.check_password(given):  # setting it again would end every session
        _remember(admin.password)
    elif given and applied:
        _apply(make_password(given), remember=True)
    elif applied is None:  # just upgraded: a password that was set in the console may be the newer one
        _remember(make_password(given) if given else "")
        if given:
            logger.warning("INFERENCE_ADMIN_PASSWORD isn't the password of %s. It applies when it next changes.", ADMIN)
    return None


def is_admin_password(given: str) -> bool:
    """Tells whether `admin` has the password that `ensure_admin` was given. Usually that takes no slow hash."""
    admin = User.objects.filter(username=ADMIN).first()
    if admin is None:
        return False
    return AppliedPassword.objects.filter(encoded=admin.password).exists() or admin.check_password(given)


@transaction.atomic
def _apply(encoded: str, *, remember: bool) -> None:
    """Sets the admin's password, creating the user if needed. `remember` is False for a generated one."""
    new = {"password": encoded, "is_staff": True, "is_superuser": True}
    User.objects.update_or_create(username=ADMIN, defaults={"password": encoded}, create_defaults=new)
    _remember(encoded if remember else "")


def _remember(encoded: str) -> None:
    AppliedPassword.objects.update_or_create(pk=1, defaults={"encoded": encoded})
