"""The root URLconf. `asgi.py` decides by the same prefixes which routes get the admin's middleware."""

from django.contrib import admin
from django.urls import include, path, re_path
from django.views.generic import RedirectView

from inference_site.api.http.unknown_routes import unknown_route

handler403 = "inference_site.console.refusals.forbidden"
handler404 = "inference_site.console.refusals.not_found"

urlpatterns = [
    path("", include("inference_site.api.urls")),
    path("", include("inference_site.automation.urls")),
    path("admin/", include("inference_site.console.urls")),
    path("admin/", admin.site.urls),
    re_path(r"^(?:admin)?\Z", RedirectView.as_view(pattern_name="admin:index")),
    re_path(r"^(?!admin/)", unknown_route),
]
