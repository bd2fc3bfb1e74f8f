"""The console's pages for teams."""

from typing import Any

from django.contrib import admin
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from inference_site.accounts.models import ApiKey, Team
from inference_site.console.admin.base import DependentAdmin
from inference_site.console.pages import ROWS, page, paged
from inference_site.usage.models import tokens_this_month


@admin.register(Team)
class TeamAdmin(DependentAdmin):
    """Lists, creates, limits and deletes teams."""

    governed_by = ApiKey
    change_form_template = "console/teams/form.html"
    empty_means = {"monthly_tokens": "no limit"}
    fields = ["name", "monthly_tokens"]

    def routes(self) -> list[URLPattern]:
        return []

    def get_queryset(self, request: HttpRequest) -> QuerySet[Team]:
        return Team.objects.current().annotate(used=tokens_this_month("team"))

    def list_page(self, request: HttpRequest) -> HttpResponse:
        teams = self.get_queryset(request).annotate(key_count=Count("keys", filter=Q(keys__revoked=False)))
        return page(request, "teams/list", "Teams", teams=paged(request, teams.order_by("name")))

    def form_context(self, obj: Team) -> dict[str, Any]:
        keys = obj.keys.filter(revoked=False).select_related("owner").order_by("name")
        return {"keys": keys[:ROWS], "more": max(keys.count() - ROWS, 0)}

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Says that only its keys stand in the way. Its usage is kept."""
        keys = ApiKey.objects.filter(team__in=objs, revoked=False)[:ROWS]
        return [f"Team: {team}" for team in objs], {}, set(), [f"API key: {key}" for key in keys]

    def delete_model(self, request: HttpRequest, obj: Team) -> None:
        obj.remove()
