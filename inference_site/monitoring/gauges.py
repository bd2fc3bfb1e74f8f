"""Reads how busy each model is, and has the periodic task that keeps the usage tables up to date."""

from collections import defaultdict
from dataclasses import dataclass

from django.db.models import Count
from django.utils import timezone

from inference_site.jobs.models import Request
from inference_site.registry.models import Replica, ServedModel
from inference_site.usage import ledger
from inference_site.usage.stats import TrafficStats

INTERVAL_SECONDS = 5


@dataclass
class Gauges:
    """How busy one model is at this moment."""

    queued: int = 0  # single requests that no worker holds, and sequences that wait in an engine
    running: int = 0
    cache_use: float = 0  # of the fullest replica


def read_gauges() -> dict[str, Gauges]:
    """Returns the gauges of the models that are busy, by name."""
    gauges: defaultdict[int | None, Gauges] = defaultdict(Gauges)
    for model_id, count in Request.objects.single().queued().values_list("model").annotate(count=Count("*")):
        gauges[model_id].queued = count
    for model_id, load in Replica.objects.live().filter(load__isnull=False).values_list("model", "load"):
        own = gauges[model_id]
        own.queued += load.waiting
        own.running += load.running
        own.cache_use = max(own.cache_use, load.cache_use)
    models = ServedModel.objects.filter(pk__in=[pk for pk in gauges if pk])
    return {name: gauges[pk] for pk, name in models.values_list("pk", "name")}


def update_usage() -> bool:
    """Settles charges, records the gauges for the charts, and prunes old rows. Returns True if there is more to do.

    Gauges are kept as peaks, so it makes no difference how many processes run this.
    """
    if ledger.settle():
        return True
    now = timezone.now()
    if gauges := read_gauges():
        ledger.record(
            {(now, name): TrafficStats(deepest_queue=g.queued, fullest_cache=g.cache_use) for name, g in gauges.items()}
        )
    ledger.prune()
    return False
