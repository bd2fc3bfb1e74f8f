"""Finds the LoRA adapters that requests name, and tells the registry how that went."""

import logging
import threading
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

from engine.types import InvalidConfig, LoadError, LoraAdapter, ModelInfo
from inference_site.common.errors import ApiError, Failure
from inference_site.registry.adapter_changes import MAX_ADAPTERS
from inference_site.registry.adapters import Adapter, AdapterSource
from inference_site.registry.models import Replica
from workers.replica.database import Database

if TYPE_CHECKING:
    from engine.preflight import LoraFinder

logger = logging.getLogger(__name__)

UNLOADABLE = Failure(503, "model_unavailable", "The adapter failed to load. The admin shows an operator why.", "model")


class Adapters:
    """One replica's view of adapters' files. Requests that ask for one together share its download and its check."""

    def __init__(self, replica: Replica, info: ModelInfo, database: Database) -> None:
        self._replica, self._info, self._database = replica, info, database
        self._lock = threading.Lock()
        self._opening: dict[AdapterSource, Future[LoraAdapter | None]] = {}
        self._reported: dict[AdapterSource, LoraAdapter] = {}

    def open(self, wanted: AdapterSource) -> LoraAdapter:
        """Returns the adapter as its files are now. Raises `ApiError`."""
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
            raise ApiError(UNLOADABLE)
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

    def _open(self, wanted: AdapterSource) -> LoraAdapter | None:
        try:
            adapter = self._finder.open(wanted.name, wanted.source, wanted.revision)
        except (LoadError, InvalidConfig, OSError) as error:
            self.report_failure(wanted, str(error))
            return None
        if self._reported.get(wanted) != adapter:
            self._database.run_unsynced(Adapter.report, wanted, adapter)
            if len(self._reported) >= MAX_ADAPTERS:
                self._reported.clear()
            self._reported[wanted] = adapter
        return adapter
