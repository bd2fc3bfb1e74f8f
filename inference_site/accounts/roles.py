"""The groups that a user of the console can be put in. Reading prompts is a role of its own, which no other implies."""

from django.contrib.auth.models import Group, Permission

VIEWING = ("view_servedmodel", "view_request", "view_batch", "view_apikey", "view_dailyusage", "view_logentry")
OPERATING = (
    *(f"{verb}_{noun}" for verb in ("add", "change", "delete") for noun in ("servedmodel", "request")),
    *(f"{verb}_{noun}" for verb in ("add", "change") for noun in ("batch", "apikey")),
)
ROLES = {"Viewer": VIEWING, "Operator": VIEWING + OPERATING, "Prompt reader": ("view_request", "read_content")}


def ensure_roles() -> None:
    """A role that exists is left as the administrators have made it."""
    for name, codenames in ROLES.items():
        group, created = Group.objects.get_or_create(name=name)
        if created:
            group.permissions.set(Permission.objects.filter(codename__in=codenames))
