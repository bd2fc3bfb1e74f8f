"""`/api/keys`: lists, creates, changes and revokes keys. Only the response that creates a key has its secret."""

from typing import Any

from django.contrib.admin.models import ADDITION
from django.db.models import QuerySet
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inference_site.accounts.models import LIMITS, ApiKey, refuse_past_expiry
from inference_site.automation.base import OperatorView, changes_to
from inference_site.batches.revocation import cancel_revoked_work
from inference_site.common.changes import describe_changes, describe_values
from inference_site.registry.models import ServedModel
from inference_site.usage.models import tokens_this_month

MAX_MODELS = 1000


class ApiKeySerializer(serializers.ModelSerializer):
    """A key as the API reads and shows it."""

    allowed_models = serializers.ListField(child=serializers.CharField(), required=False, max_length=MAX_MODELS)
    tokens_this_month = serializers.IntegerField(read_only=True)

    class Meta:
        model = ApiKey
        fields = ["id", "name", "prefix", "state", "operator", "metrics_only", "revoked", "expires_at"]
        fields += ["allowed_models", *LIMITS, "tokens_this_month", "created_at"]

    def validate_allowed_models(self, names: list[str]) -> list[str]:
        """Refuses a name that no model has, unless the key already lists it. A model goes by its first."""
        names = [model.name if (model := ServedModel.named(name)) else name for name in names]
        known = {*ServedModel.objects.values_list("name", flat=True), *getattr(self.instance, "allowed_models", ())}
        if unknown := set(names) - known:
            raise serializers.ValidationError(f"No model is named {min(unknown)[:200]!r}.")
        return sorted(set(names))

    def validate_expires_at(self, moment: Any) -> Any:
        refuse_past_expiry(moment, getattr(self.instance, "expires_at", None))
        return moment

    def validate(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Refuses a change that would make the key both an operator's and one for metrics alone."""
        before = {name: getattr(self.instance, name, False) for name in ("operator", "metrics_only")}
        ApiKey(**before | changes).clean()
        return changes


class KeyView(OperatorView):
    serializer_class = ApiKeySerializer

    def get_queryset(self) -> QuerySet[ApiKey]:
        return ApiKey.objects.annotate(tokens_this_month=tokens_this_month()).select_related("owner").order_by("pk")


class Keys(KeyView):
    """`/api/keys`."""

    get = OperatorView.list_rows

    def post(self, request: Request) -> Response:
        key = ApiKey(**(given := self.read().validated_data))
        secret = key.issue()
        self.record(key, f"Created{describe_values(changes_to(ApiKey(), given))}", ADDITION)
        return Response({**self.show(key.pk), "key": secret}, 201, headers={"Cache-Control": "no-store"})


class OneKey(KeyView):
    """`/api/keys/{id}`."""

    def get(self, request: Request, pk: int) -> Response:
        return Response(self.show(pk))

    def patch(self, request: Request, pk: int) -> Response:
        changes = self.read(key := self.find(pk)).validated_data
        return self._change(key, changes, describe_changes(changes_to(key, changes)))

    def delete(self, request: Request, pk: int) -> Response:
        """Revokes the key, which cancels its unfinished work. The row stays, since its requests name it."""
        return self._change(self.find(pk), {"revoked": True}, "Revoked")

    def _change(self, key: ApiKey, changes: dict[str, Any], what: str) -> Response:
        ApiKey.objects.filter(pk=key.pk).update(**changes)
        cancel_revoked_work()
        self.record(key, what)
        return Response(self.show(key.pk))
