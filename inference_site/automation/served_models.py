"""`/api/models`: what the console's model pages do, for scripts."""

import asyncio
from copy import copy
from typing import Any

import msgspec
from asgiref.sync import sync_to_async
from django.contrib.admin.models import ADDITION, DELETION
from django.http import HttpResponse
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from engine.types import InvalidRequest
from inference_site.api.http.json_responses import json_response
from inference_site.api.http.views import AsyncView
from inference_site.automation.base import OperatorView, changes_to
from inference_site.common.changes import describe_changes, describe_values
from inference_site.common.errors import ApiError, Failure
from inference_site.common.threads import on_database_thread
from inference_site.registry.change_checks import ChangeCheck, best_node_for
from inference_site.registry.model_settings import ENGINE_SETTINGS, SAMPLING_SETTINGS, VERBATIM_SETTINGS
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.moves import aliases_of
from inference_site.registry.nodes import Check
from inference_site.registry.placements import PLACEMENT_SETTINGS
from inference_site.registry.prices import PRICES

POLL_SECONDS = 0.5
SETTINGS = (
    *("source", "name", "enabled", "replica_count"),
    *(*PLACEMENT_SETTINGS, *ENGINE_SETTINGS, *SAMPLING_SETTINGS, *PRICES),
)


class ReplicaSerializer(serializers.ModelSerializer):
    """A replica as the API shows it, within its model."""

    state = serializers.CharField(source="shown_state")
    device = serializers.CharField(source="info.device", allow_null=True)
    task = serializers.CharField(source="info.task", allow_null=True)
    route = serializers.CharField(source="info.route", allow_null=True)
    weight_format = serializers.CharField(source="info.weight_format", allow_null=True)
    commit = serializers.CharField(source="info.revision", allow_null=True)
    fingerprint = serializers.CharField(source="info.fingerprint", allow_null=True)
    shortened = serializers.CharField(source="info.shortened", allow_null=True)
    unused_towers = serializers.CharField(source="info.unused_towers", allow_null=True)

    class Meta:
        model = Replica
        fields = [
            *("id", "node", "state", "stage", "device", "task", "route", "commit", "fingerprint", "shortened"),
            *("unused_towers", "weight_format", "gpu", "share_bytes", "downloaded_bytes", "download_bytes"),
            *("error", "log"),
        ]


class CandidateSerializer(serializers.ModelSerializer):
    """The fields of a model that a caller may set. Alone, it reads a model that is only to be checked."""

    class Meta:
        model = ServedModel
        fields: list[str] = list(SETTINGS)
        extra_kwargs = {"name": {"validators": []}, **{name: {"trim_whitespace": False} for name in VERBATIM_SETTINGS}}

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """Checks a copy of the model with these changes, and returns them as its `clean` has left them."""
        model = copy(self.instance) if isinstance(self.instance, ServedModel) else ServedModel()
        model.assign(attrs)
        self.check(model)
        return attrs | {name: getattr(model, name) for name in ("source", "name", "chat_template", "node_labels")}

    def check(self, model: ServedModel) -> None:
        model.clean()


class ServedModelSerializer(CandidateSerializer):
    """A registered model as the API reads and shows it."""

    names = serializers.ListField(child=serializers.CharField(), read_only=True)
    reverted = serializers.SerializerMethodField()
    replicas = ReplicaSerializer(many=True, read_only=True)

    class Meta(CandidateSerializer.Meta):
        fields = [
            *("id", "state", "waiting_reason", *SETTINGS, "names", "commit", "reverted", "replicas"),
            *("created_at", "updated_at"),
        ]

    def get_reverted(self, model: ServedModel) -> dict[str, Any] | None:
        return msgspec.to_builtins(model.reverted)

    def check(self, model: ServedModel) -> None:
        model.clean()
        model.validate_unique()


class ModelView(OperatorView):
    queryset = ServedModel.objects.prefetch_related("replicas")
    serializer_class: Any = ServedModelSerializer


