"""A node's main loop, which keeps every enabled model's replicas running on its machine, with the present settings."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django import db

from inference_site.batches import processor
from inference_site.common.periodic import periodic_task
from inference_site.monitoring import gauges
from inference_site.registry import nodes
from inference_site.registry.models import Replica, ServedModel
from workers.devices.node_report import NodeReporter
from workers.node.checker import answer_check
from workers.process.children import Alarm, Backoff, Child, describe_exit, python
from workers.process.log_tail import LogTail

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 1
STOP_SECONDS = 5
RETRY_LOAD_SECONDS = 30  # after a failure to load, since each try takes the cores from models that work
LONGEST_BACKOFF_SECONDS = 600
DEATHS_TO_BLAME = 2  # of replicas that load a change, before the change is blamed: one may be chance


class WorkerHandle(NamedTuple):
    """A worker that this node has started."""

    child: Child
    replica: Replica  # as it began
    log: LogTail


@dataclass
class ReplicaSlot:
    """One of a model's numbered slots on this node, and what the node remembers of the replicas that have held it."""

    saved_at: datetime  # its model's `updated_at`, when it last started a replica
    backoff: Backoff = field(default_factory=lambda: Backoff(LONGEST_BACKOFF_SECONDS))
    worker: WorkerHandle | None = None
    ready: bool = False
    unloadable: bool = False  # its last replica said why it can't load, and no revert will mend that
    failing: bool = False  # its last replica ended with an error, which no revert will mend
    deaths: int = 0  # of replicas that were loading the model as it was last saved
    reloading: bool = False  # from when a working replica is drained until the next one is ready

    @property
    def is_coming_up(self) -> bool:
        """Whether its replica is loading, or is about to be started, and may well succeed."""
        return not self.ready and not self.unloadable and (self.worker is not None or self.backoff.due)


