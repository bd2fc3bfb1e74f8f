"""`/api/teams`: lists, creates, changes and removes teams. A key joins one through `/api/keys`."""

from typing import Any

from django.contrib.admin.models import ADDITION, DELETION
from django.db.models import QuerySet
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inference_site.accounts.models import Team
from inference_site.automation.base import OperatorView, changes_to
from inference_site.common.changes import describe_changes, describe_values
from inference_site.usage.models import tokens_this_month


class TeamSerializer(serializers.ModelSerializer):
    """A team as the API reads and shows it."""

    keys: Any = serializers.PrimaryKeyRelatedField(many=True, read_only=True)
    tokens_this_month = serializers.IntegerField(read_only=True)

    class Meta:
        model = Team
        fields = ["id", "name", "monthly_tokens", "tokens_this_month", "keys", "created_at"]
        extra_kwargs: dict[str, Any] = {"name": {"validators": []}}

    def validate(self, changes: dict[str, Any]) -> dict[str, Any]:
        if "name" in changes:
            Team(pk=getattr(self.instance, "pk", None), name=changes["name"]).clean()
        return changes


class TeamView(OperatorView):
    serializer_class = TeamSerializer

    def get_queryset(self) -> QuerySet[Team]:
        teams = Team.objects.current().annotate(tokens_this_month=tokens_this_month("team"))
        return teams.prefetch_related("keys").order_by("pk")


class Teams(TeamView):
    """`/api/teams`."""

    get = OperatorView.list_rows

    def post(self, request: Request) -> Response:
        team = Team.objects.create(**(given := self.read().validated_data))
        self.record(team, f"Created{describe_values(changes_to(Team(), given))}", ADDITION)
        return Response(self.show(team.pk), 201)


class OneTeam(TeamView):
    """`/api/teams/{id}`."""

    def get(self, request: Request, pk: int) -> Response:
        return Response(self.show(pk))

    def patch(self, request: Request, pk: int) -> Response:
        changes = self.read(team := self.find(pk)).validated_data
        Team.objects.filter(pk=pk).update(**changes)
        self.record(team, describe_changes(changes_to(team, changes)))
        return Response(self.show(pk))

    def delete(self, request: Request, pk: int) -> Response:
        (team := self.find(pk)).remove()
        self.record(team, "Deleted", DELETION)
        return Response({"id": pk, "deleted": True})
