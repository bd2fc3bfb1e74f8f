"""What the operator's routes share: who may call them, how a body is read, and the history of what they change."""

from typing import Any

from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.db.models import Model
from rest_framework import serializers
from rest_framework.generics import GenericAPIView
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from engine.types import InvalidRequest
from inference_site.api.http.auth import caller
from inference_site.common.errors import ApiError, Failure
from inference_site.protocols.body import read_body

NOT_AN_OPERATOR = Failure(403, "not_an_operator", "This needs an operator key, as from `key create NAME --operator`.")
AUTHOR = "(API)"  # of changes in the history. No one can log in with it, or choose such a name


class IsOperator(BasePermission):
    def has_permission(self, request: Request, view: Any) -> bool:
        if not caller(request).operator:
            raise ApiError(NOT_AN_OPERATOR)
        return True


class OperatorView(GenericAPIView):
    permission_classes = [IsOperator]

    def find(self, pk: int) -> Any:
        rows = self.get_queryset()
        if row := rows.filter(pk=pk).first():
            return row
        raise ApiError(Failure(404, "not_found", f"There is no {rows.model._meta.verbose_name} with the id {pk}."))

    def read(self, instance: Model | None = None) -> serializers.BaseSerializer:
        return validated(self.get_serializer_class(), self.request, instance)

    def show(self, row: Model) -> Any:
        return self.get_serializer(self.find(row.pk)).data

    def show_all(self) -> dict[str, Any]:
        return {"object": "list", "data": self.get_serializer(self.get_queryset(), many=True).data}

    def record(self, row: Model, what: str, flag: int = CHANGE) -> None:
        author, _ = User.objects.get_or_create(
            username=AUTHOR, defaults={"is_active": False, "password": make_password(None)}
        )
        LogEntry.objects.log_actions(author.pk, [row], flag, f"{what}, with the key “{caller(self.request).name}”.")


def validated(kind: Any, request: Request, instance: Model | None = None) -> Any:
    """A misspelt field is refused, or a limit would silently not apply. Those that are only shown may be sent back."""
    body = read_body(request.body)
    serializer = kind(instance, body, partial=instance is not None)
    if unknown := body.keys() - serializer.fields.keys():
        name = min(unknown)[:100]
        raise InvalidRequest(f"There is no field {name!r}.", name)
    if not serializer.is_valid():
        name, problems = next(iter(serializer.errors.items()))
        while not isinstance(problems, str):
            problems = next(iter(problems.values() if isinstance(problems, dict) else problems))
        raise InvalidRequest(str(problems) if problems.startswith(name) else f"{name}: {problems}", name)
    return serializer