class NodeProcess:
    """Starts, drains and replaces this machine's workers, and runs the node's periodic tasks."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._replicas = Replica.objects.filter(node=name)
        self._slots: dict[tuple[int, int], ReplicaSlot] = {}  # by model, and by number within it
        self._has_begun = False

    def run(self) -> None:
        """Reconciles every second until it is told to stop, and then stops its workers."""
        alarm = Alarm()
        with (
            periodic_task("batch processor", processor.BatchProcessor().work, processor.INTERVAL_SECONDS),
            periodic_task("usage updater", gauges.update_usage, gauges.INTERVAL_SECONDS),
            periodic_task("node reporter", NodeReporter(self._name).report, INTERVAL_SECONDS),
            periodic_task("model checker", lambda: answer_check(self._name), INTERVAL_SECONDS),
        ):
            while not alarm.stopping:
                try:
                    self.reconcile()
                except db.Error as error:
                    logger.warning("The node can't use the database: %s", error)
                    db.connection.close()
                alarm.sleep(INTERVAL_SECONDS)
        alarm.stop_children([worker.child for worker in self._workers()], STOP_SECONDS)
        for child, replica, log in self._workers():
            log.close()
            if status := child.close():
                logger.warning("%s stopped with its node: Its worker %s.", replica.model.name, describe_exit(status))
        with suppress(db.Error):  # then the reaper ends them, for their missed heartbeats
            self._replicas.end()
            nodes.Node.objects.filter(name=self._name).delete()

    def reconcile(self) -> None:
        """Makes one pass: reverts failed changes, drains outdated replicas, and starts those that are missing."""
        if not self._has_begun:
            self._end_leftovers()
        models = ServedModel.objects.filter(enabled=True)
        for model in models:
            if model.failure_of_change() and (reverted := model.revert_failed_change()):
                change = f"The change of {', '.join(reverted.tried)}" if reverted.tried else "The update"
                message = "%s is back on the last settings that worked. %s was reverted: %s"
                logger.error(message, model.name, change, reverted.error)
        wanted = {(model.pk, number): model for model in models for number in range(model.replica_count)}
        live = self._replicas.live().defer("log").in_bulk()
        silent = set(self._replicas.silent().values_list("pk", flat=True))
        for child, replica, _ in self._workers():
            if replica.pk in silent and child.frozen:
                live.pop(replica.pk, None)  # so it is killed: it may hold SQLite's lock, and then no reaper can end it
        for key, slot in list(self._slots.items()):
            self._watch(slot, wanted.get(key), live, its_turn=not any(other.reloading for other in self._siblings(key)))
            if slot.worker is None and key not in wanted:
                del self._slots[key]
        for key, model in wanted.items():
            slot = self._slots.setdefault(key, ReplicaSlot(model.updated_at))
            if slot.unloadable and any(other.is_coming_up for other in self._siblings(key)):
                continue  # a retry could take the memory that its sibling needs to reload
            if slot.worker is None and (slot.backoff.due or slot.saved_at != model.updated_at):
                self._start(slot, model, key[1])

    def _end_leftovers(self) -> None:
        """Ends the replicas of a killed node of this name, whose memory would otherwise stay reserved."""
        if (leftovers := self._replicas.live()).exists():
            logger.warning("Ended %d replicas that this node's last run left.", leftovers.end("Its node stopped."))
        self._has_begun = True

    def _workers(self) -> list[WorkerHandle]:
        return [slot.worker for slot in self._slots.values() if slot.worker]

    def _siblings(self, key: tuple[int, int]) -> list[ReplicaSlot]:
        """Returns the other slots of the same model."""
        return [slot for other, slot in self._slots.items() if other[0] == key[0] and other != key]

    def _start(self, slot: ReplicaSlot, model: ServedModel, number: int) -> None:
        """Starts a worker in an empty slot. Failures from before the model was last saved stop counting."""
        if slot.saved_at != model.updated_at:
            slot.saved_at, slot.backoff, slot.deaths = model.updated_at, Backoff(LONGEST_BACKOFF_SECONDS), 0
            slot.reloading &= not slot.failing  # it failed on older settings, so its siblings needn't wait
        replica = Replica.begin(model, self._name, number, reload=slot.reloading and not slot.failing)
        origin = "@".join(filter(None, [model.source, replica.config.revision]))
        logger.info("Loading %s.", model.name if origin == model.name else f"{model.name} from {origin}")
        command, log = python("inference_site", "replica", str(replica.pk)), LogTail()
        slot.worker = WorkerHandle(Child("worker", command, model.name, log=log.fd), replica, log)

    def _watch(self, slot: ReplicaSlot, model: ServedModel | None, live: dict[int, Replica], *, its_turn: bool) -> None:
        """Drains a slot's replica if it is outdated or unwanted, or empties the slot if its worker has ended.

        A ready replica waits for `its_turn` to reload, so the rest serve meanwhile, and stay if the new settings fail.
        """
        if slot.worker is None:
            return
        child, replica, log = slot.worker
        if child.alive and (now := live.get(replica.pk)):
            ready, outdated = now.state == Replica.State.READY, model is None or now.is_outdated(model)
            slot.reloading &= not ready
            slot.unloadable &= not ready
            slot.ready = ready
            if outdated and now.state != Replica.State.DRAINING and (its_turn or not ready or model is None):
                logger.info("Unloading %s: %s.", replica.model.name, _why_unloaded(now, model))
                replica.drain()
                slot.reloading, slot.ready = slot.reloading or ready, False
            return
        last = _end_worker(child, replica, log)
        untested = model is not None and model.is_untested
        if untested and last.error and last.info is None:
            slot.deaths += 1
            if slot.deaths >= DEATHS_TO_BLAME:
                replica.blame_settings()
        pause = RETRY_LOAD_SECONDS if last.state == Replica.State.FAILED else 0
        slot.backoff.note_exit(healthy=last.info is not None, at_least_seconds=pause)
        slot.worker, slot.failing = None, bool(last.error) and not (untested and replica.reload)
        slot.ready, slot.unloadable = False, slot.failing and last.state == Replica.State.FAILED


def _why_unloaded(replica: Replica, model: ServedModel | None) -> str:
    if model is None:
        return "it was stopped, or has fewer replicas now"
    if replica.restarts != model.restarts:
        return "a restart was asked for"
    return "its newest commit was asked for" if model.wants_newest else "its settings have changed"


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
