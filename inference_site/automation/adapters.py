"""`/api/adapters`, and vLLM's two routes for the same job. They are async, since each change waits for a check."""

import asyncio
from typing import Any

import msgspec
from asgiref.sync import sync_to_async
from django.contrib.admin.models import ADDITION, CHANGE, DELETION
from django.http import HttpResponse
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from engine.types import InvalidRequest
from inference_site.api.http.views import AsyncView
from inference_site.automation.base import OperatorView, changes_to, refusing
from inference_site.common.changes import describe_changes, describe_values
from inference_site.common.errors import ApiError, Failure
from inference_site.common.threads import on_database_thread
from inference_site.registry.adapter_changes import AdapterCheck, choose_base, clean_adapter, save_adapter
from inference_site.registry.adapters import Adapter
from inference_site.registry.aliases import Alias
from inference_site.registry.change_checks import POLL_SECONDS

VLLM_FIELDS = {"name": "lora_name", "source": "lora_path", "model": "base_model_name"}  # by ours


class AdapterSerializer(serializers.ModelSerializer):
    """An adapter as the API reads and shows it."""

    model = serializers.CharField(required=False, allow_null=True)
    found = serializers.SerializerMethodField()

    class Meta:
        model = Adapter
        fields = ["id", "name", "model", "source", "revision", "found", "problem", "created_at", "updated_at"]
        extra_kwargs: dict[str, Any] = {"name": {"validators": []}}

    def get_found(self, adapter: Adapter) -> dict[str, Any] | None:
        found = msgspec.to_builtins(adapter.found)
        return found and {name: value for name, value in found.items() if name not in ("name", "folder")}


class UnloadSerializer(serializers.Serializer):
    """The body of `/v1/unload_lora_adapter`. Clients send that of the other route too."""

    lora_name = serializers.CharField()
    lora_path = serializers.CharField(required=False, allow_null=True, allow_blank=True)
    lora_int_id = serializers.IntegerField(required=False, allow_null=True)


class LoadSerializer(UnloadSerializer):
    """The body of `/v1/load_lora_adapter`."""

    lora_path = serializers.CharField()
    base_model_name = serializers.CharField(required=False, allow_null=True)
    revision = serializers.CharField(default="", allow_blank=True)
    load_inplace = serializers.BooleanField(default=False)
    is_3d_lora_weight = serializers.BooleanField(required=False)  # of experts' tensors, which are refused by name


class AdapterView(AsyncView, OperatorView):
    """What the routes share: a change is checked by the nodes, and then saved and recorded."""

    queryset = Adapter.objects.select_related("model")
    serializer_class: Any = AdapterSerializer
    field_names: dict[str, str] = {}  # as the route's callers know them

    async def register(self, adapter: Adapter, values: dict[str, Any]) -> Adapter:
        """Gives a new or stored adapter these values, and saves it if the nodes can serve it."""
        changes, check = await sync_to_async(self._start_check)(adapter, values)
        while await on_database_thread(check.is_pending):
            await asyncio.sleep(POLL_SECONDS)
        if not check.is_answered:
            raise ApiError(Failure(503, "check_unavailable", f"The adapter couldn't be checked. {check.problem}"))
        if check.problem:
            raise InvalidRequest(f"The adapter can't be served. {check.problem}", self._field("source"))
        await on_database_thread(self._save, adapter, check, changes)
        return adapter

    def remove(self, adapter: Adapter) -> None:
        if alias := Alias.objects.leading_to(adapter.name).first():
            raise ApiError(Failure(409, "model_in_use", f"The alias {alias} leads to it. Change that first."))
        self.record(adapter, "Deleted", DELETION)
        adapter.delete()

    def _field(self, ours: str) -> str:
        return self.field_names.get(ours, ours)

    def _start_check(self, adapter: Adapter, values: dict[str, Any]) -> tuple[str, AdapterCheck]:
        """Returns the change in words, and its check."""
        if adapter.pk and values.get("name", adapter.name) != adapter.name:
            raise InvalidRequest("An adapter's name can't be changed. Add it again, or give it an alias.", "name")
        with refusing(self.field_names):
            base = values.pop("model", None)
            described = changes_to(adapter, values)
            if base or not adapter.pk:
                adapter.model = choose_base(base, self._field("model"))
            vars(adapter).update(values)
            clean_adapter(adapter)
        words = describe_changes(described) if adapter.pk else f"Added{describe_values(described)}"
        return f"{words}, and checked it on {adapter.model}", AdapterCheck(adapter)

    def _save(self, adapter: Adapter, check: AdapterCheck, changes: str) -> None:
        flag = CHANGE if adapter.pk else ADDITION
        with refusing(self.field_names):
            save_adapter(adapter, check.found)
        self.record(adapter, changes, flag)


class Adapters(AdapterView):
    """`/api/adapters`."""

    async def get(self, request: Request) -> Response:
        return await sync_to_async(self.list_rows)(request)

    async def post(self, request: Request) -> Response:
        adapter = await self.register(Adapter(), (await sync_to_async(self.read)()).validated_data)
        return Response(AdapterSerializer(adapter).data, 201)


class OneAdapter(AdapterView):
    """`/api/adapters/{id}`. Even an empty PATCH reads it again, at the newest commit of its revision."""

    async def get(self, request: Request, pk: int) -> Response:
        return Response(await sync_to_async(self.show)(pk))

    async def patch(self, request: Request, pk: int) -> Response:
        change = await sync_to_async(lambda: self.read(self.find(pk)))()
        return Response(AdapterSerializer(await self.register(change.instance, change.validated_data)).data)

    async def delete(self, request: Request, pk: int) -> Response:
        await sync_to_async(lambda: self.remove(self.find(pk)))()
        return Response({"id": pk, "deleted": True})


class LoadLoraAdapter(AdapterView):
    """`/v1/load_lora_adapter`."""

    serializer_class = LoadSerializer
    field_names = VLLM_FIELDS

    async def post(self, request: Request) -> HttpResponse:
        body = (await sync_to_async(self.read)()).validated_data
        stored = await self.get_queryset().filter(name=body["lora_name"]).afirst()
        if stored and not body["load_inplace"]:
            message = f"The adapter {stored.name!r} has already been loaded. Set load_inplace to replace it."
            raise InvalidRequest(message, "lora_name")
        values = {ours: body.get(theirs) for ours, theirs in VLLM_FIELDS.items()} | {"revision": body["revision"]}
        return _success(await self.register(stored or Adapter(), values), "added")


class UnloadLoraAdapter(AdapterView):
    """`/v1/unload_lora_adapter`."""

    serializer_class = UnloadSerializer

    async def post(self, request: Request) -> HttpResponse:
        name = (await sync_to_async(self.read)()).validated_data["lora_name"]
        if (adapter := await self.get_queryset().filter(name=name).afirst()) is None:
            raise ApiError(Failure(404, "not_found", f"The adapter {name[:200]!r} cannot be found.", "lora_name"))
        await sync_to_async(self.remove)(adapter)
        return _success(adapter, "removed")


def _success(adapter: Adapter, verb: str) -> HttpResponse:
    """Answers in vLLM's words, which scripts look for."""
    return HttpResponse(f"Success: LoRA adapter '{adapter.name}' {verb} successfully.", "text/plain; charset=utf-8")
