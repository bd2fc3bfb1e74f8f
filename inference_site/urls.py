"""Every route. `asgi.py` decides by the same prefixes which of them get the admin's middleware."""

from django.contrib import admin
from django.urls import path, re_path
from django.views.generic import RedirectView

from inference_site.api import batches, catalog, files, generation, health, media, stored, wire

REQUEST = r"^v1/requests/(?P<request_id>[\w-]+)"
FILE = r"^v1/files/(?P<file_id>[\w-]+)"
BATCH = r"^v1/batches/(?P<batch_id>[\w-]+)"

urlpatterns = [
    path("v1/chat/completions", generation.ChatCompletions.as_view()),
    path("v1/completions", generation.Completions.as_view()),
    path("v1/models", catalog.ModelList.as_view()),
    path("v1/models/<path:name>", catalog.ModelDetail.as_view()),
    path("v1/requests", stored.RequestList.as_view()),
    re_path(rf"{REQUEST}\Z", stored.RequestDetail.as_view()),
    re_path(rf"{REQUEST}/cancel\Z", stored.RequestCancel.as_view()),
    re_path(r"^v1/media/(?P<digest>\w+)\Z", media.MediaContent.as_view()),
    path("v1/files", files.FileList.as_view()),
    re_path(rf"{FILE}\Z", files.FileDetail.as_view()),
    re_path(rf"{FILE}/content\Z", files.FileContent.as_view()),
    path("v1/batches", batches.BatchList.as_view()),
    re_path(rf"{BATCH}\Z", batches.BatchDetail.as_view()),
    re_path(rf"{BATCH}/cancel\Z", batches.BatchCancel.as_view()),
    path("health", health.health),
    path("ready", health.ready),
    path("admin/", admin.site.urls),
    re_path(r"^(?:admin)?\Z", RedirectView.as_view(pattern_name="admin:index")),
    re_path(r"^(?!admin/)", wire.unknown_route),
]
