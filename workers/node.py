"""A node keeps the replicas of every enabled model running on its machine, with the settings that it has now."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from django.db import DatabaseError, InterfaceError, connection

from inference_site.batches import clerk
from inference_site.registry.models import Replica, ServedModel
from inference_site.rounds import repeating
from workers.children import Alarm, Backoff, Child, describe_exit, python

logger = logging.getLogger(__name__)

ROUND_SECONDS = 1
STOP_SECONDS = 5
RELOAD_SECONDS = 30  # after a failure to load, since each try takes the cores from models that work
LONGEST_BACKOFF_SECONDS = 600


@dataclass
class Slot:
    """A replica's place on this node."""

    saved_at: datetime
    backoff: Backoff = field(default_factory=lambda: Backoff(LONGEST_BACKOFF_SECONDS))
    worker: tuple[Child, Replica] | None = None


class Node:
    def __init__(self, name: str) -> None:
        self._name = name
        self._slots: dict[tuple[int, int], Slot] = {}  # by model, and by number within it

    def run(self) -> None:
        alarm = Alarm()
        with repeating("clerk", clerk.Clerk().work, clerk.ROUND_SECONDS):
            while not alarm.stopping:
                try:
                    self.reconcile()
                except (DatabaseError, InterfaceError) as error:
                    logger.warning("The node can't use the database: %s", error)
                    connection.close()
                alarm.sleep(ROUND_SECONDS)
        alarm.stop_children([slot.worker[0] for slot in self._slots.values() if slot.worker], STOP_SECONDS)
        with suppress(DatabaseError, InterfaceError):  # their heartbeats will be missed
            Replica.objects.filter(node=self._name).end()

    def reconcile(self) -> None:
        models = ServedModel.objects.filter(enabled=True)
        wanted = {(model.pk, number): model for model in models for number in range(model.replica_count)}
        live = dict(Replica.objects.filter(node=self._name).live().values_list("pk", "state"))
        for pk in Replica.objects.filter(node=self._name).silent().values_list("pk", flat=True):
            if any(s.worker and s.worker[1].pk == pk and s.worker[0].frozen for s in self._slots.values()):
                live.pop(pk, None)  # it may hold SQLite's lock, and then no reaper can end it
        for key, slot in list(self._slots.items()):
            self._tend(slot, wanted.get(key), live)
            if slot.worker is None and key not in wanted:
                del self._slots[key]
        for key, model in wanted.items():
            slot = self._slots.setdefault(key, Slot(model.updated_at))
            if slot.worker is None and (slot.backoff.due or slot.saved_at != model.updated_at):
                self._start(slot, model)

    def _start(self, slot: Slot, model: ServedModel) -> None:
        if slot.saved_at != model.updated_at:
            slot.saved_at, slot.backoff = model.updated_at, Backoff(LONGEST_BACKOFF_SECONDS)
        replica = Replica.begin(model, self._name)
        logger.info("Loading %s.", model.name)
        slot.worker = Child("worker", python("inference_site", "replica", str(replica.pk)), model.name), replica

    def _tend(self, slot: Slot, model: ServedModel | None, live: dict[int, str]) -> None:
        if slot.worker is None:
            return
        child, replica = slot.worker
        if child.alive and replica.pk in live:
            if live[replica.pk] != Replica.State.DRAINING and (not model or model.engine_config() != replica.config):
                logger.info("Unloading %s.", replica.model.name)
                replica.drain()
            return
        # A worker that is alive but has ended is frozen, or is about to exit.
        cause = f"Its worker {describe_exit(child.close())}."
        if replica.end(cause):
            logger.error("%s stopped: %s", replica.model.name, cause)
        last = Replica.objects.filter(pk=replica.pk).first() or replica
        pause = RELOAD_SECONDS if last.state == Replica.State.FAILED else 0
        slot.backoff.note_exit(healthy=last.info is not None, at_least_seconds=pause)
        slot.worker = None
