"""The gauges of keys' and teams' monthly budgets, for `/metrics`."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from inference_site.accounts.models import ApiKey, Team
from inference_site.usage.models import tokens_this_month

LABELS = ("kind", "id", "name")


def budget_gauges() -> Iterator[Metric]:
    """Yields the size of each budget, and how much of it this month has used. A key that can't be used has none."""
    sizes = GaugeMetricFamily("inference_budget_tokens", "A key's or a team's tokens for a month.", labels=LABELS)
    used = GaugeMetricFamily("inference_budget_used_tokens", "What it has used of them this month.", labels=LABELS)
    for kind, payers in (("key", ApiKey.objects.usable()), ("team", Team.objects.current())):
        budgets = payers.filter(monthly_tokens__isnull=False).values_list(
            "pk", "name", "monthly_tokens", tokens_this_month(kind)
        )
        for pk, name, size, spent in budgets:
            sizes.add_metric([kind, str(pk), name], size)
            used.add_metric([kind, str(pk), name], spent)
    yield from (sizes, used)
