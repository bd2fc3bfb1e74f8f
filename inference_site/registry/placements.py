"""What the planner has decided: `Placement`, a replica that a node is to run, and each model's `PlacementStatus`.

Also the settings with which an operator steers it.
"""

from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from engine.types import ModelInfo
from inference_site.fields import JSONText
from inference_site.registry.nodes import check_labels

MAX_REPLICAS = 64  # on each node
MAX_TOTAL_REPLICAS = 1024
MAX_IDLE_SECONDS = 365 * 24 * 3600
IDLE_SECONDS = 300
PLACEMENT_SETTINGS = ("on_demand", "idle_seconds", "min_replicas", "max_replicas", "node_labels")


def _between(least: int, most: int) -> list[Any]:
    return [MinValueValidator(least), MaxValueValidator(most)]


class PlacementSettings(models.Model):
    """The part of `ServedModel` that says where and when it runs. A change to it reloads nothing."""

    replica_count = models.IntegerField(
        "replicas",
        default=1,
        validators=_between(1, MAX_REPLICAS),
        help_text="On each node. They are spread over its GPUs.",
    )
    on_demand = models.BooleanField(
        default=False,
        help_text="Load it at its first request, and unload it when idle or when another needs its room.",
    )
    idle_seconds = models.IntegerField(
        default=IDLE_SECONDS,
        blank=True,
        validators=_between(0, MAX_IDLE_SECONDS),
        help_text="How long a replica that was started for demand is kept once it isn't needed.",
    )
    min_replicas = models.IntegerField(
        "least replicas",
        null=True,
        blank=True,
        validators=_between(0, MAX_TOTAL_REPLICAS),
        help_text="On all nodes together, in place of a number on each node.",
    )
    max_replicas = models.IntegerField(
        "most replicas",
        null=True,
        blank=True,
        validators=_between(1, MAX_TOTAL_REPLICAS),
        help_text="On all nodes together. It grows to so many while requests queue up.",
    )
    node_labels = models.JSONField(default=list, blank=True, help_text="It runs only on nodes that have all of these.")

    class Meta:
        abstract = True

    def clean_placement(self) -> None:
        """Fills in what a form left empty, and raises `ValidationError` for settings that contradict each other."""
        if self.idle_seconds is None:
            self.idle_seconds = IDLE_SECONDS
        try:
            self.node_labels = check_labels([] if self.node_labels is None else self.node_labels)
        except ValueError as error:
            raise ValidationError({"node_labels": str(error)}) from error
        if self.on_demand and self.min_replicas:
            message = "An on_demand model keeps no replica while it is idle. Unset min_replicas, or on_demand."
            raise ValidationError({"min_replicas": message})
        if self.min_replicas == 0 and not self.on_demand:
            raise ValidationError({"min_replicas": "min_replicas can be 0 only for a model that is on_demand."})
        if self.least_replicas > self.most_replicas:
            raise ValidationError({"max_replicas": f"max_replicas must be at least min_replicas, {self.min_replicas}."})

    @property
    def is_on_every_node(self) -> bool:
        """Whether each node runs `replica_count` replicas. If not, they are counted over all nodes together."""
        return not self.on_demand and self.min_replicas is None and self.max_replicas is None

    @property
    def least_replicas(self) -> int:
        return 0 if self.on_demand else self.min_replicas or 1

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.min_replicas or self.replica_count


class Placement(models.Model):
    """A share of one device or of several GPUs, in which a node keeps a replica of a model running.

    Only the planner makes one, and sets `retiring`. Its node deletes it, once no process is left that uses the memory.
    """

    model = models.ForeignKey("registry.ServedModel", models.CASCADE, related_name="placements")
    node = models.CharField(max_length=300, db_index=True)
    number = models.IntegerField()  # among its model's on that node. One that replaces it there has the same
    gpu = models.TextField("GPU", blank=True)  # the UUID for each rank, with commas between. Empty is the RAM
    share_bytes = models.BigIntegerField()  # of each device
    version = models.CharField(max_length=32)  # of the model's settings, which the share was worked out for
    replaces = models.BigIntegerField(null=True)  # the placement that serves until this one does
    reload = models.BooleanField(default=False)  # whether it is to take a working replica's place, and hasn't yet
    retiring = models.CharField(max_length=200, blank=True)  # why its replica is to be drained

    class Meta:
        ordering = ["id"]
        default_permissions = ()

    @property
    def devices(self) -> list[str]:
        """The UUIDs of its GPUs, or one empty string for the RAM."""
        return self.gpu.split(",")


class PlacementStatus(models.Model):
    """What is known of a model beyond its replicas: why it waits, since when, and what it is like once loaded."""

    model = models.OneToOneField("registry.ServedModel", models.CASCADE, primary_key=True, related_name="+")
    reason = models.TextField(blank=True)  # why it has fewer replicas than it should
    is_blocked = models.BooleanField(default=False)  # no node can take it, so waiting for a turn won't help
    short_since = models.FloatField(null=True)  # Unix time, since when it has lacked a replica
    surplus_since = models.FloatField(null=True)  # and since when it has had more than its queue calls for
    called_at = models.DateTimeField(null=True)  # by a call that stores no request, such as a tokenizer's
    info = JSONText(ModelInfo)  # of the last replica that loaded
    info_version = models.CharField(max_length=32, blank=True)

    class Meta:
        default_permissions = ()

    @classmethod
    def record(cls, model_id: int, **fields: Any) -> None:
        """Sets these fields of a model's status, which is made if there is none."""
        status = cls(model_id=model_id, **fields)
        PlacementStatus.objects.bulk_create(
            [status], update_conflicts=True, unique_fields=["model"], update_fields=list(fields)
        )
