"""`Adapter`: a LoRA adapter under a name of its own, which its base model's replicas serve."""

from datetime import timedelta
from typing import Any

from django.db import models
from django.utils import timezone
from msgspec import Struct

from engine.types import LoraAdapter
from inference_site.fields import JSONText
from inference_site.registry.aliases import MAX_NAME_LENGTH

MAX_PROBLEM_LENGTH = 2000
RETRY_AFTER = timedelta(seconds=30)  # for which an alias avoids an adapter that has failed


class AdapterSource(Struct, frozen=True):
    """Where a worker finds an adapter. A request keeps its own copy, so removing the adapter drops no accepted work."""

    name: str
    source: str
    revision: str | None = None


class Adapter(models.Model):
    """A registered adapter. Workers load it when a request asks for it, so no change here reloads its base."""

    name = models.CharField(
        "served name", max_length=MAX_NAME_LENGTH, unique=True, help_text="What apps send as “model”."
    )
    model = models.ForeignKey(
        "registry.ServedModel",
        models.CASCADE,
        related_name="adapters",
        verbose_name="base model",
        help_text="The model that it was trained on, or a quantized copy of that.",
    )
    source = models.CharField(
        "hub id or folder",
        max_length=1024,
        help_text="A Hugging Face id, or a folder on the nodes, as peft saved it.",
    )
    revision = models.CharField(
        max_length=200, blank=True, help_text="A branch, tag or commit on the hub. The default is main."
    )
    found = JSONText(LoraAdapter)  # what a node last read. It stays on that commit
    problem = models.TextField(blank=True, editable=False)  # why a worker couldn't load it, until one can
    failed_at = models.DateTimeField(null=True, editable=False)
    from_serve = models.BooleanField(default=False, editable=False)  # whether the command line names it
    created_at = models.DateTimeField("created", auto_now_add=True)
    updated_at = models.DateTimeField("updated", auto_now=True)

    class Meta:
        ordering = ["name"]
        default_permissions = ()  # those for models cover it

    def __str__(self) -> str:
        return self.name

    @property
    def located(self) -> AdapterSource:
        return AdapterSource(self.name, self.source, self.found.revision if self.found else self.revision or None)

    @property
    def state(self) -> str:
        """The state that operators see: its base's, unless it has failed to load itself."""
        return "failed" if self.problem and self.model.enabled else self.model.state

    @property
    def has_just_failed(self) -> bool:
        return self.failed_at is not None and timezone.now() - self.failed_at < RETRY_AFTER

    def accept(self, found: LoraAdapter | None) -> None:
        """Takes what a check has found, without saving."""
        self.found, self.problem, self.failed_at = found, "", None

    @classmethod
    def report(cls, tried: AdapterSource, outcome: LoraAdapter | str) -> None:
        """Records what a worker has read, or why it couldn't, unless the adapter has been changed since."""
        if (adapter := cls.objects.filter(name=tried.name).first()) is None or adapter.located != tried:
            return
        changes: dict[str, Any] = {"found": outcome, "problem": "", "failed_at": None}
        if isinstance(outcome, str):
            problem = outcome[:MAX_PROBLEM_LENGTH].replace("\0", "").encode(errors="replace").decode()
            changes = {"problem": problem, "failed_at": timezone.now()}
        cls.objects.filter(pk=adapter.pk, updated_at=adapter.updated_at).update(**changes)
