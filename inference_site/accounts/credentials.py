"""The first key and the admin's password. A given secret replaces the one before; a missing one is made only once."""

import secrets

from django.contrib.auth.models import User

from inference_site.accounts.models import ApiKey, digest

ADMIN = "admin"


def ensure_first_key(given: str | None) -> str | None:
    """Returns the secret if it had to be generated."""
    key = ApiKey.objects.filter(first=True).first() or ApiKey(name="First key", first=True)
    if not given:
        return None if key.pk else key.issue()
    if not ApiKey.objects.filter(digest=digest(given)).exists():  # so a restart doesn't undo a revocation
        key.revoked = False
        key.issue(given)
    return None


def ensure_admin(given: str | None) -> str | None:
    """Returns the password if it had to be generated."""
    admin = User.objects.filter(username=ADMIN).first()
    if admin is None and (given or not User.objects.filter(is_superuser=True).exists()):
        password = given or secrets.token_hex(12)
        User.objects.create_superuser(ADMIN, password=password)
        return None if given else password
    if admin and given and not admin.check_password(given):  # setting it again would end every session
        admin.set_password(given)
        admin.save()
    return None
