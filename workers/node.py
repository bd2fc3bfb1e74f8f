"""A node keeps the replicas of every enabled model running on its machine, with the settings that it has now."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from django.db import DatabaseError, InterfaceError, connection

from inference_site.batches import clerk
from inference_site.registry import nodes
from inference_site.registry.models import Replica, ServedModel
from inference_site.rounds import repeating
from inference_site.usage import gauges
from workers.census import Census
from workers.checker import answer_check
from workers.children import Alarm, Backoff, Child, describe_exit, python
from workers.log_tail import LogTail

logger = logging.getLogger(__name__)

ROUND_SECONDS = 1
STOP_SECONDS = 5
RELOAD_SECONDS = 30  # after a failure to load, since each try takes the cores from models that work
LONGEST_BACKOFF_SECONDS = 600


@dataclass
class Post:
    """A replica's place on this node."""

    saved_at: datetime
    backoff: Backoff = field(default_factory=lambda: Backoff(LONGEST_BACKOFF_SECONDS))
    worker: tuple[Child, Replica, LogTail] | None = None
    failing: bool = False  # its last replica ended with an error
    reloading: bool = False  # from when a working replica is drained until the next one is ready


class Node:
    def __init__(self, name: str) -> None:
        self._name = name
        self._posts: dict[tuple[int, int], Post] = {}  # by model, and by number within it

    def run(self) -> None:
        alarm = Alarm()
        with (
            repeating("clerk", clerk.Clerk().work, clerk.ROUND_SECONDS),
            repeating("bookkeeper", gauges.keep_books, gauges.ROUND_SECONDS),
            repeating("census", Census(self._name).report, ROUND_SECONDS),
            repeating("checker", lambda: answer_check(self._name), ROUND_SECONDS),
        ):
            while not alarm.stopping:
                try:
                    self.reconcile()
                except (DatabaseError, InterfaceError) as error:
                    logger.warning("The node can't use the database: %s", error)
                    connection.close()
                alarm.sleep(ROUND_SECONDS)
        workers = [post.worker for post in self._posts.values() if post.worker]
        alarm.stop_children([child for child, _, _ in workers], STOP_SECONDS)
        for _, _, log in workers:
            log.close()
        with suppress(DatabaseError, InterfaceError):  # their heartbeats will be missed
            Replica.objects.filter(node=self._name).end()
            nodes.Node.objects.filter(name=self._name).delete()

    def reconcile(self) -> None:
        models = ServedModel.objects.filter(enabled=True)
        wanted = {(model.pk, number): model for model in models for number in range(model.replica_count)}
        live = dict(Replica.objects.filter(node=self._name).live().values_list("pk", "state"))
        for pk in Replica.objects.filter(node=self._name).silent().values_list("pk", flat=True):
            if any(s.worker and s.worker[1].pk == pk and s.worker[0].frozen for s in self._posts.values()):
                live.pop(pk, None)  # it may hold SQLite's lock, and then no reaper can end it
        for key, post in list(self._posts.items()):
            siblings = (other for place, other in self._posts.items() if place[0] == key[0] and other is not post)
            self._tend(post, wanted.get(key), live, its_turn=not any(other.reloading for other in siblings))
            if post.worker is None and key not in wanted:
                del self._posts[key]
        for key, model in wanted.items():
            post = self._posts.setdefault(key, Post(model.updated_at))
            if post.worker is None and (post.backoff.due or post.saved_at != model.updated_at):
                self._start(post, model)

    def _start(self, post: Post, model: ServedModel) -> None:
        if post.saved_at != model.updated_at:
            post.saved_at, post.backoff = model.updated_at, Backoff(LONGEST_BACKOFF_SECONDS)
        replica = Replica.begin(model, self._name, reload=post.reloading and not post.failing)
        logger.info("Loading %s.", model.name)
        command, log = python("inference_site", "replica", str(replica.pk)), LogTail()
        post.worker = Child("worker", command, model.name, log=log.fd), replica, log

    def _tend(self, post: Post, model: ServedModel | None, live: dict[int, str], *, its_turn: bool) -> None:
        """A model's replicas reload one at a time, so the rest serve meanwhile, and stay if the new settings fail."""
        if post.worker is None:
            return
        child, replica, log = post.worker
        if child.alive and replica.pk in live:
            ready, outdated = live[replica.pk] == Replica.State.READY, model is None or replica.is_outdated(model)
            post.reloading &= not ready
            if outdated and live[replica.pk] != Replica.State.DRAINING and (its_turn or not ready or model is None):
                logger.info("Unloading %s.", replica.model.name)
                replica.drain()
                post.reloading |= ready
            return
        # A worker that is alive but has ended is frozen, or is about to exit.
        cause = f"Its worker {describe_exit(child.close())}."
        if replica.end(cause):
            logger.error("%s stopped: %s", replica.model.name, cause)
        last = Replica.objects.filter(pk=replica.pk).first() or replica
        pause = RELOAD_SECONDS if last.state == Replica.State.FAILED else 0
        post.backoff.note_exit(healthy=last.info is not None, at_least_seconds=pause)
        post.worker, post.failing = None, bool(last.error)
        replica.keep_log(log.close())