class Models(AsyncView, ModelView):
    """`/api/models`. A new model is checked only on request, since a script may register one before its files exist."""

    async def get(self, request: Request) -> Response:
        return await sync_to_async(self.list_rows)(request)

    async def post(self, request: Request) -> Response:
        if (check := request.query_params.get("check", "false").lower()) not in ("true", "false"):
            raise InvalidRequest("check must be true or false.", "check")
        if check == "true" and (change_check := await _finished(await sync_to_async(self._start_check)())).problem:
            raise InvalidRequest(f"It wasn't registered: {change_check.problem}", change_check.blamed_field)
        return await sync_to_async(self._register)()

    def _start_check(self) -> ChangeCheck:
        return ChangeCheck.of_untried(ServedModel(**self.read().validated_data))

    def _register(self) -> Response:
        values = describe_values(changes_to(ServedModel(), (given := self.read()).validated_data))
        self.record(model := given.save(), f"Registered{values}", ADDITION)
        return Response(self.show(model.pk), 201)


class OneModel(AsyncView, ModelView):
    """`/api/models/{id}`. It is async, so that waiting for a node's check holds no thread."""

    async def get(self, request: Request, pk: int) -> Response:
        return Response(await sync_to_async(self.show)(pk))

    async def patch(self, request: Request, pk: int) -> Response:
        change_check = await _finished(await sync_to_async(self._start_check)(pk))
        if change_check.problem:
            raise InvalidRequest(f"Nothing was changed: {change_check.problem}", change_check.blamed_field)
        return await on_database_thread(self._change, pk)

    async def delete(self, request: Request, pk: int) -> Response:
        return await sync_to_async(self._delete)(pk)

    def _start_check(self, pk: int) -> ChangeCheck:
        change = self.read(model := self.find(pk))
        model.assign(change.validated_data)
        return ChangeCheck.of_change(model)

    def _change(self, pk: int) -> Response:
        change = self.read(model := self.find(pk))
        what = describe_changes(changes_to(model, change.validated_data))
        self.record(change.save(), what)
        return Response(self.show(pk))

    def _delete(self, pk: int) -> Response:
        if aliases := aliases_of(model := self.find(pk)):
            raise ApiError(Failure(409, "model_in_use", f"The alias {aliases[0]} leads to it. Change that first."))
        self.record(model, "Deleted", DELETION)
        model.delete()
        return Response({"id": pk, "deleted": True})


class ModelControl(AsyncView, ModelView):
    """`/api/models/{id}/start`, `/stop`, `/restart` and `/update`."""

    async def post(self, request: Request, pk: int, action: str) -> Response:
        change_check = await _finished(await sync_to_async(lambda: ChangeCheck.of_action(self.find(pk), action))())
        if change_check.problem:
            raise ApiError(Failure(409, "model_unservable", f"It was left running as it is: {change_check.problem}"))
        return await on_database_thread(self._act, pk, action)

    def _act(self, pk: int, action: str) -> Response:
        getattr(model := self.find(pk), action)()
        self.record(model, f"Asked to {action}")
        return Response(self.show(pk))


class ModelCheck(AsyncView, ModelView):
    """`/api/models/check`: asks a node whether a model could be served, and registers nothing."""

    serializer_class = CandidateSerializer

    async def post(self, request: Request) -> HttpResponse:
        check = await sync_to_async(self._ask)()
        while not (await on_database_thread(check.poll)).done:
            await asyncio.sleep(POLL_SECONDS)
        answer = {"node": check.node or None, "problem": check.problem or None, "findings": check.findings}
        return json_response({"servable": not check.problem, **answer})

    def _ask(self) -> Check:
        model = ServedModel(**self.read().validated_data)
        return Check.ask(model.engine_config(), only_on=best_node_for(model))


async def _finished(change_check: ChangeCheck) -> ChangeCheck:
    """Waits for a node to answer the check, as `ChangeCheck.wait` does, without blocking."""
    while await on_database_thread(change_check.is_pending):
        await asyncio.sleep(POLL_SECONDS)
    return change_check
