"""`Replica`: one running copy of a model on one node.

A replica's state only moves forward: once it has ended, nothing that its worker writes can bring it back.
"""

from dataclasses import replace
from datetime import datetime, timedelta

from django.db import models, transaction
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone
from msgspec import Struct

from engine.types import EngineConfig, ModelInfo
from inference_site.fields import JSONText
from inference_site.registry.adapters import AdapterSource
from inference_site.registry.model_settings import ModelSettings, WorkingSettings
from inference_site.registry.placements import Placement, PlacementStatus

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
STARTING_TIMEOUT = timedelta(seconds=60)  # longer, since its machine is busy loading and it holds no request
ENDED_KEPT = timedelta(hours=1)
STABLE_AFTER = timedelta(minutes=5)  # a replica that has served for so long ends a run of crashes
CRASH_LOOP = 2  # crashes in a row
STUCK_AFTER = 5  # crashes in a row, after which callers no longer wait for its turn, and others may have its memory
DOWN_SHOWN = timedelta(minutes=15)  # longer than a node waits to start another, and short, since the node may be gone
MAX_ERROR_LENGTH = 2000


class EngineLoad(Struct, frozen=True):
    """An engine's peak load over the last few seconds."""

    running: int  # sequences
    waiting: int
    cache_use: float  # the share of its KV cache that they hold


class ReplicaQuerySet(models.QuerySet["Replica"]):
    """Selects replicas by their state and their heartbeats."""

    def live(self) -> "ReplicaQuerySet":
        return self.exclude(state__in=Replica.ENDED)

    def ended(self) -> "ReplicaQuerySet":
        return self.filter(state__in=Replica.ENDED)

    def silent(self) -> "ReplicaQuerySet":
        """Returns the live replicas whose heartbeat is overdue."""
        now = timezone.now()
        late = self.live().filter(heartbeat_at__lt=now - HEARTBEAT_TIMEOUT)
        return late.exclude(state__in=Replica.STARTING, heartbeat_at__gte=now - STARTING_TIMEOUT)

    def ready(self, heard_since: datetime | None = None) -> "ReplicaQuerySet":
        """Returns the replicas that take requests, and whose heartbeat is recent."""
        heard_since = heard_since or timezone.now() - HEARTBEAT_TIMEOUT
        return self.filter(state=Replica.State.READY, heartbeat_at__gte=heard_since)

    def failing(self) -> "ReplicaQuerySet":
        """Returns those that can't load, that have died and have no successor yet, or that follow a run of crashes.

        One of the last kind is failing even while it is ready, until it has proved stable.
        """
        now, same = timezone.now(), {name: OuterRef(name) for name in ("model", "node", "number")}
        replaced = Exists(Replica.objects.filter(pk__gt=OuterRef("pk"), **same))
        died = Q(state=Replica.State.STOPPED, heartbeat_at__gte=now - DOWN_SHOWN) & ~Q(error="") & ~replaced
        unproved = Q(state__in=Replica.STARTING) | Q(state=Replica.State.READY, ready_at__gt=now - STABLE_AFTER)
        return self.filter(Q(state=Replica.State.FAILED) | died | (unproved & Q(crashes__gte=CRASH_LOOP)))

    def end(self, error: str = "", *, failed: bool = False) -> int:
        """Ends those that are live, and returns how many. `failed` means that the model couldn't be loaded."""
        text = error[:MAX_ERROR_LENGTH].replace("\0", "").encode(errors="replace").decode()
        return self.live().update(state=Replica.State.FAILED if failed else Replica.State.STOPPED, error=text)


