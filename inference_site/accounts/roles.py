"""The groups that a user of the console can be put in. Reading prompts is a role of its own, which no other implies."""

from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, Permission, User
from django.core.exceptions import ValidationError
from django.db import transaction

VIEWING = ("view_servedmodel", "view_request", "view_batch", "view_apikey", "view_dailyusage", "view_logentry")
OPERATING = (
    *(f"{verb}_{noun}" for verb in ("add", "change", "delete") for noun in ("servedmodel", "request")),
    *(f"{verb}_{noun}" for verb in ("add", "change") for noun in ("batch", "apikey")),
)
ROLES = {"Viewer": VIEWING, "Operator": VIEWING + OPERATING, "Prompt reader": ("view_request", "read_content")}


@transaction.atomic
def ensure_roles() -> None:
    """Creates the roles of a new installation. After that they are the administrators', to rename or delete too."""
    if Group.objects.exists() or LogEntry.objects.filter(content_type__model="group").exists():
        return
    for name, codenames in ROLES.items():
        group, created = Group.objects.get_or_create(name=name)
        if created:
            group.permissions.set(Permission.objects.filter(codename__in=codenames))


def refuse_last_administrator(user: User) -> None:
    """Raises `ValidationError` if this user is the only administrator who can log in.

    Call it in the transaction that changes the user. It locks the administrators, so two can't both step down.
    """
    active = User.objects.filter(is_superuser=True, is_staff=True, is_active=True).order_by("pk")
    if [one for one in active.select_for_update(no_key=True) if one.has_usable_password()] == [user]:
        raise ValidationError(
            f"{user} is the only active administrator, so no one could manage users after this. "
            "Give another user superuser status first."
        )
