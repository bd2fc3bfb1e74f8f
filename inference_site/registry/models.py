"""`ServedModel`: what should be served. The planner places its replicas, and nodes run them."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models, transaction
from django.db.models import F
from django.utils import timezone

from engine.types import ModelInfo
from inference_site.db.compiled import compiled
from inference_site.fields import JSONText
from inference_site.registry.adapters import Adapter
from inference_site.registry.aliases import MAX_NAME_LENGTH, Alias
from inference_site.registry.model_settings import ModelSettings, RevertedChange
from inference_site.registry.nodes import Node
from inference_site.registry.placements import PlacementSettings, PlacementStatus
from inference_site.registry.prices import ModelPrices
from inference_site.registry.renames import Rename, follow_rename
from inference_site.registry.replicas import STARTING_TIMEOUT, STUCK_AFTER, Replica, ReplicaQuerySet
from inference_site.registry.setting_fields import add_setting_fields

MAX_NAMES = 64


class ServedModel(ModelSettings, PlacementSettings, ModelPrices):
    """A model that the service knows: its name, its settings, and where and when it is to run."""

    name = models.CharField(
        "served name",
        max_length=MAX_NAME_LENGTH,
        unique=True,
        blank=True,
        help_text="What apps send as “model”. Empty is the id or folder.",
    )
    other_names = JSONText(list[str])  # from `serve`. Answers, usage and keys' limits know it only by `name`
    enabled = models.BooleanField(default=True, help_text="A stopped model is unloaded, and unknown to clients.")
    created_at = models.DateTimeField("created", auto_now_add=True)
    updated_at = models.DateTimeField("updated", auto_now=True)

    class Meta:
        verbose_name = "model"
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @transaction.atomic
    def save(self, **options: Any) -> None:
        """Saves it, and forgets its replicas that have ended: saving is also how an operator says "try again"."""
        if not self._state.adding and "update_fields" not in options:
            self.reverted = None
            kept = ("id", "working", "wants_newest")  # a worker may have written these since the row was read
            options["update_fields"] = [field.name for field in self._meta.concrete_fields if field.name not in kept]
        if "name" in (options.get("update_fields") or ()):
            for old in self.row().select_for_update().exclude(name=self.name).values_list("name", flat=True):
                follow_rename(self.pk, old, self.name)
        super().save(**options)
        self.replicas.ended().delete()

    def clean(self) -> None:
        """Fills in the default name, makes local paths absolute, and checks the settings."""
        if not self.source:
            return
        self.name = self.name or self.source
        for field in ("source", "name", "revision"):
            if not getattr(self, field).isprintable():
                raise ValidationError({field: f"{field} must be printable text."})
        self.source = absolute_source(self.source)  # workers may run from elsewhere
        self._check_names()
        self.clean_placement()
        super().clean()
        if draft := self.engine_config().draft_config():
            self.assign(
                {"speculative_config": self.settings["speculative_config"] | {"model": absolute_source(draft.model)}}
            )

    def _check_names(self) -> None:
        """Raises `ValidationError` unless each of its names is well formed, and would lead to no other model."""
        if len(self.names) > MAX_NAMES or not all(
            n.isprintable() and 0 < len(n) <= MAX_NAME_LENGTH for n in self.names
        ):
            message = f"A model may have {MAX_NAMES} names, each of 1 to {MAX_NAME_LENGTH} printable characters."
            raise ValidationError({"name": message})
        for name in self.names:
            if (other := self.named(name)) and other.pk != self.pk and not name == self.name == other.name:
                raise ValidationError({"name": f"{name} is already a name of the model {other.name}."})
        if alias := Alias.objects.filter(name__in=self.names).first():
            raise ValidationError({"name": f"{alias.name} is already the name of an alias."})
        if adapter := Adapter.objects.filter(name__in=self.names).first():
            raise ValidationError({"name": f"{adapter.name} is already the name of an adapter."})

    @property
    def names(self) -> list[str]:
        return [self.name, *(self.other_names or ())]

    @property
    def is_named_by_mistake(self) -> bool:
        """Whether its name is only a copy of a source that has never loaded, so that no client can depend on it."""
        return self.working is None and bool(self.name) and absolute_source(self.name) == self.source

    @classmethod
    def enabled_names(cls) -> "models.QuerySet[ServedModel, str]":
        """Returns the names that clients can use, in alphabetical order."""
        return cls.objects.filter(enabled=True).values_list("name", flat=True)

    @classmethod
    def named(cls, name: str) -> "ServedModel | None":
        """Returns the enabled model that clients know by this name."""
        if not name.isprintable():
            return None
        return _enabled(name).first() or next((one for one in _with_other_names().all() if name in one.names), None)

    @classmethod
    @transaction.atomic
    def apply_command_line(cls, sources: Mapping[str, str], flags: Mapping[str, Any]) -> None:
        """Serves these models (name to source) in place of those that the last command line named.

        A flag that was dropped returns to its default. Settings that no flag has touched stay as the admin left them.
        A model that comes back under another name is renamed, unless an alias has taken that name.
        """
        earlier = cls.objects.filter(serve_flags__isnull=False)
        earlier.update(other_names=None)
        unnamed = list(earlier.exclude(name__in=sources))
        earlier.exclude(name__in=sources).update(enabled=False, serve_flags=None)
        for name, source in sources.items():
            same = (one for one in unnamed if one._is_meant_by(name, source, flags))
            model = cls.objects.filter(name=name).first() or next(same, None) or cls()
            unnamed = [one for one in unnamed if one != model]
            if not (model.pk and Alias.objects.filter(name=name).exists()):
                model.name = name
            model._take_flags(source, flags)
            model.full_clean()
            model.save()

    def _take_flags(self, source: str, flags: Mapping[str, Any]) -> None:
        dropped = {flag: getattr(ServedModel(), flag) for flag in self.serve_flags or ()}
        self.assign({**dropped, **flags, "source": source, "enabled": True, "serve_flags": list(flags)})

    def _is_meant_by(self, name: str, source: str, flags: Mapping[str, Any]) -> bool:
        """Tells whether a command line means this model by another name: one that it once had, or all else is the same.

        Other settings under another name are another model, which inherits no keys, usage or settings to revert to.
        """
        if self.source != absolute_source(source):
            return False
        (flagged := copy(self))._take_flags(self.source, flags)
        return flagged.settings == self.settings or Rename.objects.filter(model_id=self.pk, old=name).exists()

    def start(self) -> None:
        self.enabled = True
        self.save(update_fields=["enabled", "updated_at"])

    def stop(self) -> None:
        self.enabled = False
        self.save(update_fields=["enabled", "updated_at"])

    def restart(self) -> None:
        """Has every replica replaced, on the same commit."""
        self.row().update(restarts=F("restarts") + 1)
        self.start()

    def update(self) -> None:
        """Reloads it from the newest commit of its revision, or from what its folder holds now."""
        self.wants_newest, self.reverted = bool(self.working and self.working.commit), None
        self.save(update_fields=["wants_newest", "reverted"])
        if self.wants_newest:
            self.start()
        else:
            self.restart()

    @transaction.atomic
    def revert_failed_change(self) -> RevertedChange | None:
        """Goes back to the settings that last worked, if a change has failed. Returns what was reverted."""
        with suppress(ServedModel.DoesNotExist):  # then it has no replicas either
            self.refresh_from_db(from_queryset=ServedModel.objects.select_for_update())
        if not (failure := self.failure_of_change()):
            return None
        tried = {name: getattr(self, name) for name in self.untested_changes}
        worked = ServedModel().settings | self.working.settings
        self.assign({name: worked[name] for name in tried})
        self.wants_newest, self.reverted = False, RevertedChange(tried, failure.error, timezone.now())
        if self.serve_flags is not None:  # so that a restored flag still returns to its default when it is dropped
            self.serve_flags = sorted({*self.serve_flags, *self.working.serve_flags})
        settings = ["source", "engine_settings"]
        self.save(update_fields=[*settings, "wants_newest", "reverted", "serve_flags", "updated_at"])
        return self.reverted

    def failure_of_change(self) -> Replica | None:
        """Returns a replica which shows that the untested change has failed, where the model ran or everywhere."""
        failures = self._failures() if self.is_untested else []
        if failures and self._fails_everywhere(failures):
            return failures[0]
        return next((failure for failure in failures if failure.reload), None)

    def best_replica(self) -> Replica | None:
        """Returns the replica that is nearest to serving."""
        return min(self.replicas.all(), key=lambda replica: Replica.BEST_FIRST.index(replica.state), default=None)

    @property
    def state(self) -> str:
        """The state that operators see: that of its best replica, "waiting" for one, or "unloaded" until called."""
        replica = self.best_replica()
        if not self.enabled:
            return "stopped" if replica is None or replica.state in Replica.ENDED else "draining"
        is_absent = replica is None or replica.shown_state == "stopped"
        if replica and self.on_demand and replica.state == Replica.State.STOPPED:  # how it ended no longer matters
            is_absent = replica.crashes < STUCK_AFTER
        if replica and not is_absent:
            return replica.shown_state
        return "unloaded" if self.on_demand and not self.waiting_reason else "waiting"

    @property
    def waiting_reason(self) -> str:
        """The planner's words on why it has fewer replicas than it should. Empty if it has enough."""
        reasons = PlacementStatus.objects.filter(model=self.pk).values_list("reason", flat=True)
        return reasons.first() or "" if self.enabled else ""

    def known_info(self) -> ModelInfo | None:
        """Returns what a ready replica says of the model, or for one that loads on demand, what the last one said."""
        if replica := self.replicas.ready().first():
            return replica.info
        last = PlacementStatus.objects.filter(model=self.pk, info_version=self.version)
        return last.values_list("info", flat=True).first() if self.on_demand else None

    @property
    def shown_replicas(self) -> list[Replica]:
        """The replicas that the console lists: those that are live, and those that ended with an error."""
        return [replica for replica in self.replicas.all() if replica.error or replica.state not in Replica.ENDED]

    @property
    def ready_count(self) -> int:
        return sum(replica.state == Replica.State.READY for replica in self.replicas.all())

    def is_reloading(self) -> bool:
        """Tells whether a replica is being replaced on request. Requests then wait, however long that takes."""
        successors = self.placements.filter(reload=True, retiring="", node__in=Node.objects.up().values("name"))
        return self.replicas.filter(state=Replica.State.DRAINING).exists() or successors.exists()

    def can_wake(self) -> bool:
        """Tells whether it loads on demand, and nothing is known to stop it. Requests then wait without limit."""
        if not self.on_demand or not Node.objects.up().exists() or self._is_blocked():
            return False
        last = self.replicas.filter(placement__in=self.placements.all()).values_list("crashes", flat=True).first()
        return (last or 0) < STUCK_AFTER

    def is_ready(self) -> bool:
        return self.replicas.ready().exists()

    def is_up(self) -> bool:
        """Tells whether an alias should send it requests, and not to its fallback. Probes ask the same."""
        return self.is_ready() or self.can_wake()

    def is_broken(self) -> bool:
        """Tells whether waiting is pointless: it fails to load wherever it is tried, and has nothing to revert to."""
        return bool(failures := self._failures()) and not self.is_untested and self._fails_everywhere(failures)

    def _failures(self) -> list[Replica]:
        """Returns the replicas that failed to load its present settings."""
        return [replica for replica in _failed_replicas(self.pk).all() if not replica.is_outdated(self)]

    def _is_blocked(self) -> bool:
        return PlacementStatus.objects.filter(model=self.pk, is_blocked=True).exists()

    def _fails_everywhere(self, failures: list[Replica]) -> bool:
        """Tells whether these failures cover every node and number that has a replica, or is getting or has lost one.

        For a model that isn't on every node, the planner knows whether another node could take it.
        """
        if self.is_ready():
            return False
        if not self.is_on_every_node:
            return self._is_blocked()
        recent = self.replicas.live() | self.replicas.filter(heartbeat_at__gte=timezone.now() - STARTING_TIMEOUT)
        placed = self.placements.filter(node__in=Node.objects.up().values("name"))
        slots = {slot for rows in (recent, placed) for slot in rows.values_list("node", "number")}
        return slots <= {(failure.node, failure.number) for failure in failures}


add_setting_fields(ServedModel)


def absolute_source(source: str) -> str:
    """Returns a source with its path absolute, if it is a folder, a file or FOLDER:QUANT on this machine."""
    for place in filter(None, (source, source.rpartition(":")[0])):
        with suppress(OSError, RuntimeError):  # then it is no path, and the engine will say so
            if (path := Path(place).expanduser()).exists():
                return f"{path.absolute()}{source.removeprefix(place)}"
    return source


@compiled
def _enabled(name: str) -> models.QuerySet[ServedModel]:
    return ServedModel.objects.filter(enabled=True, name=name)


@compiled
def _with_other_names() -> models.QuerySet[ServedModel]:
    return ServedModel.objects.filter(enabled=True, other_names__isnull=False)


@compiled
def _failed_replicas(model_id: int) -> ReplicaQuerySet:
    return Replica.objects.filter(model=model_id, state=Replica.State.FAILED).defer("log")