class Replica(models.Model):
    """One run of one worker and its engine, from start to exit. A restart makes a new row."""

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

    model = models.ForeignKey("registry.ServedModel", models.CASCADE, related_name="replicas")
    placement = models.ForeignKey(Placement, models.DO_NOTHING, null=True, related_name="+", db_constraint=False)
    node = models.CharField(max_length=300)
    number = models.IntegerField(default=0)  # among its model's replicas on that node. Its successor has the same
    state = models.CharField(max_length=16, choices=State, default=State.LOADING)
    stage = models.CharField(max_length=200, blank=True)  # what it is doing while it loads
    error = models.TextField(blank=True)
    downloaded_bytes = models.BigIntegerField(default=0)
    download_bytes = models.BigIntegerField(default=0)
    gpu = models.TextField("GPU", blank=True)  # as its placement has it
    gpu_bytes = models.BigIntegerField(default=0)  # reserved for it on each GPU, while it lives
    ram_bytes = models.BigIntegerField("RAM bytes", default=0)  # reserved for it on its node, while it lives
    pid = models.IntegerField(null=True)  # its engine's
    config = JSONText(EngineConfig)
    restarts = models.IntegerField(default=0)  # its model's count, when it began
    crashes = models.IntegerField(default=0)  # of the replicas before it, in a row
    reload = models.BooleanField(default=False)  # whether it replaces a working replica
    refused = models.BooleanField(default=False)  # it never ran: the planner found no place for it
    info = JSONText(ModelInfo)  # None until it has loaded
    load = JSONText(EngineLoad)  # None while it is idle
    failed_adapters = JSONText(list[AdapterSource])  # those that it couldn't open when it last tried
    log = models.TextField(blank=True)  # the last lines, once it has ended
    started_at = models.DateTimeField("started", auto_now_add=True)
    ready_at = models.DateTimeField(null=True)
    used_at = models.DateTimeField(null=True)  # when it last had work
    heartbeat_at = models.DateTimeField("heartbeat", default=timezone.now)

    objects = ReplicaQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]
        default_permissions = ()

    def __str__(self) -> str:
        return f"Replica {self.pk} on {self.node}"

    @property
    def shown_state(self) -> str:
        """The state that operators see, in which one that died counts as failed too."""
        return "failed" if self.error else self.state

    @property
    def devices(self) -> list[str]:
        """The UUIDs of its GPUs, or one empty string for the RAM."""
        return self.gpu.split(",")

    @property
    def share_bytes(self) -> int:
        return self.gpu_bytes or self.ram_bytes

    @property
    def crashes_so_far(self) -> int:
        """How many replicas in a row have died, up to this one, which has ended."""
        if not self.error or self.state == self.State.FAILED:
            return 0
        was_stable = self.ready_at is not None and self.heartbeat_at - self.ready_at >= STABLE_AFTER
        return 1 if was_stable else self.crashes + 1

    @classmethod
    def begin(
        cls, model: ModelSettings, node: str, number: int = 0, *, placement: Placement | None = None
    ) -> "Replica":
        """Creates a replica with the model's present settings, in a placement, and deletes old ones that have ended.

        The last one that ended with this node and number is kept, to show why another was needed.
        """
        ended = cls.objects.filter(model=model.pk).ended()
        before = list(ended.filter(node=node, number=number).defer("log"))
        earlier, crashes = [replica.pk for replica in before[1:]], before[0].crashes_so_far if before else 0
        ended.filter(Q(pk__in=earlier) | Q(heartbeat_at__lt=timezone.now() - ENDED_KEPT)).delete()
        replica = cls(model_id=model.pk, node=node, number=number, config=model.engine_config(), crashes=crashes)
        replica.model, replica.restarts = model, model.restarts  # type: ignore[assignment]
        if placement:
            replica.placement, replica.reload, replica.gpu = placement, placement.reload, placement.gpu
            setattr(replica, "gpu_bytes" if placement.gpu else "ram_bytes", placement.share_bytes)
        replica.save()
        return replica

    @classmethod
    def refuse(cls, model: ModelSettings, node: str, number: int, error: str, *, reload: bool) -> None:
        """Records a replica for which the planner has no place, as one that failed to load."""
        row = cls.begin(model, node, number)._row()
        row.update(refused=True, reload=reload, log=f"{model} can't be loaded: {error}")  # as the planner logs it
        row.end(error, failed=True)

    def is_outdated(self, model: ModelSettings) -> bool:
        """Tells whether the model's settings, commit or restarts have changed since this replica began.

        One that began with no commit has loaded whichever it found, and is up to date if the model stays on that one.
        """
        if self.restarts != model.restarts or (self.info and (self.info.revision or "") != model.commit):
            return True
        wanted = model.engine_config()
        if self.config.revision == (model.revision or None):
            wanted = replace(wanted, revision=self.config.revision)
        return self.config != wanted

    def keep_log(self, log: str) -> None:
        self._row().update(log=log)

    def beat(self, load: EngineLoad | None = None, used_at: datetime | None = None) -> str | None:
        """Records a heartbeat. Returns the state, which others may have changed, or None once the replica has ended."""
        self._row().live().update(heartbeat_at=timezone.now(), load=load, used_at=used_at)
        return self._row().live().values_list("state", flat=True).first()

    def report_engine(self, pid: int) -> None:
        self._row().update(pid=pid)

    def report_use(self, at: datetime | None) -> None:
        self._row().update(used_at=at)

    def report_failed_adapters(self, adapters: list[AdapterSource]) -> None:
        self._row().update(failed_adapters=adapters)

    def report_download(self, done: int, total: int) -> None:
        state = self.State.DOWNLOADING if done < total else self.State.LOADING
        self._while_starting().update(state=state, downloaded_bytes=done, download_bytes=total)

    def report_stage(self, stage: str) -> None:
        self._while_starting().update(state=self.State.LOADING, stage=stage)

    @transaction.atomic
    def become_ready(self, info: ModelInfo) -> None:
        """Marks it as ready, and records its model's settings as working.

        The first replica to load a commit pins the model to it, and a replica that has loaded another is drained.
        """
        model = self.model.row().select_for_update().first()
        ready = {"state": self.State.READY, "info": info, "stage": "", "ready_at": timezone.now()}
        if not model or not self._while_starting().update(**ready):
            return
        slot = {"node": self.node, "number": self.number} if model.is_on_every_node else {}
        model.replicas.filter(state=self.State.FAILED, **slot).delete()
        Placement.objects.filter(pk=self.placement_id or 0).update(reload=False)
        if model.commit not in ("", info.revision):
            self.drain()
        elif not self.is_outdated(model):
            working = WorkingSettings(model.settings, info.revision or "", model.serve_flags or [])
            model.row().update(working=working, wants_newest=False)
            PlacementStatus.record(model.pk, info=info, info_version=model.version)

    def blame_settings(self) -> None:
        """Counts a replica that died while loading as one that failed to load, so that the change can be reverted."""
        self._row().ended().update(state=self.State.FAILED)

    def has_successor(self) -> bool:
        """Tells whether its model is still to be served, so that another replica can take its requests."""
        return self.model.row().filter(enabled=True).exists()

    def drain(self) -> None:
        """Tells its worker, at the next heartbeat, to finish its requests and exit."""
        self._row().live().update(state=self.State.DRAINING)

    def end(self, error: str = "", *, failed: bool = False) -> bool:
        """Marks it as ended. Returns False if it had ended already."""
        return bool(self._row().end(error, failed=failed))

    def _row(self) -> ReplicaQuerySet:
        return Replica.objects.filter(pk=self.pk)

    def _while_starting(self) -> ReplicaQuerySet:
        return self._row().filter(state__in=self.STARTING)
