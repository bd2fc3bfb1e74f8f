"""Batches in the admin: watch or cancel, never edit."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from unfold.admin import ModelAdmin
from unfold.decorators import display

from inference_site.batches.models import TOKENS, Batch
from inference_site.jobs.transcript import render, text_block

COLOURS = {
    "completed": "success",
    "failed": "danger",
    "in_progress": "info",
    "cancelled": "warning",
    "expired": "warning",
}


@admin.register(Batch)
class BatchAdmin(ModelAdmin):
    list_display = ["id", "state", "model_name", "key", "progress", "created_at"]
    list_filter = ["status", "key"]
    list_select_related = ["key"]
    list_per_page = 25
    ordering = ["-created_at"]
    actions = ["cancel"]
    fields = ["state", "model_name", "key", "progress", "problems", *TOKENS, "created_at", "expires_at", "finished_at"]

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("batches.change_batch")

    @admin.action(description="Cancel selected batches", permissions=["cancel"])
    def cancel(self, request: HttpRequest, selected: QuerySet[Batch]) -> None:
        for batch in selected:
            batch.cancel()

    @display(description="Status", label=COLOURS, ordering="status")
    def state(self, batch: Batch) -> str:
        return batch.status

    @display(description="Rows")
    def progress(self, batch: Batch) -> str:
        Batch.tally([batch])
        return f"{batch.completed} answered and {batch.failed} failed, of {batch.total}"

    @display(description="Problems in its file")
    def problems(self, batch: Batch) -> str:
        return render(text_block(problem.code, problem.message) for problem in batch.errors or ())
