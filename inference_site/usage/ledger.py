"""Adds charges, and readings of queues and caches, to the daily usage and the charts' buckets.

Any number of processes may do so at once.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from functools import reduce
from operator import or_
from typing import Any

from django.db import transaction
from django.db.models import F, Q
from django.utils import timezone
from msgspec.structs import replace

from inference_site.registry.renames import Rename
from inference_site.usage.models import ALL_TIME, BUCKETS_KEPT, SPANS, Charge, DailyUsage, UsageBucket
from inference_site.usage.stats import FAILED, TrafficStats

SETTLED_AT_ONCE = 900  # charges, in one transaction
SUMMED = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "cost")
MINUTE = timedelta(minutes=1)

Days = Mapping[tuple[int, date, str, int], Mapping[str, float]]  # by key, day, model and team, which is 0 for none
Minutes = Mapping[tuple[datetime, str], TrafficStats]  # by when, and by model


def settle() -> bool:
    """Adds the oldest unsettled charges to the sums, and marks them as settled. Returns True if there may be more."""
    waiting, renames = Charge.objects.filter(settled=False), Rename.objects.filter(settled=False)
    if not (waiting.exists() or renames.exists()):
        return False
    with transaction.atomic():
        charges = list(waiting.order_by("pk").select_for_update()[:SETTLED_AT_ONCE])
        for rename in renames.order_by("pk").select_for_update():  # after the charges' lock, so no one adds meanwhile
            _move_usage(rename)
        names = present_names({charge.model_id for charge in charges})
        days: defaultdict[tuple[int, date, str, int], Counter[str]] = defaultdict(Counter)
        minutes: defaultdict[tuple[datetime, str], TrafficStats] = defaultdict(TrafficStats)
        for charge in charges:
            model_name = names.get((charge.model_id, charge.model_name), charge.model_name)
            sums = days[charge.key_id, charge.at.date(), model_name, charge.team_id or 0]
            sums.update({name: getattr(charge, name) for name in SUMMED})
            sums["failed"] += charge.requests * (charge.status == FAILED)
            _count(minutes[charge.at.replace(second=0, microsecond=0), model_name], charge)
        _add_to_days(days)
        record(minutes)
        Charge.objects.filter(pk__in=[charge.pk for charge in charges]).update(settled=True)
    return len(charges) == SETTLED_AT_ONCE


@transaction.atomic
def record(minutes: Minutes) -> None:
    """Adds each of these stats to the bucket of every span that holds its moment. Only one keeps their details."""
    buckets: defaultdict[tuple[int, datetime, str], TrafficStats] = defaultdict(TrafficStats)
    for (moment, name), stats in minutes.items():
        buckets[ALL_TIME, UsageBucket.start_of(ALL_TIME, moment), name].add(stats)
        # A chart's tokens belong to the moment that made them. A charge has all of a long answer's at its end.
        charted = replace(stats, details=None, completion_tokens=stats.generated_tokens, generated_tokens=0)
        if charted != TrafficStats():
            for span in SPANS:
                buckets[span, UsageBucket.start_of(span, moment), name].add(charted)
    _add_to_buckets(buckets)


def prune() -> None:
    """Deletes the settled charges that no limit looks at any more, and the buckets that are too old for any chart."""
    now = timezone.now()
    expired = reduce(or_, (Q(span=span, start__lt=now - timedelta(seconds=span * BUCKETS_KEPT)) for span in SPANS))
    for old in (Charge.objects.filter(settled=True, at__lt=now - MINUTE), UsageBucket.objects.filter(expired)):
        if old.exists():
            old.delete()


def _add_to_days(days: Days) -> None:
    for (key_id, day, name, team_id), sums in sorted(days.items()):  # one order of locks, so no two can deadlock
        whose: dict[str, Any] = {"key_id": key_id, "team_id": team_id or None}
        row, _ = DailyUsage.objects.get_or_create(day=day, model_name=name, **whose)
        DailyUsage.objects.filter(pk=row.pk).update(**{field: F(field) + n for field, n in sums.items()})


def _add_to_buckets(buckets: Mapping[tuple[int, datetime, str], TrafficStats]) -> None:
    for (span, start, name), stats in sorted(buckets.items()):
        rows = UsageBucket.objects.select_for_update()
        row, _ = rows.get_or_create(span=span, start=start, model_name=name, defaults={"stats": TrafficStats()})
        row.stats.add(stats)
        row.save(update_fields=["stats"])


def _move_usage(rename: Rename) -> None:
    """Files a model's usage under its new name. It joins any that a deleted model has left under that name."""
    days, buckets = DailyUsage.objects.filter(model_name=rename.old), UsageBucket.objects.filter(model_name=rename.old)
    if DailyUsage.objects.filter(model_name=rename.new).exists():
        sums = {
            (row.key_id, row.day, rename.new, row.team_id or 0): {one: getattr(row, one) for one in (*SUMMED, "failed")}
            for row in days
        }
        _add_to_days(sums)
        days.delete()
    else:
        days.update(model_name=rename.new)
    _add_to_buckets({(row.span, row.start, rename.new): row.stats for row in buckets.select_for_update()})
    buckets.delete()
    Rename.objects.filter(pk=rename.pk).update(settled=True)


def present_names(model_ids: set[int | None]) -> dict[tuple[int | None, str], str]:
    """Returns what these models are called now, by their ids and the names that they have had."""
    renames = list(Rename.objects.filter(model_id__in=[pk for pk in model_ids if pk], settled=True).order_by("pk"))
    last = {rename.model_id: rename.new for rename in renames}
    return {(rename.model_id, rename.old): last[rename.model_id] for rename in renames}


def _count(stats: TrafficStats, charge: Charge) -> None:
    """Adds a charge to these stats."""
    stats.requests[charge.status] = stats.requests.get(charge.status, 0) + charge.requests
    stats.prompt_tokens += charge.prompt_tokens
    stats.cached_tokens += charge.cached_tokens
    stats.completion_tokens += charge.completion_tokens
    if charge.stats:
        stats.add(charge.stats)
