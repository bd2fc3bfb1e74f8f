"""Makes a form act once, however often a double click, a reload or the Back button sends it.

Django masks the CSRF token anew for each page, so the token and the fields together name one submission. It is
remembered if it added to the history. Otherwise it changed nothing, and may be sent again.
"""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import LogEntry
from django.http import HttpRequest, HttpResponseBase
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.crypto import salted_hmac
from django.utils.deprecation import MiddlewareMixin

from inference_site.console.models import Submission

LIFE = timedelta(days=30)  # longer than a login lasts
WAIT_SECONDS = 10  # for the first to end, so that a repeat can lead where that did
POLL_SECONDS = 0.1
REPEATED = "That form had already been sent, so nothing was done a second time."


class SubmitOnce(MiddlewareMixin):
    """Runs the view of a console's form, unless this is a repeat. It must be the last middleware."""

    def process_view(self, request: HttpRequest, view: Any, args: Any, kwargs: Any) -> HttpResponseBase | None:
        if not _is_form(request):
            return None
        deadline, digest = time.monotonic() + WAIT_SECONDS, _digest(request)
        while True:
            submission, is_first = Submission.objects.get_or_create(digest=digest)
            if is_first:
                return _run(submission, request.user.pk, partial(view, request, *args, **kwargs))
            if submission.location or time.monotonic() > deadline:
                messages.warning(request, REPEATED)
                return redirect(submission.location or "admin:index")
            time.sleep(POLL_SECONDS)


def _is_form(request: HttpRequest) -> bool:
    """Tells whether a logged-in user has sent a page's form. A live region's requests aren't that."""
    if request.method != "POST" or not request.path.startswith("/admin/") or "X-Live" in request.headers:
        return False
    return len(request.POST.get("csrfmiddlewaretoken", "")) == CSRF_TOKEN_LENGTH and request.user.is_staff


def _digest(request: HttpRequest) -> str:
    """Names a submission. The digest is keyed, since a form may hold a password."""
    files = [(name, file.name, file.size) for name, sent in request.FILES.lists() for file in sent]
    sent = [request.user.pk, request.path, list(request.POST.lists()), files]
    return salted_hmac(__name__, ascii(sent), algorithm="sha256").hexdigest()


def _run(submission: Submission, user_id: Any, view: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    """Runs the view, and keeps the submission if that changed something."""
    row, history = Submission.objects.filter(pk=submission.pk), LogEntry.objects.order_by("-pk")
    last = history.values_list("pk", flat=True).first() or 0
    location = None
    try:
        response = view()
        location = response.get("Location")
        return response
    finally:
        if entry := history.filter(pk__gt=last, user=user_id).first():
            row.update(location=location or entry.get_admin_url() or "admin:index")
            Submission.objects.filter(at__lt=timezone.now() - LIFE).delete()
        else:
            row.delete()
