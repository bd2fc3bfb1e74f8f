"""Requests in the admin: read, cancel or delete, never edit. Whatever a client or a model wrote is shown as text."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, path
from unfold.admin import ModelAdmin
from unfold.decorators import display

from inference_site.errors import ApiError
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request
from inference_site.jobs.transcript import conversation, render, text_block
from inference_site.media.models import MediaFile
from inference_site.media.store import file_response

COLOURS = {"completed": "success", "failed": "danger", "running": "info", "cancelled": "warning"}
CONTENT = ("body", "inputs", "output", "error", "ignored_fields")


@admin.register(Request)
class RequestAdmin(ModelAdmin):
    list_display = ["short_id", "state", "model_name", "key", "tokens", "duration", "created_at"]
    list_filter = ["status", "model", "key", "created_at"]
    list_select_related = ["key"]
    list_per_page = 50
    search_fields = ["id__exact"]
    search_help_text = "Request id"
    show_full_result_count = False
    ordering = ["-created_at"]
    actions = ["cancel"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Request]:
        return super().get_queryset(request).defer(*CONTENT)

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        summary = ["state", "model_name", "key", *(["failure"] if obj.error else []), "question", "answer"]
        usage = ["prompt_tokens", "cached_tokens", "completion_tokens", "created_at", "timeline", "attempt"]
        details = ["checkpoint", "rendered_prompt", "settings_in_force", "ignored", "raw_body"]
        return [(None, {"fields": summary}), ("Usage", {"fields": usage}), ("Details", {"fields": details})]

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_add_permission

    def has_delete_permission(self, request: HttpRequest, obj: Request | None = None) -> bool:
        return super().has_delete_permission(request, obj) and not (obj and obj.is_awaited_by_batch)

    def delete_model(self, request: HttpRequest, obj: Request) -> None:
        dispatch.delete(obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Request]) -> None:
        for row in queryset:
            dispatch.delete(row)

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.media_view)
        return [path("media/<slug:digest>/content", view, name="jobs_request_media"), *super().get_urls()]

    def media_view(self, request: HttpRequest, digest: str) -> HttpResponseBase:
        if not self.has_view_permission(request):
            raise PermissionDenied
        try:
            return file_response(get_object_or_404(MediaFile, digest=digest))
        except ApiError as error:
            raise Http404 from error

    @admin.action(description="Cancel selected requests", permissions=["delete"])
    def cancel(self, request: HttpRequest, selected: Any) -> None:
        rows = list(selected.unfinished())
        for row in rows:
            dispatch.cancel(row)
        self.message_user(request, f"Cancelled {len(rows)} unfinished requests.")

    @display(description="Status", label=COLOURS, ordering="status")
    def state(self, row: Request) -> str:
        return row.status

    @display(description="Id")
    def short_id(self, row: Request) -> str:
        return f"…{row.id[-8:]}"

    @display(description="Tokens")
    def tokens(self, row: Request) -> str:
        return f"{row.prompt_tokens}\N{NO-BREAK SPACE}in, {row.completion_tokens}\N{NO-BREAK SPACE}out"

    @display(description="Duration")
    def duration(self, row: Request) -> str:
        return f"{(row.finished_at - row.created_at).total_seconds():.2f}\N{NO-BREAK SPACE}s" if row.finished_at else ""

    @display(description="Timeline")
    def timeline(self, row: Request) -> str:
        moments = {"Started": row.started_at, "first token": row.first_token_at, "finished": row.finished_at}
        steps = [f"{name} at {(at - row.created_at).total_seconds():.3f} s" for name, at in moments.items() if at]
        return ", ".join(steps).capitalize() or "Waiting"

    @display(description="Error")
    def failure(self, row: Request) -> str:
        return _blocks([(f"{row.error.status} {row.error.code}", row.error.message)])

    @display(description="Input")
    def question(self, row: Request) -> str:
        if row.body is None:
            return "Not stored, as the client asked." if row.erased else f"Refused at line {row.line} of its batch."
        if row.kind == "chat":
            return render(conversation(row.body["messages"], row.links.by_source()))
        return _blocks([("", row.body["prompt"])])

    @display(description="Output")
    def answer(self, row: Request) -> str:
        return _blocks((f"finish reason: {choice.finish_reason}", choice.text) for choice in row.output or ())

    @display(description="Rendered prompt")
    def rendered_prompt(self, row: Request) -> str:
        return _blocks(("", item.prompt.text or str(list(item.prompt.token_ids))) for item in row.inputs or ())

    @display(description="Settings in force")
    def settings_in_force(self, row: Request) -> str:
        return _blocks(("", json.dumps(msgspec.to_builtins(item.params))) for item in row.inputs or ())

    @display(description="Ignored fields")
    def ignored(self, row: Request) -> str:
        return ", ".join(row.ignored_fields or ()) or "-"

    @display(description="Body")
    def raw_body(self, row: Request) -> str:
        return _blocks([("", row.body)] if row.body else [])


def _blocks(blocks: Iterable[tuple[str, Any]]) -> str:
    return render(text_block(label, value) for label, value in blocks)
