"""The tables of usage: a `Charge` for what a request used, and the sums that charges are added to.

A charge is written in the transaction that ends its request, and later added to the sums in one that marks it settled.
So usage is counted exactly once, and ending a request never waits for a row that others are changing.
"""

from datetime import UTC, date, datetime, timedelta

from django.db import models
from django.db.models import F, OuterRef, Subquery, Sum
from django.db.models.functions import Coalesce
from django.utils import timezone

from inference_site.accounts.models import ApiKey, Team
from inference_site.fields import JSONText
from inference_site.usage.stats import TrafficStats

TOKENS = F("prompt_tokens") + F("completion_tokens")
ALL_TIME = 0  # the span of the one bucket that never ends, which /metrics reads
SPANS = (60, 1800, 3 * 3600, 12 * 3600)  # seconds
BUCKETS_KEPT = 60  # of each span


class Counts(models.Model):
    """The requests and tokens of one key on one model."""

    key = models.ForeignKey(ApiKey, models.PROTECT, related_name="+", db_index=False)
    team = models.ForeignKey(Team, models.PROTECT, null=True, related_name="+", db_index=False)  # the key's, back then
    model_name = models.CharField("model", max_length=1024)
    requests = models.BigIntegerField(default=0)
    prompt_tokens = models.BigIntegerField(default=0)
    cached_tokens = models.BigIntegerField(default=0)
    completion_tokens = models.BigIntegerField(default=0)
    cost = models.FloatField(default=0)  # at the prices that each request was accepted at

    class Meta:
        abstract = True


class Charge(Counts):
    """What one request used, or several that ended together. Kept for a minute, since limits look that far back."""

    at = models.DateTimeField(default=timezone.now)
    model_id = models.BigIntegerField(null=True)  # in case the model is renamed meanwhile, as no adapter can be
    status = models.CharField(max_length=16)  # one of `OUTCOMES`
    batched = models.BooleanField(default=False)
    stats = JSONText(TrafficStats)  # its latencies and lengths, if a worker ended it
    settled = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(name="charge_by_key", fields=["key", "at"])]


class DailyUsage(Counts):
    """What one key used of one model on one day in UTC. It outlives the requests."""

    day = models.DateField()
    failed = models.BigIntegerField(default=0)  # by our fault

    class Meta:
        verbose_name = verbose_name_plural = "usage"
        default_permissions = ("view",)
        constraints = [models.UniqueConstraint("key", "day", "model_name", Coalesce("team", 0), name="usage_once")]
        indexes = [models.Index(name="usage_by_team", fields=["team", "day"])]


class UsageBucket(models.Model):
    """One model's traffic over one span of time, which is one point of a chart.

    Each moment is in one bucket of every span, so a chart of any period reads only a few rows.
    """

    span = models.IntegerField()  # seconds
    start = models.DateTimeField()
    model_name = models.CharField(max_length=1024)
    stats = JSONText(TrafficStats)

    class Meta:
        db_table = "usage_stretch"
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="stretch_once", fields=["span", "start", "model_name"])]

    @staticmethod
    def start_of(span: int, moment: datetime) -> datetime:
        """Returns the start of the bucket of this span that holds the moment."""
        return datetime.fromtimestamp(span and moment.timestamp() // span * span, UTC)


def month_start() -> datetime:
    return timezone.now().replace(day=1, hour=0, minute=0, second=0, microsecond=0)


def next_month_start() -> datetime:
    return (month_start() + timedelta(days=32)).replace(day=1)


def tokens_this_month(of: str = "key") -> models.Expression:
    """Returns an expression for annotating a query of keys, or with "team", one of teams."""
    return tokens_since(start := month_start(), start.date(), of)


def tokens_since(start: datetime, first_day: date, of: str = "key", its_id: str = "pk") -> models.Expression:
    """Returns an expression for the tokens since a midnight, which begins `first_day`, of a "key" or a "team".

    `its_id` is the column of the outer query that says which. One statement reads both tables, so a charge that is
    being settled counts once.
    """

    def total(rows: models.QuerySet) -> Coalesce:
        sums = rows.filter(**{of: OuterRef(its_id)}).values(of).annotate(tokens=Sum(TOKENS)).values("tokens")
        return Coalesce(Subquery(sums), 0, output_field=models.BigIntegerField())

    settled = DailyUsage.objects.filter(day__gte=first_day)
    open_charges = Charge.objects.filter(settled=False, at__gte=start)
    return total(settled) + total(open_charges)
