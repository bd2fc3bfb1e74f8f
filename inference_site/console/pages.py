"""What every page shares: who may see it, its frame, and the history of what was done on it."""

from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseNotAllowed
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import URLPattern, path
from django.utils.http import content_disposition_header

from inference_site.common.errors import ApiError
from inference_site.storage.blobs import DOWNLOAD_HEADERS

READ_CONTENT = "jobs.read_content"
WITHHELD = "Its content isn't to be stored, so no one else may read it."
ROWS = 50


def route(pattern: str, view: Callable[..., Any], name: str, permission: str, method: str = "GET") -> URLPattern:
    """Returns a route that needs a login, this permission and this method.

    If the view raises an `ApiError`, its message is shown on the page one level up the path.
    """

    def guarded(request: HttpRequest, **parts: Any) -> HttpResponseBase:
        if request.method != method:
            return HttpResponseNotAllowed([method])
        require(not permission or request.user.has_perm(permission))
        try:
            return view(request, **parts)
        except ApiError as error:
            messages.error(request, error.failure.message)
            return redirect(request.path.rstrip("/").rpartition("/")[0] + "/")

    return path(pattern, admin.site.admin_view(guarded), name=name)


def require(allowed: bool, reason: str = "") -> None:
    if not allowed:
        raise PermissionDenied(reason)


def is_withheld(row: Any) -> bool:
    """Tells whether a request or a batch holds content that isn't to be stored, only in order to deliver it."""
    return not (row.store or getattr(row, "erased", False))


def may_read(request: HttpRequest, row: Any) -> bool:
    """Tells whether the user may see the content of a request or a batch. Their own is never hidden from them."""
    return row.key.owner_id == request.user.pk or (request.user.has_perm(READ_CONTENT) and not is_withheld(row))


def get_readable(request: HttpRequest, rows: Any, pk: str) -> Any:
    """Returns a request or a batch from a model or a queryset. Raises a 404, or a 403 unless the user may read it."""
    row = get_object_or_404(rows, pk=pk)
    reason = WITHHELD if is_withheld(row) else "It takes a role that can read other people's prompts and answers."
    require(may_read(request, row), reason)
    return row


def page(request: HttpRequest, name: str, title: str, **context: Any) -> HttpResponse:
    """Renders `console/NAME.html` in the admin's frame, or without it for a page that is refreshing itself."""
    if "X-Live" in request.headers:
        context["frame"] = "console/bare.html"
    else:
        context |= {**admin.site.each_context(request), "frame": "console/frame.html"}
    return render(request, f"console/{name}.html", {"title": title, **context})


def paged(request: HttpRequest, rows: QuerySet) -> Page:
    """Returns the page of these rows that the query string asks for."""
    return Paginator(rows, ROWS).get_page(request.GET.get("page"))


def record(user: Any, thing: Any, what: str, flag: int = CHANGE) -> None:
    """Adds a user's change to the history."""
    LogEntry.objects.log_actions(user.pk, [thing], flag, what, single_object=True)


def api_url(request: HttpRequest) -> str:
    """Returns the base URL that clients should use."""
    return f"{settings.PUBLIC_URL}/v1" if settings.PUBLIC_URL else request.build_absolute_uri("/v1")


def attachment(filename: str) -> dict[str, str]:
    """Returns the headers of a download."""
    printable = "".join(filter(str.isprintable, filename))
    return {**DOWNLOAD_HEADERS, "Content-Disposition": content_disposition_header(True, printable) or ""}
