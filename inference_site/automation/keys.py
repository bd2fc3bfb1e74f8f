"""`/api/keys`: lists, creates, changes, rotates and revokes keys. Only the response that makes a secret has it."""

from datetime import timedelta
from typing import Any

from django.contrib.admin.models import ADDITION
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from engine.types import InvalidRequest
from inference_site.accounts.models import LIMITS, ApiKey, Team, refuse_past_expiry
from inference_site.accounts.rotation import MAX_OVERLAP, check_import, describe_rotation, rotate
from inference_site.api.http.auth import caller
from inference_site.automation.base import OperatorView, changes_to
from inference_site.batches.revocation import cancel_revoked_work
from inference_site.common.changes import describe_changes, describe_values
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs.limits import follow_team
from inference_site.registry.names import allowable_names, look_up
from inference_site.usage.models import tokens_this_month

MAX_MODELS = 1000
ROTATES_ONLY_ITSELF = Failure(
    403,
    "not_a_prompt_reader",
    "A new secret opens a key's stored requests, and this operator key was made by someone who may not read prompts. "
    "Use one that an administrator or a Prompt reader made.",
)
UNCACHED = {"Cache-Control": "no-store"}


class TeamField(serializers.PrimaryKeyRelatedField):
    """A team, which is shown by its id and given by its id or its name."""

    def to_internal_value(self, given: Any) -> Team:
        if not (isinstance(given, str) and given.isprintable()) and not (type(given) is int and 0 < given < 2**63):
            raise serializers.ValidationError("Give a team's id or its name.")
        if team := Team.objects.current().filter(**{"name" if isinstance(given, str) else "pk": given}).first():
            return team
        raise serializers.ValidationError(f"There is no team {given!r:.100}.")


class ApiKeySerializer(serializers.ModelSerializer):
    """A key as the API reads and shows it."""

    allowed_models = serializers.ListField(child=serializers.CharField(), required=False, max_length=MAX_MODELS)
    team = TeamField(queryset=Team.objects.current(), required=False, allow_null=True)
    key = serializers.CharField(write_only=True, required=False, allow_null=True)  # a secret to import
    tokens_this_month = serializers.IntegerField(read_only=True)
    old_secret_works_until = serializers.DateTimeField(read_only=True)

    class Meta:
        model = ApiKey
        fields = ["id", "name", "prefix", "state", "operator", "metrics_only", "revoked", "expires_at"]
        fields += ["allowed_models", "team", "store_no_content", *LIMITS, "tokens_this_month"]
        fields += ["key", "old_secret_works_until", "created_at"]

    def validate_key(self, secret: str | None) -> str | None:
        if self.instance:
            raise serializers.ValidationError("A key gets a new secret from POST /api/keys/{id}/rotate.")
        if secret:
            check_import(secret)
        return secret

    def validate_allowed_models(self, names: list[str]) -> list[str]:
        """Refuses a name that no model or alias has, unless the key already lists it. A model goes by its first."""
        names = [served.name if (served := look_up(name)) else name for name in names]
        known = {*allowable_names(), *getattr(self.instance, "allowed_models", ())}
        if unknown := set(names) - known:
            raise serializers.ValidationError(f"No model or alias is named {min(unknown)[:200]!r}.")
        return sorted(set(names))

    def validate_expires_at(self, moment: Any) -> Any:
        refuse_past_expiry(moment, getattr(self.instance, "expires_at", None))
        return moment

    def validate(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Refuses a change that would make the key both an operator's and one for metrics alone."""
        before = {name: getattr(self.instance, name, False) for name in ("operator", "metrics_only")}
        ApiKey(**{name: changes.get(name, value) for name, value in before.items()}).clean()
        return changes


class RotationSerializer(serializers.Serializer):
    """The body of a rotation."""

    overlap_seconds = serializers.IntegerField(default=0, min_value=0, max_value=int(MAX_OVERLAP.total_seconds()))
    key = serializers.CharField(default=None, allow_null=True)


class KeyView(OperatorView):
    serializer_class = ApiKeySerializer

    def get_queryset(self) -> QuerySet[ApiKey]:
        keys = ApiKey.objects.annotate(tokens_this_month=tokens_this_month()).order_by("pk")
        return keys.select_related("owner").prefetch_related("retired_secrets")


class Keys(KeyView):
    """`/api/keys`."""

    get = OperatorView.list_rows

    def post(self, request: Request) -> Response:
        imported = (given := self.read().validated_data).pop("key", None)
        secret = (key := ApiKey(**given, rotates_others=caller(request).rotates_others)).issue(imported)
        self.record(key, f"Created{describe_values(changes_to(ApiKey(), given))}", ADDITION)
        return Response({**self.show(key.pk), "key": secret}, 201, headers=UNCACHED)


class OneKey(KeyView):
    """`/api/keys/{id}`."""

    def get(self, request: Request, pk: int) -> Response:
        return Response(self.show(pk))

    def patch(self, request: Request, pk: int) -> Response:
        changes = self.read(key := self.find(pk)).validated_data
        what = describe_changes(changes_to(key, changes))
        if changes.get("operator") and not key.operator:
            changes["rotates_others"] = caller(request).rotates_others
        return self._change(key, changes, what)

    def delete(self, request: Request, pk: int) -> Response:
        """Revokes the key, which cancels its unfinished work. The row stays, since its requests name it."""
        return self._change(self.find(pk), {"revoked": True}, "Revoked")

    def _change(self, key: ApiKey, changes: dict[str, Any], what: str) -> Response:
        ApiKey.objects.filter(pk=key.pk).update(**changes)
        if "team" in changes:
            follow_team(self.find(key.pk))
        cancel_revoked_work()
        self.record(key, what)
        return Response(self.show(key.pk))


class KeyRotation(KeyView):
    """`/api/keys/{id}/rotate`."""

    def post(self, request: Request, pk: int) -> Response:
        key, given = self.find(pk), self.read(kind=RotationSerializer).validated_data
        if not (caller(request).rotates_others or caller(request).pk == pk):
            raise ApiError(ROTATES_ONLY_ITSELF)
        try:
            secret = rotate(key, overlap := timedelta(seconds=given["overlap_seconds"]), given["key"])
        except ValidationError as error:
            raise InvalidRequest(error.messages[0], "key") from None
        self.record(key, describe_rotation(overlap))
        return Response({**self.show(pk), "key": secret}, headers=UNCACHED)
