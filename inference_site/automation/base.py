"""What the operator's routes share: who may call them, how a body is read, and the history of what they change."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.utils.text import capfirst
from rest_framework.generics import GenericAPIView
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import Serializer

from engine.types import InvalidRequest
from inference_site.api.http.auth import caller
from inference_site.common.changes import Change
from inference_site.common.errors import ApiError, Failure
from inference_site.protocols.reading.body import read_body

NOT_AN_OPERATOR = Failure(403, "not_an_operator", "This needs an operator key, as from `key create NAME --operator`.")
AUTHOR = "(API)"  # the user that the history names for these changes. No one can log in with it, or take the name


def changes_to(row: Model, values: Mapping[str, Any]) -> list[Change]:
    """Returns what giving a row these values would change. Only its own fields count, so never a secret."""
    labels = {field.name: str(capfirst(field.verbose_name)) for field in row._meta.fields}
    return [Change(labels[name], getattr(row, name), value) for name, value in values.items() if name in labels]


@contextmanager
def refusing(field_names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns the first of Django's errors into a 400 that names its field, as `field_names` may respell it."""
    try:
        yield
    except ValidationError as error:
        name, (problem, *_) = next(iter(error.message_dict.items()))
        sent = (field_names or {}).get(name, name)
        message = sent + problem.removeprefix(name) if problem.startswith(f"{name} ") else f"{sent}: {problem}"
        raise InvalidRequest(message, sent) from None


class IsOperator(BasePermission):
    """Admits only operator keys."""

    def has_permission(self, request: Request, view: Any) -> bool:
        if not caller(request).operator:
            raise ApiError(NOT_AN_OPERATOR)
        return True


class OperatorView(GenericAPIView):
    """A view of one table, for operator keys."""

    permission_classes = [IsOperator]

    def find(self, pk: int) -> Any:
        """Returns the row with this id, or raises a 404."""
        rows = self.get_queryset()
        if row := rows.filter(pk=pk).first():
            return row
        raise ApiError(Failure(404, "not_found", f"There is no {rows.model._meta.verbose_name} with the id {pk}."))

    def read(self, instance: Model | None = None, kind: type[Serializer] | None = None) -> Any:
        """Returns the validated serializer of the body: a change to `instance`, or else a new row.

        An action gives its own `kind` of serializer, and may then have no body.

        Raises `InvalidRequest` for the first bad field. An unknown field is refused, or a misspelt limit would silently
        not apply. Read-only fields may be sent back.
        """
        body = {} if kind and not self.request.body else read_body(self.request.body)
        serializer: Any = (kind or self.get_serializer)(instance, body, partial=instance is not None)
        if unknown := body.keys() - serializer.fields.keys():
            name = min(unknown)[:100]
            raise InvalidRequest(f"There is no field {name!r}.", name)
        if not serializer.is_valid():
            name, problems = next(iter(serializer.errors.items()))
            while not isinstance(problems, str):
                problems = next(iter(problems.values() if isinstance(problems, dict) else problems))
            raise InvalidRequest(str(problems) if problems.startswith(name) else f"{name}: {problems}", name)
        return serializer

    def show(self, pk: int) -> Any:
        """Returns a row's JSON, read from the database so that it has its annotations."""
        return self.get_serializer(self.find(pk)).data

    def list_rows(self, request: Request) -> Response:
        """Answers a GET of the whole table."""
        return Response({"object": "list", "data": self.get_serializer(self.get_queryset(), many=True).data})

    def record(self, row: Model, what: str, flag: int = CHANGE) -> None:
        """Adds a change to the console's history, with the name of the key that made it."""
        author, _ = User.objects.get_or_create(
            username=AUTHOR, defaults={"is_active": False, "password": make_password(None)}
        )
        LogEntry.objects.log_actions(author.pk, [row], flag, f"{what}, with the key “{caller(self.request)}”.")
