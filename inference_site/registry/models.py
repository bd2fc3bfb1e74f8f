"""What should run (`ServedModel`) and what does (`Replica`). Nodes make the second follow the first.

A replica's state only moves forward: once it has ended, nothing that its worker writes can bring it back.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, transaction
from django.db.models import F, Q
from django.utils import timezone
from msgspec import Struct

from engine.types import EngineConfig, ModelInfo
from inference_site.fields import JSONText
from inference_site.registry import nodes  # noqa: F401 (its tables belong to this app)
from inference_site.registry.model_settings import ModelSettings, Reverted, Working

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
STARTING_TIMEOUT = timedelta(seconds=60)  # its machine is busy loading, and it holds no request
ENDED_KEPT = timedelta(hours=1)
MAX_ERROR_LENGTH = 2000
MAX_REPLICAS = 64


class EngineLoad(Struct, frozen=True):
    """The most that an engine has had in the last few seconds."""

    running: int  # sequences
    waiting: int
    cache_use: float  # the share of its KV cache that they hold


class ServedModel(ModelSettings):
    name = models.CharField(
        "served name",
        max_length=1024,
        unique=True,
        blank=True,
        help_text="What apps send as “model”. Empty is the id or folder.",
    )
    enabled = models.BooleanField(default=True, help_text="A stopped model is unloaded, and unknown to clients.")
    replica_count = models.IntegerField(
        "replicas",
        default=1,
        validators=[MinValueValidator(1), MaxValueValidator(MAX_REPLICAS)],
        help_text="On each node. They are spread over its GPUs.",
    )
    restarts = models.IntegerField(default=0, editable=False)
    serve_flags = JSONText(list[str])  # the settings that `serve` was given for it; None unless `serve` names it
    created_at = models.DateTimeField("created", auto_now_add=True)
    updated_at = models.DateTimeField("updated", auto_now=True)

    class Meta:
        verbose_name = "model"
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def save(self, **options: Any) -> None:
        """Saving is also how an operator says "try again", so earlier failures stop counting."""
        if not self._state.adding and "update_fields" not in options:  # a worker may have written these since
            self.reverted, others = None, ("id", "working", "wants_newest")
            options["update_fields"] = [field.name for field in self._meta.fields if field.name not in others]
        super().save(**options)
        self.replicas.ended().delete()

    def clean(self) -> None:
        if not self.source:
            return
        self.name = self.name or self.source
        for field in ("source", "name", "revision"):
            if not getattr(self, field).isprintable():
                raise ValidationError({field: f"{field} must be printable text."})
        with suppress(OSError, RuntimeError):  # then it is no folder, and the engine will say so
            if (folder := Path(self.source).expanduser()).is_dir():
                self.source = str(folder.absolute())  # workers may run from elsewhere
        super().clean()

    @classmethod
    def named(cls, name: str) -> "ServedModel | None":
        """The enabled model that clients know by this name."""
        return cls.objects.filter(name=name, enabled=True).first() if name.isprintable() else None

    @classmethod
    @transaction.atomic
    def adopt(cls, sources: Mapping[str, str], flags: Mapping[str, Any]) -> None:
        """Serve these models (name to source) in place of those that the last command line named.

        A flag that was dropped returns to its default. Settings that no flag has touched stay as the admin left them.
        """
        cls.objects.filter(serve_flags__isnull=False).exclude(name__in=sources).update(enabled=False, serve_flags=None)
        for name, source in sources.items():
            model = cls.objects.filter(name=name).first() or cls(name=name)
            dropped = {flag: getattr(cls(), flag) for flag in model.serve_flags or ()}
            for field, value in {**dropped, **flags, "source": source, "enabled": True}.items():
                setattr(model, field, value)
            model.serve_flags = list(flags)
            model.full_clean()
            model.save()

    def start(self) -> None:
        self.enabled = True
        self.save(update_fields=["enabled", "updated_at"])

    def stop(self) -> None:
        self.enabled = False
        self.save(update_fields=["enabled", "updated_at"])

    def restart(self) -> None:
        ServedModel.objects.filter(pk=self.pk).update(restarts=F("restarts") + 1)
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
    def revert_failed_change(self) -> Reverted | None:
        """Goes back to what last worked, if a change has failed where the model was running, or everywhere."""
        with suppress(ServedModel.DoesNotExist):  # then it has no replicas either
            self.refresh_from_db(from_queryset=ServedModel.objects.select_for_update())
        if not (failure := self.failure_of_change()):
            return None
        tried = {name: getattr(self, name) for name in self.changes_from(self.working.settings)}
        vars(self).update(self.working.settings)
        self.wants_newest, self.reverted = False, Reverted(tried, failure.error, timezone.now())
        if self.serve_flags is not None:  # so that a restored flag still lapses when it is dropped
            self.serve_flags = sorted({*self.serve_flags, *self.working.serve_flags})
        self.save(update_fields=[*tried, "wants_newest", "reverted", "serve_flags", "updated_at"])
        return self.reverted

    def failure_of_change(self) -> "Replica | None":
        """The replica which shows that the change on trial has failed, if there is one."""
        failures = self._failures() if self.is_on_trial else []
        if failures and self._is_hopeless(failures):
            return failures[0]
        return next((failure for failure in failures if failure.reload), None)

    def best_replica(self) -> "Replica | None":
        return min(self.replicas.all(), key=lambda replica: Replica.BEST_FIRST.index(replica.state), default=None)

    @property
    def state(self) -> str:
        """That of its best replica, or "waiting" for a node to start one."""
        replica = self.best_replica()
        if not self.enabled:
            return "stopped" if replica is None or replica.state in Replica.ENDED else "draining"
        return "waiting" if replica is None or replica.shown_state == "stopped" else replica.shown_state

    @property
    def shown_replicas(self) -> list["Replica"]:
        """Those that live, and those whose end needs explaining."""
        return [replica for replica in self.replicas.all() if replica.error or replica.state not in Replica.ENDED]

    @property
    def ready_count(self) -> int:
        return sum(replica.state == Replica.State.READY for replica in self.replicas.all())

    def is_reloading(self) -> bool:
        """Whether it is down only because it was asked to reload. Its requests then wait, however long that takes."""
        return self.replicas.filter(Q(state="draining") | Q(state__in=Replica.STARTING, reload=True)).exists()

    def is_ready(self) -> bool:
        return self.replicas.ready().exists()

    def is_broken(self) -> bool:
        """Whether waiting is pointless: it fails to load wherever it is tried, and has no settings to go back to."""
        return not self.is_on_trial and bool(failures := self._failures()) and self._is_hopeless(failures)

    def _failures(self) -> list["Replica"]:
        failed = self.replicas.filter(state=Replica.State.FAILED).defer("log")
        return [replica for replica in failed if not replica.is_outdated(self)]

    def _is_hopeless(self, failures: list["Replica"]) -> bool:
        """Whether these failures cover every place that has a replica, or has just lost one and will start another."""
        recent = self.replicas.live() | self.replicas.filter(heartbeat_at__gte=timezone.now() - STARTING_TIMEOUT)
        return set(recent.values_list("node", "number")) <= {(failure.node, failure.number) for failure in failures}


class ReplicaQuerySet(models.QuerySet["Replica"]):
    def live(self) -> "ReplicaQuerySet":
        return self.exclude(state__in=Replica.ENDED)

    def ended(self) -> "ReplicaQuerySet":
        return self.filter(state__in=Replica.ENDED)

    def silent(self) -> "ReplicaQuerySet":
        now = timezone.now()
        late = self.live().filter(heartbeat_at__lt=now - HEARTBEAT_TIMEOUT)
        return late.exclude(state__in=Replica.STARTING, heartbeat_at__gte=now - STARTING_TIMEOUT)

    def ready(self) -> "ReplicaQuerySet":
        return self.filter(state=Replica.State.READY, heartbeat_at__gte=timezone.now() - HEARTBEAT_TIMEOUT)

    def end(self, error: str = "", *, failed: bool = False) -> int:
        text = error[:MAX_ERROR_LENGTH].replace("\0", "").encode(errors="replace").decode()
        return self.live().update(state=Replica.State.FAILED if failed else Replica.State.STOPPED, error=text)


class Replica(models.Model):
    """One life of one worker and its engine."""

    class State(models.TextChoices):
        LOADING = "loading"
        DOWNLOADING = "downloading"
        READY = "ready"
        DRAINING = "draining"  # finishing its requests, and taking no more
        STOPPED = "stopped"
        FAILED = "failed"  # the engine said why it can't load the model

    ENDED = (State.STOPPED, State.FAILED)
    STARTING = (State.LOADING, State.DOWNLOADING)
    BEST_FIRST = ("ready", "draining", "downloading", "failed", "loading", "stopped")

    model = models.ForeignKey(ServedModel, models.CASCADE, related_name="replicas")
    node = models.CharField(max_length=300)
    number = models.IntegerField(default=0)  # among its model's on that node. Its successor has the same
    state = models.CharField(max_length=16, choices=State, default=State.LOADING)
    stage = models.CharField(max_length=200, blank=True)  # what it is doing while it loads
    error = models.TextField(blank=True)
    downloaded_bytes = models.BigIntegerField(default=0)
    download_bytes = models.BigIntegerField(default=0)
    gpu = models.CharField("GPU", max_length=64, blank=True)  # the card's UUID
    gpu_bytes = models.BigIntegerField(default=0)  # promised to it on that card, while it lives
    ram_bytes = models.BigIntegerField("RAM bytes", default=0)  # promised to it on its node, while it lives
    wanted_bytes = models.BigIntegerField(default=0)  # more that it would take, while it waits for its share
    pid = models.IntegerField(null=True)  # its worker's, from when it reserves memory
    config = JSONText(EngineConfig)
    sampling_defaults = JSONText(dict[str, Any])
    restarts = models.IntegerField(default=0)  # its model's, when it began
    reload = models.BooleanField(default=False)  # it takes the place of one that worked, and was drained
    info = JSONText(ModelInfo)
    load = JSONText(EngineLoad)  # None while it is idle
    log = models.TextField(blank=True)  # the last lines, once it has ended
    started_at = models.DateTimeField("started", auto_now_add=True)
    heartbeat_at = models.DateTimeField("heartbeat", default=timezone.now)

    objects = ReplicaQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]
        default_permissions = ()

    def __str__(self) -> str:
        return f"Replica {self.pk} on {self.node}"

    @property
    def shown_state(self) -> str:
        """To an operator, one that died has failed too."""
        return "failed" if self.error else self.state

    @classmethod
    def begin(cls, model: ServedModel, node: str, number: int = 0, *, reload: bool = False) -> "Replica":
        """The last one that ended in this place is kept, to show why another was needed."""
        ended = model.replicas.ended()
        earlier = list(ended.filter(node=node, number=number).values_list("pk", flat=True)[1:])
        ended.filter(Q(pk__in=earlier) | Q(heartbeat_at__lt=timezone.now() - ENDED_KEPT)).delete()
        settings = {"config": model.engine_config(), "sampling_defaults": model.sampling_defaults()}
        return model.replicas.create(node=node, number=number, restarts=model.restarts, reload=reload, **settings)

    def is_outdated(self, model: ServedModel) -> bool:
        """One that began with no commit has whichever it finds, and is right if the model stays on that one."""
        wanted = model.engine_config()
        if self.config.revision == (model.revision or None):
            wanted = replace(wanted, revision=self.config.revision)
        if self.info and (self.info.revision or "") != model.commit:
            return True
        return (self.config, self.sampling_defaults, self.restarts) != (
            wanted,
            model.sampling_defaults(),
            model.restarts,
        )

    def keep_log(self, log: str) -> None:
        self._row().update(log=log)

    def beat(self, load: EngineLoad | None = None) -> str | None:
        """Returns the state, which others may have changed, or None once the replica has ended."""
        self._row().live().update(heartbeat_at=timezone.now(), load=load)
        return self._row().live().values_list("state", flat=True).first()

    def lock_neighbours(self) -> list["Replica"]:
        """The node's other live replicas. Until the transaction ends, none of them can reserve anything."""
        rows = Replica.objects.filter(node=self.node).live().select_for_update()
        return [other for other in rows if other != self]

    def reserve(self, **fields: Any) -> None:
        """Records the memory that it is promised: `gpu` with `gpu_bytes`, or `ram_bytes`."""
        self._row().update(**fields)

    def report_download(self, done: int, total: int) -> None:
        state = self.State.DOWNLOADING if done < total else self.State.LOADING
        self._row().filter(state__in=self.STARTING).update(state=state, downloaded_bytes=done, download_bytes=total)

    def report_stage(self, stage: str) -> None:
        self._row().filter(state__in=self.STARTING).update(state=self.State.LOADING, stage=stage)

    @transaction.atomic
    def become_ready(self, info: ModelInfo) -> None:
        """Records its model's settings as working. The first to load a commit fixes it, and one with another drains."""
        model = ServedModel.objects.select_for_update().filter(pk=self.model_id).first()
        if not model or not self._row().filter(state__in=self.STARTING).update(
            state=self.State.READY, info=info, stage=""
        ):
            return
        model.replicas.filter(node=self.node, number=self.number, state=self.State.FAILED).delete()
        if model.commit not in ("", info.revision):
            self.drain()
        elif not self.is_outdated(model):
            working = Working(model.settings, info.revision or "", model.serve_flags or [])
            ServedModel.objects.filter(pk=model.pk).update(working=working, wants_newest=False)

    def blame_settings(self) -> None:
        """Counts one that died as it loaded among those that failed to load."""
        self._row().ended().update(state=self.State.FAILED)

    def has_successor(self) -> bool:
        """Whether its model is still to be served, so that another replica can take its requests."""
        return ServedModel.objects.filter(pk=self.model_id, enabled=True).exists()

    def drain(self) -> None:
        self._row().live().update(state=self.State.DRAINING)

    def end(self, error: str = "", *, failed: bool = False) -> bool:
        """False if it had ended already."""
        return bool(self._row().end(error, failed=failed))

    def _row(self) -> ReplicaQuerySet:
        return Replica.objects.filter(pk=self.pk)
