"""Runs a node's placements: starts a worker in each, starts another when it dies, and drains it when it retires.

No worker starts until the processes that leave have given up the memory that it needs.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from engine.resources import driver
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.placements import Placement
from workers.devices.node_report import NodeReport
from workers.node.launchers import Launchers
from workers.node.placement.ledger import may_start
from workers.node.placement.wants import OUTDATED
from workers.node.sizer import Sizer
from workers.process.children import WAKE, Backoff, Child, describe_exit
from workers.process.log_tail import LogTail

logger = logging.getLogger(__name__)

LONGEST_BACKOFF_SECONDS = 600
DEATHS_TO_BLAME = 2  # of replicas that load a change, before the change is blamed: one may be chance

Models = Mapping[int, ServedModel]  # the enabled ones


class WorkerHandle(NamedTuple):
    """A worker that this node has started."""

    child: Child
    replica: Replica  # as it began
    log: LogTail


@dataclass
class ReplicaSlot:
    """What a node remembers of the replicas that have run in one placement."""

    saved_at: datetime  # its model's `updated_at`, when it last started a replica
    backoff: Backoff = field(default_factory=lambda: Backoff(LONGEST_BACKOFF_SECONDS))
    worker: WorkerHandle | None = None
    has_loaded: bool = False
    deaths: int = 0  # of replicas that were loading the model as it was last saved


class Slots:
    """The workers of one node, by their placement."""

    def __init__(self, node: str, sizer: Sizer, launchers: Launchers) -> None:
        self._node, self._sizer, self._launchers = node, sizer, launchers
        self._replicas = Replica.objects.filter(node=node)
        self._placements = Placement.objects.filter(node=node)
        self._slots: dict[int, ReplicaSlot] = {}
        self._live: dict[int, Replica] = {}

    @property
    def workers(self) -> dict[int, WorkerHandle]:
        return {pk: slot.worker for pk, slot in self._slots.items() if slot.worker}

    def watch(self, models: Models) -> None:
        """Clears away the workers that have ended."""
        self._live = self._replicas.live().defer("log").in_bulk()
        silent = set(self._replicas.silent().values_list("pk", flat=True))
        for pk, (child, replica, _) in self.workers.items():
            slot, now = self._slots[pk], self._live.get(replica.pk)
            # One that is frozen may hold SQLite's lock, and then no reaper can end it.
            if now is None or not child.alive or (replica.pk in silent and child.frozen):
                self._end(pk, slot, models.get(replica.model_id))
            elif now.info and not slot.has_loaded:
                slot.has_loaded = True
                self._sizer.note_loaded(replica.model_id)

    def follow(self, models: Models, report: NodeReport) -> None:
        """Drains the workers whose placement is retiring or gone, and starts those that are missing."""
        rows, workers = self._placements.in_bulk(), self.workers
        leaving = {pk: worker for pk, worker in workers.items() if pk not in rows or rows[pk].retiring}
        for pk, worker in leaving.items():
            self._drain(worker, rows[pk].retiring if pk in rows else "it was placed elsewhere", models)
        if done := [pk for pk, row in rows.items() if row.retiring and pk not in workers]:
            self._placements.filter(pk__in=done).delete()
        self._slots = {pk: slot for pk, slot in self._slots.items() if slot.worker or pk in rows}
        usable = {memory.uuid: memory.usable_bytes for memory in report.memories}
        for pk, row in rows.items():
            model = models.get(row.model_id)
            if pk in workers or row.retiring or model is None or row.version != model.version:
                continue
            slot = self._slots.setdefault(pk, ReplicaSlot(model.updated_at))
            if self._launchers.is_warming_up or not (slot.backoff.due or slot.saved_at != model.updated_at):
                continue
            if all(self._has_room(row, device, usable.get(device, 0), leaving) for device in row.devices):
                self._start(slot, row, model, report)

    def _has_room(self, row: Placement, device: str, usable: int, leaving: Collection[int]) -> bool:
        held = {pk: one.replica.share_bytes for pk, one in self.workers.items() if device in one.replica.devices}
        going = sum(size for pk, size in held.items() if pk in leaving)
        return may_start(row.share_bytes, staying=sum(held.values()) - going, leaving=going, usable=usable)

    def _start(self, slot: ReplicaSlot, row: Placement, model: ServedModel, report: NodeReport) -> None:
        """Starts a worker in an empty slot. Failures from before the model was last saved stop counting."""
        if slot.saved_at != model.updated_at:
            slot.saved_at, slot.backoff, slot.deaths = model.updated_at, Backoff(LONGEST_BACKOFF_SECONDS), 0
        replica = Replica.begin(model, self._node, row.number, placement=row)
        origin = "@".join(filter(None, [model.source, replica.config.revision]))
        logger.info("Loading %s.", model.name if origin == model.name else f"{model.name} from {origin}")
        if report.no_gpu and replica.config.device == "auto" and driver.is_installed():
            logger.warning("%s runs on the CPU, because %s.", model.name, report.no_gpu)
        log = LogTail()
        slot.worker = WorkerHandle(self._launchers.start_worker(replica.pk, model.name, log.fd), replica, log)
        slot.has_loaded = False

    def _drain(self, worker: WorkerHandle, why: str, models: Models) -> None:
        replica, model = self._live.get(worker.replica.pk), models.get(worker.replica.model_id)
        if replica is None or replica.state == Replica.State.DRAINING:
            return
        if why == OUTDATED and model and replica.restarts != model.restarts:
            why = "a restart was asked for"
        elif why == OUTDATED and model and replica.info and (replica.info.revision or "") != model.commit:
            why = "its commit has changed"
        logger.info("Unloading %s: %s.", worker.replica.model.name, why)
        replica.drain()
        worker.child.send_signal(WAKE)

    def _end(self, pk: int, slot: ReplicaSlot, model: ServedModel | None) -> None:
        """Empties a slot. If its model can't be loaded here, the placement is given back, unless a revert is coming."""
        assert slot.worker
        last, slot.worker = _end_worker(*slot.worker), None
        slot.backoff.note_exit(healthy=last.info is not None)
        if model is None or not last.error or last.is_outdated(model):
            return
        has_failed, row = last.state == Replica.State.FAILED, self._placements.filter(pk=pk)
        if model.is_untested and last.info is None:
            slot.deaths += 1
            if slot.deaths >= DEATHS_TO_BLAME:
                last.blame_settings()
                has_failed = True
        if model.is_untested and last.reload:
            if has_failed:
                slot.backoff.note_exit(healthy=False, at_least_seconds=LONGEST_BACKOFF_SECONDS)  # until it is saved
        elif has_failed:
            self._sizer.blame(model.pk, last.error)
            row.update(retiring="it can't be loaded")
        else:
            row.update(reload=False)  # callers wait without limit only for a reload that goes well


def _end_worker(child: Child, replica: Replica, log: LogTail) -> Replica:
    """Kills what is left of a worker, logs why it ended unless it has said so itself, and returns its row as it is.

    One that is still alive has lost its row or is about to exit, or else it is frozen.
    """
    frozen, alive, status = child.frozen, child.alive, child.close()
    cause = "Its worker was frozen, and sent no heartbeats." if frozen else f"Its worker {describe_exit(status)}."
    replica.end(cause)
    last = Replica.objects.filter(pk=replica.pk).first()
    replica.keep_log(lines := log.close())
    if last is None and (alive or status):
        logger.warning("%s stopped: %s Its model was deleted or saved meanwhile.", replica.model.name, cause)
    elif last and last.error not in lines:
        logger.error("%s stopped: %s", replica.model.name, last.error)
    return last or replica
