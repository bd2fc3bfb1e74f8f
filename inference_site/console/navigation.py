"""The console's sidebar."""

from typing import Any

from django.http import HttpRequest
from django.urls import reverse

# Each page has a title, an icon, the name of its route, and the permission that it needs.
GROUPS = (
    (
        ("Dashboard", "monitoring", "admin:index", ""),
        ("Models", "deployed_code", "admin:registry_servedmodel_changelist", "registry.view_servedmodel"),
        ("Adapters", "extension", "admin:registry_adapter_changelist", "registry.view_servedmodel"),
        ("Aliases", "alt_route", "admin:registry_alias_changelist", "registry.view_servedmodel"),
        ("Nodes", "dns", "console:nodes", "registry.view_servedmodel"),
        ("Playground", "chat", "console:playground", "jobs.add_request"),
        ("Requests", "receipt_long", "admin:jobs_request_changelist", "jobs.view_request"),
        ("Batches", "stacks", "admin:batches_batch_changelist", "batches.view_batch"),
        ("Spreadsheets", "table", "admin:console_spreadsheet_changelist", "batches.view_batch"),
        ("Trials", "compare_arrows", "admin:console_trialbatch_changelist", "batches.view_batch"),
    ),
    (
        ("API keys", "key", "admin:accounts_apikey_changelist", "accounts.view_apikey"),
        ("Teams", "groups", "admin:accounts_team_changelist", "accounts.view_apikey"),
        ("Usage", "bar_chart", "console:usage", "usage.view_dailyusage"),
        ("Users", "person", "admin:auth_user_changelist", "auth.view_user"),
        ("Roles", "shield_person", "admin:auth_group_changelist", "auth.view_group"),
        ("History", "history", "console:history", "admin.view_logentry"),
    ),
)


def sidebar(request: HttpRequest) -> list[dict[str, Any]]:
    """Returns the sidebar as Unfold reads it, with only the pages that the user may open."""
    return [
        {
            "separator": number > 0,
            "items": [
                {"title": title, "icon": icon, "link": reverse(name)}
                for title, icon, name, permission in group
                if not permission or request.user.has_perm(permission)
            ],
        }
        for number, group in enumerate(GROUPS)
    ]
