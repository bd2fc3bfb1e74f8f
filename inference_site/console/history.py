"""The page of every change that was made in the console or through the operator's API."""

from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.http import HttpRequest, HttpResponse

from inference_site.console.pages import page, paged, record


def history(request: HttpRequest) -> HttpResponse:
    entries = paged(request, LogEntry.objects.select_related("user", "content_type").order_by("-pk"))
    return page(request, "history", "History", entries=entries, rows=[(one, _link(request, one)) for one in entries])


def change_own_password(request: HttpRequest) -> HttpResponse:
    """Runs Django's page for a user's own password, which adds nothing to the history by itself."""
    response = admin.site.password_change(request)
    if response.status_code == 302:
        record(request.user, request.user, "Changed their own password.")
    return response


def _link(request: HttpRequest, entry: LogEntry) -> str | None:
    """Returns the page of what was changed, if the user may open it."""
    model = entry.content_type and entry.content_type.model_class()
    if entry.is_deletion() or not (model and admin.site.is_registered(model)):
        return None
    return entry.get_admin_url() if admin.site.get_model_admin(model).has_view_permission(request) else None
