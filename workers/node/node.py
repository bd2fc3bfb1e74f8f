"""A node's main loop, which reports its machine, takes its part in planning, and runs its own placements."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
from django import db
from django.db import transaction
from django.utils import timezone

from inference_site.batches import processor
from inference_site.common.periodic import periodic_task
from inference_site.jobs.messaging.broker import NODES_CHANNEL, broker
from inference_site.monitoring import gauges
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import REPORT_SECONDS, Node
from inference_site.registry.placements import Placement
from inference_site.registry.sizings import Sizing
from workers.devices.node_report import NodeMeter
from workers.node.checker import answer_check
from workers.node.launchers import Launchers
from workers.node.placement.store import StoredPlanner
from workers.node.sizer import Sizer
from workers.node.slots import Slots
from workers.process.children import Alarm, describe_exit

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 1
SHORT_INTERVAL_SECONDS = 0.25  # while a model waits for its turn or for the launchers
STOP_SECONDS = 5
FORGOTTEN_AFTER = timedelta(hours=1)


class NodeProcess:
    """Keeps this machine's workers in step with its placements, and runs the node's periodic tasks."""

    def __init__(self, name: str, labels: Iterable[str] = ()) -> None:
        self._name, self._labels = name, sorted(labels)
        self._ring: Callable[[], None] = lambda: None
        self._meter = NodeMeter(name)
        self._sizer = Sizer(name, lambda: self._ring())
        self._launchers = Launchers("cpu" if self._meter.report.no_gpu else "cuda")
        self._slots = Slots(name, self._sizer, self._launchers)
        self._planner = StoredPlanner(name)
        self._reported: dict[int, Sizing] | None = None  # the sizings in its row
        self._next_report = 0.0

    def run(self) -> None:
        """Reconciles every second, and whenever it is told of a change, until it must stop. Then stops its workers."""
        self._ring = (alarm := Alarm()).ring
        threading.Thread(target=broker().listen, args=[NODES_CHANNEL, alarm.ring], daemon=True).start()
        with (
            periodic_task("batch processor", processor.BatchProcessor().work, processor.INTERVAL_SECONDS),
            periodic_task("usage updater", gauges.update_usage, gauges.INTERVAL_SECONDS),
            periodic_task("memory meter", self._meter.measure, REPORT_SECONDS),
            periodic_task("model checker", lambda: answer_check(self._name, self._meter), INTERVAL_SECONDS),
        ):
            while not alarm.stopping:
                try:
                    self.reconcile()
                except db.Error as error:
                    logger.warning("The node can't use the database: %s", error)
                    db.connection.close()
                    self._planner.pause()
                is_waiting = self._planner.is_waiting or self._launchers.is_warming_up
                alarm.sleep(SHORT_INTERVAL_SECONDS if is_waiting else INTERVAL_SECONDS)
        with suppress(db.Error):  # so that its models are placed elsewhere while it drains
            self._leave()
        workers = self._slots.workers.values()
        alarm.stop_children([worker.child for worker in workers], STOP_SECONDS)
        for child, replica, log in workers:
            log.close()
            if status := child.close():
                logger.warning("%s stopped with its node: Its worker %s.", replica.model.name, describe_exit(status))
        self._launchers.stop()
        with suppress(db.Error):  # then the reaper ends them, for their missed heartbeats
            Replica.objects.filter(node=self._name).end()

    def reconcile(self) -> None:
        """Makes one pass: notes what has ended, reverts failed changes, reports, plans, and follows the plan."""
        if self._reported is None:
            self._end_leftovers()
        models, report = ServedModel.objects.filter(enabled=True).in_bulk(), self._meter.report
        self._slots.watch(models)
        for model in models.values():
            _revert_if_failed(model)
        ours = [model for model in models.values() if set(model.node_labels).issubset(self._labels)]
        if all(model.is_on_every_node for model in ours):
            self._launchers.stop()
        else:
            self._launchers.keep_running()
        self._sizer.update(ours, report)
        has_news = self._report()
        if self._planner.replan() or has_news:
            broker().tell_nodes()
        self._slots.follow(models, report)

    def _report(self) -> bool:
        """Writes the node's row, if that is due. Returns whether it has new sizings."""
        sizings, row = self._sizer.sizings, Node.objects.filter(name=self._name)
        if not (has_news := sizings != self._reported) and time.monotonic() < self._next_report:
            return False
        facts: dict[str, Any] = {"memories": self._meter.report.memories, "heard_at": timezone.now()}
        if not row.update(**facts, **{"sizings": sizings} if has_news else {}):
            Node.objects.filter(heard_at__lt=timezone.now() - FORGOTTEN_AFTER).delete()
            cores = psutil.cpu_count() or 1
            Node.objects.create(name=self._name, labels=self._labels, cores=cores, sizings=sizings, **facts)
        self._reported, self._next_report = sizings, time.monotonic() + REPORT_SECONDS
        return has_news

    def _end_leftovers(self) -> None:
        """Ends what a killed node of this name has left, since its workers died with it."""
        if (leftovers := Replica.objects.filter(node=self._name).live()).exists():
            logger.warning("Ended %d replicas that this node's last run left.", leftovers.end("Its node stopped."))
        self._leave()

    @transaction.atomic
    def _leave(self) -> None:
        Node.objects.filter(name=self._name).delete()
        Placement.objects.filter(node=self._name).delete()


def _revert_if_failed(model: ServedModel) -> None:
    if model.failure_of_change() and (reverted := model.revert_failed_change()):
        change = f"The change of {', '.join(reverted.tried)}" if reverted.tried else "The update"
        logger.error(
            "%s is back on the last settings that worked. %s was reverted: %s", model.name, change, reverted.error
        )
