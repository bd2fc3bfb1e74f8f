"""Sums in memory the statistics of what happens too often to be written each time, such as a refusal or a step."""

import threading
from collections import defaultdict

from django.utils import timezone

from inference_site.usage import ledger
from inference_site.usage.stats import TrafficStats


class Tally:
    """One process's statistics since its last flush. A process that is killed loses them, and no counter falls."""

    def __init__(self, model_id: int | None = None) -> None:
        self._model_id = model_id  # a worker's, which may outlive its model's name
        self._lock = threading.Lock()
        self._stats: defaultdict[str, TrafficStats] = defaultdict(TrafficStats)  # by model

    def add(self, model_name: str, stats: TrafficStats) -> None:
        with self._lock:
            self._stats[model_name].add(stats)

    def flush(self) -> None:
        """Adds what it holds to the database's sums, in one transaction. If that fails, it keeps it for the next."""
        with self._lock:
            taken, self._stats = self._stats, defaultdict(TrafficStats)
        if not taken:
            return
        try:
            names = ledger.present_names({self._model_id}) if self._model_id else {}
            now = timezone.now()
            ledger.record({(now, names.get((self._model_id, name), name)): stats for name, stats in taken.items()})
        except Exception:
            for name, stats in taken.items():
                self.add(name, stats)
            raise
