"""`/api/aliases`: lists, creates, moves and removes aliases."""

from typing import Any

import msgspec
from django.contrib.admin.models import ADDITION, DELETION
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inference_site.automation.base import OperatorView, changes_to, refusing
from inference_site.common.changes import describe_changes, describe_values
from inference_site.registry.aliases import MAX_NAME_LENGTH, Alias, Routing
from inference_site.registry.moves import change_alias, undo_move
from inference_site.registry.names import answering


class OptionalName(serializers.CharField):
    """A served name that is null in JSON where it is empty in its column."""

    def __init__(self) -> None:
        super().__init__(required=False, allow_blank=True, allow_null=True, max_length=MAX_NAME_LENGTH)

    def run_validation(self, *args: Any, **kwargs: Any) -> str:
        return super().run_validation(*args, **kwargs) or ""

    def to_representation(self, value: str) -> Any:
        return value or None


class AliasSerializer(serializers.ModelSerializer):
    """An alias as the API reads and shows it."""

    fallback = OptionalName()
    candidate = OptionalName()
    answering = serializers.SerializerMethodField()
    previous = serializers.SerializerMethodField()

    class Meta:
        model = Alias
        fields = ["id", "name", *Routing.__struct_fields__, "answering", "previous", "created_at", "updated_at"]

    def get_answering(self, alias: Alias) -> str | None:
        return target.name if (target := answering(alias)) else None

    def get_previous(self, alias: Alias) -> dict[str, Any] | None:
        earlier = msgspec.to_builtins(alias.previous)
        return earlier and {name: None if value == "" else value for name, value in earlier.items()}


class AliasView(OperatorView):
    queryset = Alias.objects.all()
    serializer_class = AliasSerializer


class Aliases(AliasView):
    """`/api/aliases`."""

    get = OperatorView.list_rows

    def post(self, request: Request) -> Response:
        with refusing():
            change_alias(alias := Alias(), **self.read().validated_data)
        self.record(alias, f"Created{describe_values(changes_to(Alias(), alias.settings))}", ADDITION)
        return Response(self.show(alias.pk), 201)


class OneAlias(AliasView):
    """`/api/aliases/{id}`."""

    def get(self, request: Request, pk: int) -> Response:
        return Response(self.show(pk))

    def patch(self, request: Request, pk: int) -> Response:
        before, alias = self.find(pk), self.find(pk)
        with refusing():
            change_alias(alias, **self.read(alias).validated_data)
        self.record(alias, describe_changes(changes_to(before, alias.settings)))
        return Response(self.show(pk))

    def delete(self, request: Request, pk: int) -> Response:
        self.record(alias := self.find(pk), "Deleted", DELETION)
        alias.delete()
        return Response({"id": pk, "deleted": True})


class AliasUndo(AliasView):
    """`/api/aliases/{id}/undo`."""

    def post(self, request: Request, pk: int) -> Response:
        before, alias = self.find(pk), self.find(pk)
        with refusing():
            undo_move(alias)
        self.record(alias, f"Undid the last move. {describe_changes(changes_to(before, alias.settings))}")
        return Response(self.show(pk))
