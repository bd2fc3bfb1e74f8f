"""Finds the LoRA adapters that requests name, and tells the registry how that went."""

import logging
import threading
import time
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

from engine.types import InvalidConfig, LoadError, LoraAdapter, ModelInfo
from inference_site.common.errors import ApiError, Failure
from inference_site.registry.adapter_changes import MAX_ADAPTERS
from inference_site.registry.adapters import RETRY_AFTER, Adapter, AdapterSource
from inference_site.registry.models import Replica
from workers.replica.database import Database

if TYPE_CHECKING:
    from engine.preflight import LoraFinder

logger = logging.getLogger(__name__)

UNLOADABLE = Failure(503, "model_unavailable", "The adapter failed to load. The admin shows an operator why.", "model")


class LeftToOthers(Exception):
    """Raised for an adapter that this node can't open, and that another has yet to fail on."""


class FailedAdapters:
    """The adapters that one replica couldn't open. Its row lists them for the others. Call it through `Database`."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._failed_at: dict[AdapterSource, float] = {}

    def note(self, tried: AdapterSource, *, has_failed: bool) -> None:
        if has_failed or tried in self._failed_at:
            others = [(one, at) for one, at in self._failed_at.items() if one != tried][-MAX_ADAPTERS:]
            failed_at = dict(others) | ({tried: time.monotonic()} if has_failed else {})
            self._replica.report_failed_adapters(list(failed_at))
            self._failed_at = failed_at

    def left_to_others(self) -> list[AdapterSource]:
        """Returns those that have just failed here, and that a replica on another node may still open."""
        since = time.monotonic() - RETRY_AFTER.total_seconds()
        if not (recent := [one for one, at in self._failed_at.items() if at > since]):
            return []
        others = Replica.objects.filter(model=self._replica.model_id).exclude(node=self._replica.node)
        serving = others.filter(state__in=(Replica.State.READY, *Replica.STARTING))
        theirs = [set(failed or ()) for failed in serving.values_list("failed_adapters", flat=True)]
        return [one for one in recent if any(one not in failed for failed in theirs)]


class Adapters:
    """One replica's view of adapters' files. Requests that ask for one together share its download and its check."""

    def __init__(self, replica: Replica, info: ModelInfo, database: Database, failed: FailedAdapters) -> None:
        self._replica, self._info, self._database, self._failed = replica, info, database, failed
        self._lock = threading.Lock()
        self._opening: dict[AdapterSource, Future[LoraAdapter | None]] = {}
        self._reported: dict[AdapterSource, LoraAdapter] = {}

    def open(self, wanted: AdapterSource) -> LoraAdapter:
        """Returns the adapter as its files are now. Raises `ApiError` or `LeftToOthers`."""
        ours: Future[LoraAdapter | None] = Future()
        with self._lock:
            opening = self._opening.setdefault(wanted, ours)
        if opening is ours:
            adapter = None
            try:
                adapter = self._open(wanted)
            finally:
                del self._opening[wanted]
                ours.set_result(adapter)
        if (adapter := opening.result()) is None:
            raise LeftToOthers if self._is_left(wanted) else ApiError(UNLOADABLE)
        return adapter

    def report_failure(self, tried: AdapterSource, reason: str) -> None:
        """Logs and records a reason, which may name this machine's paths and so is not for clients."""
        logger.error("The adapter %s can't be loaded: %s", tried.name, reason)
        self._reported.pop(tried, None)
        self._database.run_unsynced(Adapter.report, tried, f"On {self._replica.node}: {reason}")

    @cached_property
    def _finder(self) -> "LoraFinder":
        from engine.preflight import LoraFinder  # slow to import, and most models have no adapter

        return LoraFinder(self._replica.config, self._info)

    def _is_left(self, wanted: AdapterSource) -> bool:
        return wanted in self._database.run_unsynced(self._failed.left_to_others)

    def _open(self, wanted: AdapterSource) -> LoraAdapter | None:
        try:
            adapter = self._finder.open(wanted.name, wanted.source, wanted.revision)
        except (LoadError, InvalidConfig, OSError) as error:
            self._reported.pop(wanted, None)
            self._database.run_unsynced(self._failed.note, wanted, has_failed=True)
            if self._is_left(wanted):
                logger.warning("The adapter %s is left to other nodes: %s", wanted.name, error)
            else:
                self.report_failure(wanted, str(error))
            return None
        if self._reported.get(wanted) != adapter:
            self._database.run_unsynced(self._failed.note, wanted, has_failed=False)
            self._database.run_unsynced(Adapter.report, wanted, adapter)
            if len(self._reported) >= MAX_ADAPTERS:
                self._reported.clear()
            self._reported[wanted] = adapter
        return adapter
