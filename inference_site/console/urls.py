"""The routes of the pages that belong to no one table. The rest are in `admin/`."""

from django.contrib import admin
from django.urls import path

from inference_site.console import dashboard, history, nodes, playground, usage
from inference_site.console.pages import route

app_name = "console"
urlpatterns = [
    route("", dashboard.dashboard, "dashboard", ""),
    route("nodes/", nodes.nodes, "nodes", "registry.view_servedmodel"),
    route("playground/", playground.playground, "playground", "jobs.add_request"),
    route("token/", playground.token, "token", "", "POST"),
    route("usage/", usage.usage, "usage", "usage.view_dailyusage"),
    route("usage/export/", usage.export, "usage_export", "usage.view_dailyusage"),
    path("password_change/", admin.site.admin_view(history.change_own_password)),
    route("history/", history.history, "history", "admin.view_logentry"),
]
