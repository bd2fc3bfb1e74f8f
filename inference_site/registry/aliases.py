"""`Alias`: a stable name that points at a model. `names.py` follows one, and `moves.py` checks and saves a change."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q
from msgspec import Struct
from msgspec.structs import asdict

from inference_site.fields import JSONText

MAX_NAME_LENGTH = 1024
POINTERS = ("model", "fallback", "candidate")  # each holds a served name


class Routing(Struct, frozen=True, kw_only=True):
    """Where an alias leads."""

    model: str
    fallback: str = ""
    candidate: str = ""
    candidate_share: float = 0

    def __str__(self) -> str:
        others = [f"fallback {self.fallback}"] if self.fallback else []
        others += [f"{self.candidate_share * 100:g}% to {self.candidate}"] if self.candidate else []
        return f"{self.model} ({', '.join(others)})" if others else self.model


def check_share(share: float) -> None:
    if not 0 <= share <= 1:
        raise ValidationError("A share is from 0 to 1, so 0.1 is one request in ten.")


class AliasQuerySet(models.QuerySet["Alias"]):
    """Finds aliases by where they lead."""

    def leading_to(self, name: str) -> "AliasQuerySet":
        return self.filter(Q(model=name) | Q(fallback=name) | Q(candidate=name))


class Alias(models.Model):
    """A name that clients send as a model's, and the models that answer under it."""

    name = models.CharField(max_length=MAX_NAME_LENGTH, unique=True, help_text="What apps send as “model”.")
    model = models.CharField(max_length=MAX_NAME_LENGTH, help_text="It answers, unless it is down.")
    fallback = models.CharField(
        max_length=MAX_NAME_LENGTH, blank=True, help_text="It answers while the model is stopped, failing or loading."
    )
    candidate = models.CharField(
        max_length=MAX_NAME_LENGTH, blank=True, help_text="It answers a share of the requests, drawn at random."
    )
    candidate_share = models.FloatField(
        "candidate's share", default=0, validators=[check_share], help_text="From 0 to 1: 0.1 is one request in ten."
    )
    previous = JSONText(Routing)  # before its last move
    created_at = models.DateTimeField("created", auto_now_add=True)
    updated_at = models.DateTimeField("updated", auto_now=True)

    objects = AliasQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "aliases"
        ordering = ["name"]
        default_permissions = ()  # those for models cover it

    def __str__(self) -> str:
        return self.name

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that an operator sets, by name."""
        return {"name": self.name, **asdict(self.routing)}

    @property
    def routing(self) -> Routing:
        return Routing(**{name: getattr(self, name) for name in Routing.__struct_fields__})
