"""Models in the admin. Saving a row is all that it takes: nodes notice within a second."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from unfold.admin import ModelAdmin, TabularInline
from unfold.decorators import display

from inference_site.registry.models import ENGINE_SETTINGS, Replica, ServedModel

State = Replica.State
BEST_FIRST = (State.READY, State.DRAINING, State.DOWNLOADING, State.FAILED, State.LOADING, State.STOPPED)
COLOURS = {"ready": "success", "failed": "danger", "downloading": "info", "loading": "info", "draining": "warning"}


def describe(replica: Replica) -> str:
    if replica.state == State.DOWNLOADING:
        return f"{filesizeformat(replica.downloaded_bytes)} of {filesizeformat(replica.download_bytes)}"
    if replica.state == State.READY:
        return f"{replica.info.family} on {replica.info.device}, with a context of {replica.info.max_model_len:,}"
    return replica.error


def _best_replica(model: ServedModel) -> Replica | None:
    return min(model.replicas.all(), key=lambda replica: BEST_FIRST.index(State(replica.state)), default=None)


class ReplicaInline(TabularInline):
    model = Replica
    fields = readonly_fields = ["node", "state", "details", "gpu_share", "started_at", "heartbeat_at"]
    hide_title = True

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    @display(description="Details")
    def details(self, replica: Replica) -> str:
        return describe(replica)

    @display(description="GPU")
    def gpu_share(self, replica: Replica) -> str:
        return f"{filesizeformat(replica.gpu_bytes)} of {replica.gpu[:12]}" if replica.gpu else ""


@admin.register(ServedModel)
class ServedModelAdmin(ModelAdmin):
    list_display = ["name", "state", "details", "source", "enabled"]
    list_filter = ["enabled"]
    search_fields = ["name", "source"]
    readonly_fields = ["state", "details"]
    inlines = [ReplicaInline]

    def get_queryset(self, request: HttpRequest) -> QuerySet[ServedModel]:
        return super().get_queryset(request).prefetch_related("replicas")

    def get_fieldsets(self, request: HttpRequest, obj: ServedModel | None = None) -> list[Any]:
        return [
            (None, {"fields": [*(self.readonly_fields if obj else ()), "source", "name", "enabled", "replica_count"]}),
            ("Engine settings", {"fields": ENGINE_SETTINGS, "classes": ["collapse"]}),
        ]

    def get_inlines(self, request: HttpRequest, obj: ServedModel | None) -> list[Any]:
        return self.inlines if obj else []

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "chat_template":
            kwargs["strip"] = False  # its outer whitespace is part of the prompt
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    @display(description="State", label=COLOURS)
    def state(self, model: ServedModel) -> str:
        replica = _best_replica(model)
        if not model.enabled and (replica is None or replica.state in Replica.ENDED):
            return "disabled"
        return replica.state if replica else "waiting for a node"

    @display(description="Details")
    def details(self, model: ServedModel) -> str:
        replica = _best_replica(model)
        return describe(replica) if replica else ""
