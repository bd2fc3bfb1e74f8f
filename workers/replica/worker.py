"""A worker's life: it starts an engine, serves its model's queue, and sends heartbeats while all is well.

It repairs nothing. When any part of it fails it queues its requests again, records why and exits, and its node
starts another.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.conf import settings

from engine.resources import Stamp, fingerprint, stamps
from engine.types import InvalidConfig, LoadError, ModelInfo
from inference_site.monitoring.reaper import WITHDRAWN
from inference_site.registry.models import Replica
from inference_site.registry.nodes import UNMEASURED
from inference_site.usage.tally import Tally
from workers.ipc.engine_host import EngineHost
from workers.ipc.messages import Crashed, Downloading, Load, Loaded, LoadFailed, LoadProgress, RequestRejected, Stepped
from workers.process import pid_files
from workers.process.children import Alarm
from workers.replica.consumer import Consumer, listen
from workers.replica.database import Database
from workers.replica.feeder import Feeder
from workers.replica.load_meter import LoadMeter, step_statistics
from workers.replica.pooling import PoolingFeeder, PoolingTasks
from workers.replica.rpc import serve_rpcs
from workers.replica.tasks import Tasks

logger = logging.getLogger(__name__)

BEAT_SECONDS = 2
DRAINING_BEAT_SECONDS = 0.2
USE_SECONDS = 0.4  # between two reports that it has work, so that the planner doesn't take it for idle
MOST_DOUBLINGS = 7  # of the time to drain
REQUEUE_SECONDS = 4
PROGRESS_LINES = 10  # for one download
STATISTICS_SECONDS = 2


class Worker:
    """The process of one replica. `run` is its main thread."""

    def __init__(self, replica: Replica, engine_launcher: socket.socket | None = None) -> None:
        self._replica = replica
        self._name = replica.model.name
        self._alarm = Alarm()
        self._database = Database()
        self._engine = EngineHost(self._name, engine_launcher)
        self._meter = LoadMeter()
        self._tally = Tally(replica.model_id)
        self._has_loaded = False
        self._tasks: Tasks | None = None
        self._consumer: Consumer | None = None
        self._draining_since: float | None = None
        self._used_at: datetime | None = None  # as last reported
        self._next_progress_bytes = 0
        self._stamps: dict[str, Stamp] | None = None  # of a local model's files, before the engine read any
        self._faults: list[tuple[str, bool]] = []  # why it must end, and whether that is a failure to load

    def run(self) -> None:
        self._spawn(self._read_engine)
        while not self._faults and not self._alarm.out_of_time and self._beat():
            self._rest(BEAT_SECONDS if self._draining_since is None else DRAINING_BEAT_SECONDS)
        self._requeue_held()
        error, failed = self._faults[0] if self._faults else ("", False)
        if error:
            logger.error("%s %s: %s", self._name, "can't be loaded" if failed else "stopped", error)
        elif self._alarm.stopping:
            logger.info("%s stopped: Its worker was told to, by a signal.", self._name)
        self._database.run_unsynced(self._tally.flush)
        self._engine.kill()  # first, since its memory counts as free once the replica has ended
        self._database.run(self._replica.end, error, failed=failed)

    def _rest(self, seconds: float) -> None:
        """Sleeps until the next heartbeat, or until it is woken. Meanwhile it reports any work that it has."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not self._alarm.sleep(min(left, USE_SECONDS)):
            if self._tasks and (used_at := self._tasks.claims.used_at) != self._used_at:
                self._database.run_unsynced(self._replica.report_use, used_at)
                self._used_at = used_at

    def _beat(self) -> bool:
        """Sends a heartbeat, and acts on the replica's state. Returns False when it is time to stop."""
        if self._alarm.stopping:
            self._database.run(self._replica.drain)
        self._used_at = self._tasks.claims.used_at if self._tasks else None
        state = self._database.run_unsynced(self._replica.beat, self._meter.read(), self._used_at)
        if (tasks := self._tasks) is None or self._consumer is None:
            if not self._has_loaded and self._engine.seconds_unscheduled() > settings.STALL_SECONDS:
                self._fail(f"The engine made no progress for {settings.STALL_SECONDS} seconds while it loaded.")
            return state in Replica.STARTING
        for which in self._database.run_unsynced(tasks.claims.reconcile):
            tasks.stop(which)
        if tasks.stalled_seconds > settings.STALL_SECONDS:
            self._lose_engine(f"The engine made no progress for {settings.STALL_SECONDS} seconds.")
        if state != Replica.State.DRAINING:
            return state is not None
        if self._draining_since is None:
            self._draining_since = time.monotonic()
            self._database.run(tasks.claims.close)
            self._consumer.stop_taking()
        seconds = time.monotonic() - self._draining_since
        if seconds < settings.DRAIN_SECONDS or seconds < self._longer_drain(tasks):
            return bool(tasks.claims.held)
        if held := len(tasks.claims.held):
            logger.warning("%s still has %d requests after %d s of draining.", self._name, held, seconds)
        if not self._database.run(self._replica.has_successor):
            tasks.interrupt_all(WITHDRAWN)  # no one will carry them on, so what they have is stored now
        return False

    def _longer_drain(self, tasks: Tasks) -> float:
        """Returns the seconds for which a model that takes turns may drain: twice as many for each earlier attempt.

        A prompt that was half read starts again, so one that outlasts a turn would otherwise never be answered.
        """
        earlier = max((which.attempt for which in list(tasks.claims.held)), default=1) - 1
        takes_turns = self._replica.model.row().filter(enabled=True, on_demand=True)
        if not (earlier and self._database.run(takes_turns.exists)):
            return 0
        return float(settings.DRAIN_SECONDS * 2 ** min(earlier, MOST_DOUBLINGS))

    def _requeue_held(self) -> None:
        """Queues its requests again. The reaper does so for any that take too long, which lose only their progress."""
        if tasks := self._tasks:
            self._database.run(tasks.claims.close)
            tasks.interrupt_all()
            deadline = time.monotonic() + REQUEUE_SECONDS
            while tasks.claims.held and time.monotonic() < deadline:
                time.sleep(0.02)

    def _read_engine(self) -> None:
        """Has the engine load the model, and then handles its reports until it ends."""
        self._stamps = stamps(self._replica.config.model)
        self._engine.send(_load_command(self._replica))
        self._database.run_unsynced(self._replica.report_engine, self._engine.pid)
        for report in self._engine.reports():
            match report:
                case Stepped(deltas) if self._tasks:
                    self._tasks.on_scheduled(report.stats.scheduled)
                    self._tasks.on_step(deltas)
                    self._meter.note(report)
                    self._tally.add(self._name, step_statistics(report))
                case RequestRejected() if self._tasks:
                    self._tasks.on_refused(report)
                case LoadProgress(text):
                    self._note_stage(text)
                case Downloading(done, total):
                    self._note_download(done, total)
                case Loaded(info, other_ranks):
                    self._has_loaded, self._engine.other_ranks = True, other_ranks
                    for pid in other_ranks:
                        pid_files.record("engine", pid, self._name)
                    self._open(info)
                case LoadFailed(message):
                    self._fail(message, failed=True)
                case Crashed(message):
                    self._lose_engine(f"The engine failed: {message}")
        self._lose_engine(self._engine.cause_of_death())

    def _note_stage(self, stage: str) -> None:
        logger.info("%s: %s.", self._name, stage)
        self._database.run_unsynced(self._replica.report_stage, stage)

    def _note_download(self, done: int, total: int) -> None:
        self._database.run_unsynced(self._replica.report_download, done, total)
        if done >= self._next_progress_bytes:
            self._next_progress_bytes = done + total // PROGRESS_LINES + 1
            logger.info("Downloading %s: %d of %d MB.", self._replica.config.model, done // 10**6, total // 10**6)

    def _open(self, info: ModelInfo) -> None:
        """Starts serving, once the engine has loaded the model."""
        self._note_stage("taking the fingerprint of its files")
        info = replace(info, fingerprint=fingerprint(self._replica.config, info, settings.DATA_DIR.path / "digests"))
        pools = info.task != "generate"
        tasks = (PoolingTasks if pools else Tasks)(self._replica, info, self._engine, self._database)
        if info.revision is None and stamps(self._replica.config.model) != self._stamps:  # it may be half another model
            self._fail("Its files changed while they were being loaded.")
            return
        self._tasks = tasks
        feeder = (PoolingFeeder if pools else Feeder)(tasks, self._database)
        self._consumer = Consumer(self._replica.model_id, tasks.claims.most_held + 1, tasks.generate)
        self._spawn(listen, self._replica.pk, tasks.on_message)
        self._spawn(serve_rpcs, self._replica.model_id, tasks.prompts, tasks.claims.note_use)
        self._spawn(self._consumer.run)
        self._consumer.ready.wait()
        self._database.run(self._replica.become_ready, info)
        self._spawn(feeder.run)
        self._spawn(self._write_statistics)
        logger.info("%s is ready on %s, with a context of %d tokens.", self._name, info.device, info.max_model_len)
        for notice in filter(None, (info.shortened, info.unused_towers)):
            logger.warning("%s: %s", self._name, notice)

    def _write_statistics(self) -> None:
        while True:
            time.sleep(STATISTICS_SECONDS)
            self._database.run_unsynced(self._tally.flush)

    def _spawn(self, target: Callable[..., None], *args: Any) -> None:
        """Starts a thread that never ends while the worker is well, so its end is a fault."""

        def run() -> None:
            try:
                target(*args)
            except (LoadError, InvalidConfig) as error:  # its memory, its tokenizer or its chat template
                self._fail(str(error), failed=True)
            except Exception:
                logger.exception("A thread of %s's worker failed.", self._name)
            self._fail("Its worker failed. The log says why.")

        threading.Thread(target=run, daemon=True).start()

    def _lose_engine(self, error: str) -> None:
        """Ends the worker for its engine's death. A stop signal sent to every process is no request's fault."""
        if self._tasks and not self._alarm.stopping:
            self._tasks.on_engine_death()
        self._fail(error)

    def _fail(self, error: str, *, failed: bool = False) -> None:
        self._faults.append((error, failed))
        self._alarm.ring()


def _load_command(replica: Replica) -> Load:
    """Returns what has an engine load the model into the replica's share."""
    config = replace(replica.config, device="cuda" if replica.gpu else "cpu", memory_bytes=replica.share_bytes or None)
    return Load(config, None if replica.gpu in ("", UNMEASURED) else replica.gpu, is_awaited=replica.model.on_demand)
