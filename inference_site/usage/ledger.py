"""Adds charges, and readings of queues and caches, to the sums. Any number of processes may do so at once."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from functools import reduce
from operator import or_

from django.db import transaction
from django.db.models import F, Q
from django.utils import timezone

from inference_site.usage.models import EVER, SPANS, STRETCHES, Charge, DailyUsage, Stretch
from inference_site.usage.tally import Tally

CHARGES = 900  # in one go
SUMMED = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
MINUTE = timedelta(minutes=1)

Minutes = Mapping[tuple[datetime, str], Tally]  # by when, and by model


def settle() -> bool:
    """True if there may be more."""
    waiting = Charge.objects.filter(settled=False)
    if not waiting.exists():
        return False
    with transaction.atomic():
        charges = list(waiting.order_by("pk").select_for_update()[:CHARGES])
        days: defaultdict[tuple[int, date, str], Counter[str]] = defaultdict(Counter)
        minutes: defaultdict[tuple[datetime, str], Tally] = defaultdict(Tally)
        for charge in charges:
            sums = days[charge.key_id, charge.at.date(), charge.model_name]
            sums.update({name: getattr(charge, name) for name in SUMMED})
            sums["failed"] += charge.requests * (charge.status == "failed")
            _count(minutes[charge.at.replace(second=0, microsecond=0), charge.model_name], charge)
        for (key_id, day, name), sums in sorted(days.items()):  # one order of locks, so no two can deadlock
            row, _ = DailyUsage.objects.get_or_create(key_id=key_id, day=day, model_name=name)
            DailyUsage.objects.filter(pk=row.pk).update(**{field: F(field) + n for field, n in sums.items()})
        record(minutes)
        Charge.objects.filter(pk__in=[charge.pk for charge in charges]).update(settled=True)
    return len(charges) == CHARGES


@transaction.atomic
def record(minutes: Minutes) -> None:
    stretches: defaultdict[tuple[int, datetime, str], Tally] = defaultdict(Tally)
    for (moment, name), tally in minutes.items():
        for span in (EVER, *SPANS):
            stretches[span, Stretch.start_of(span, moment), name].add(tally)
    for (span, start, name), tally in sorted(stretches.items()):
        rows = Stretch.objects.select_for_update()
        row, _ = rows.get_or_create(span=span, start=start, model_name=name, defaults={"tally": Tally()})
        row.tally.add(tally)
        row.save(update_fields=["tally"])


def forget() -> None:
    now = timezone.now()
    off_the_charts = reduce(or_, (Q(span=span, start__lt=now - timedelta(seconds=span * STRETCHES)) for span in SPANS))
    for old in (Charge.objects.filter(settled=True, at__lt=now - MINUTE), Stretch.objects.filter(off_the_charts)):
        if old.exists():
            old.delete()


def _count(tally: Tally, charge: Charge) -> None:
    tally.requests[charge.status] = tally.requests.get(charge.status, 0) + charge.requests
    tally.prompt_tokens += charge.prompt_tokens
    tally.cached_tokens += charge.cached_tokens
    tally.completion_tokens += charge.completion_tokens
    tally.first_token.observe(charge.first_token_seconds)
    tally.per_token.observe(charge.per_token_seconds)
