"""The page of every change that was made in the console or through the operator's API."""

from django.contrib.admin.models import LogEntry
from django.http import HttpRequest, HttpResponse

from inference_site.console.pages import page, paged


def history(request: HttpRequest) -> HttpResponse:
    entries = LogEntry.objects.select_related("user", "content_type").order_by("-pk")
    return page(request, "history", "History", entries=paged(request, entries))
