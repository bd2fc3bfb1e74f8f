"""The pages that say why a page can't be shown, in the console's frame."""

from django.http import HttpRequest, HttpResponse
from django.views import csrf, defaults

from inference_site.console.pages import page


def forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    text = str(exception) or "An administrator can give you a role that does, under Users."
    own = _page(request, 403, "lock", "Your roles don't allow this", text)
    return own or defaults.permission_denied(request, exception)


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    own = _page(request, 404, "search_off", "There is no such page", "What it showed may have been deleted.")
    return own or defaults.page_not_found(request, exception)


def stale_login(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Answers a form whose CSRF token was refused, which a login in another tab is enough for."""
    text = f"It may be from before you last logged in. Go back, reload the page and send it again. ({reason})"
    return _page(request, 403, "lock", "That form wasn't accepted", text) or csrf.csrf_failure(request, reason)


def _page(request: HttpRequest, status: int, symbol: str, heading: str, text: str) -> HttpResponse | None:
    """Renders the refusal, unless no one is logged in to the console."""
    if not (hasattr(request, "user") and request.user.is_staff):
        return None
    response = page(request, "refusal", heading, symbol=symbol, text=text)
    response.status_code = status
    return response
